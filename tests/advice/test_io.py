import dataclasses
import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import fnopt
from fnopt import Params, Vocabulary, load, save
from fnopt.cli import main
from tests.advice.helpers import abstract, case, f32, following, ones
from tests.io.helpers import CSLM, DYNET, Layer

W, TABLE, KEY = f32(1, 2), f32([1, 2], [3, 4]), jax.random.key(0)
MASKED = np.ma.array(W, mask=[True, False])


def saved(name, tree, **options):
    save(name, tree, **options)
    return name


def again(name, tree, **options):
    return load(saved(name, tree, **options))


def back(tree):
    return load(saved("a", tree), like=tree)


def vectors(name, tree, **options):
    return fnopt.io.load_vectors(saved(name, tree, **options))


def vocabulary(*keys, capacity=3):
    made = Vocabulary(capacity)
    made.assign(keys)
    return made


def with_objects():
    np.savez("a.npz", w=W, notes=np.array([{}], object))
    return "a.npz"


def grown(capacity):
    found = load(saved("a", {"v": vocabulary("x")}), like={"v": Vocabulary(capacity)})["v"]
    found.grow(5)
    return found.capacity, found


def converted(source, target):
    assert main(["convert", source, target, "--to", "safetensors"]) == 0
    return target


def unaligned():
    """CSLM's headers leave the first of two tables at no multiple of 64 bytes."""
    return saved("a.mach", {"E": ones(1024, 256), "F": TABLE})


def unpacked(name):
    Path("plain").write_bytes(gzip.decompress(Path(name).read_bytes()))
    return "plain"


def consumed():
    opt, w = fnopt.sgd(1.0), jnp.array(W)
    return w, fnopt.train_step(lambda w: w[jnp.array([0])].sum(), opt, donate=True)(w, opt.init(w))[0]


def settings(register=lambda cls: cls):
    return register(dataclasses.make_dataclass("Settings", ["w"]))(W)


def cslm_with_another_table():
    return load(CSLM / "table.mach").set("table", TABLE)


def dynet_model():
    return jax.tree.map(lambda x: x, load(DYNET / "gradients.model"))


def tables_of(name):
    return fnopt.io.describe(name).tables


test_loading = following(
    case(
        "Choose the arrays to read with `like` or `prefix`",
        lambda: load(with_objects()),
        lambda: load("a.npz", like={"w": abstract(2)}),
        lambda: load("a.npz", prefix="w"),
        gives={"w": W},
    ),
    case(
        "Assign the keys first",
        lambda: fnopt.io.load_pretrained(saved("a.vec", TABLE, words=["x", "y"]), vocabulary()),
        lambda: fnopt.io.load_pretrained("a.vec", vocabulary("y")),
        gives=([0], [[3, 4]]),
    ),
    case(
        "Convert it to safetensors, or drop mmap=True",
        lambda: load(saved("a.npz", {"w": W}), mmap=True),
        lambda: load(converted("a.npz", "a.safetensors"), mmap=True),
        lambda: load("a.npz"),
        gives={"w": W},
    ),
    case(
        "Run `fnopt convert --to safetensors` on it",
        lambda: load(unaligned(), mmap=True),
        lambda: np.sum(np.asarray(load(converted("a.mach", "b.mach"), mmap=True)["0/table"])),
        gives=2**18,
    ),
    case(
        "because it is compressed",
        lambda: load(saved("a.gz", {"w": W}), mmap=True),
        lambda: load(unpacked("a.gz"), mmap=True),
        gives={"w": W},
    ),
    case(
        "fnopt.io.describe lists what it has, and `prefix` takes a part",
        lambda: load(saved("a", {"model": {"w": W}, "other": W}), like={"w": W}),
        lambda: load("a", like={"w": abstract(*fnopt.io.describe("a").shapes["model/w"])}, prefix="model"),
        gives={"w": W},
    ),
    case("Load it with the saved capacity, and then grow it", lambda: grown(5), lambda: grown(3), gives=(5, ["x"])),
)

test_saving = following(
    case("the file's name and then the tree", lambda: save({"w": W}, "a"), lambda: back({"w": W}), gives={"w": W}),
    case(
        "Make it an ordinary field, or keep it beside the model",
        lambda: save("a", Layer(W, vocabulary("x"))),
        lambda: back(Layer([W, vocabulary("x")])).w[1],
        lambda: back({"model": Layer(W), "keys": vocabulary("x")})["keys"],
        gives=["x"],
    ),
    case(
        "Drop `like`",
        lambda: save("b", {"w": W}, like=saved("a", {"v": W})),
        lambda: again("b", {"w": W}),
        gives={"w": W},
    ),
    case(
        "Save under another name",
        lambda: save(with_objects(), {"w": 2 * W}),
        lambda: again("b.npz", {"w": 2 * W}),
        gives={"w": 2 * W},
    ),
    case(
        "Leave them out",
        lambda: save("a.npz", {"w": W, "key": KEY}),
        lambda: again("a.npz", {"w": W}),
        gives={"w": W},
    ),
    case(
        "Pass the model that they came from as `like`, or name them with `tables`",
        lambda: save("a.model", dynet_model()),
        lambda: tables_of(saved("a.model", dynet_model(), like=DYNET / "gradients.model")),
        lambda: tables_of(saved("b.model", dynet_model(), tables=["E", "F"])),
        gives=["E", "F"],
    ),
    case(
        "which may be []",
        lambda: save("a.model", Params({"w": TABLE})),
        lambda: again("a.model", Params({"w": TABLE}), tables=[]),
        gives={"w": TABLE},
    ),
    case(
        "(leave them out, or save as safetensors)",
        lambda: save("a.npz", {"w": W, "epoch": 7}),
        lambda: again("a.npz", {"w": W})["w"][1],
        lambda: back({"w": W, "epoch": 2})["epoch"],
        gives=2,
    ),
    case(
        "(cast them first, or save as safetensors)",
        lambda: save("a.model", {"w": np.array([0.1])}),
        lambda: again("a.model", {"w": np.float32([0.1])}),
        lambda: again("a.safetensors", {"w": np.array([0.1])}),
        gives={"w": [0.1]},
    ),
    case(
        "Convert it first",
        lambda: save("a", {"w": pd.Series(W)}),
        lambda: again("a", {"w": np.asarray(pd.Series(W))}),
        gives={"w": W},
    ),
    case(
        "use dicts, lists, arrays, numbers and strings, or register the class",
        lambda: save("a", {"s": settings()}),
        lambda: again("a", {"s": vars(settings())}),
        lambda: again("a", {"s": settings(jax.tree_util.register_dataclass)}),
        gives={"s/w": W},
    ),
    case(
        "Use word2vec, glove or safetensors",
        lambda: save("a.npz", TABLE, words=["x", "y"]),
        *(
            lambda format=format: vectors("a.npz", TABLE, words=["x", "y"], format=format)
            for format in ("word2vec", "glove", "safetensors")
        ),
        gives=(["x", "y"], TABLE),
    ),
    case(
        "Save its data and mask apart",
        lambda: save("a", {"w": MASKED}),
        lambda: again("a", {"w": MASKED.data, "mask": MASKED.mask}),
        gives={"w": W, "mask": [True, False]},
    ),
    case(
        "Save real arrays, outside jax.jit",
        lambda: jax.jit(lambda w: save("a", {"w": w}))(W),
        lambda: again("a", {"w": jax.jit(lambda w: w)(W)}),
        gives={"w": W},
    ),
    case(
        "Save what the step returned",
        lambda: save("a", {"w": consumed()[0]}),
        lambda: again("a", {"w": consumed()[1]}),
        gives={"w": [0, 2]},
    ),
    case(
        "the metadata 'note'. Leave it out",
        lambda: save("a.npz", {"w": W}, metadata={"note": "x"}),
        lambda: again("a.npz", {"w": W}, metadata={}),
        gives={"w": W},
    ),
)

test_what_a_format_cannot_hold = following(
    case(
        "is reserved. Rename it",
        lambda: save("a", {"__metadata__": W}),
        lambda: again("a", {"metadata": W}),
        gives={"metadata": W},
    ),
    case(
        "not valid Unicode. Rename it",
        lambda: save("a", {"w\ud800": W}),
        lambda: again("a", {"w": W}),
        gives={"w": W},
    ),
    case(
        "in the name 'a b'. Rename it",
        lambda: save("a.model", {"a b": W}),
        lambda: again("a.model", {"a_b": W}),
        gives={"a_b": W},
    ),
    *(
        case(
            phrase,
            lambda name=name, array=array: save(name, {"w": array}),
            lambda name=name, array=array: again(name, {"w": array.astype(np.float32)}),
            gives={"w": W},
        )
        for name, array, phrase in [
            ("a", W.astype(str), "not one of JAX's. Cast it"),
            ("a.npz", W.astype(jnp.float8_e5m2), "the dtype of 'w'. Cast it."),
            ("a.bin", W.astype(jnp.bfloat16), "the dtype of 'w'. Cast it or leave it out"),
            ("a.model", W.astype(np.int32), "is int32. Cast it"),
        ]
    ),
    case(
        "Choose the tables with `tables`",
        lambda: save("a.mach", {"E": TABLE, "b": W}),
        lambda: again("a.mach", {"E": TABLE, "b": W}, tables="E"),
        gives={"table": TABLE},
    ),
    case(
        "(choose with `tables`)",
        lambda: save("a.mach", load(DYNET / "gradients.model")),
        lambda: list(again("a.mach", load(DYNET / "gradients.model"), tables="E")),
        gives=["table"],
    ),
    case(
        "Choose one with `tables`",
        lambda: save("a.vec", {"E": TABLE, "F": -TABLE}, words=["x", "y"]),
        lambda: vectors("a.vec", {"E": TABLE, "F": -TABLE}, words=["x", "y"], tables="E"),
        gives=(["x", "y"], TABLE),
    ),
    case(
        "Save it with `words`, one for each row",
        lambda: save("a.vec", TABLE),
        lambda: vectors("a.vec", TABLE, words=["x", "y"]),
        gives=(["x", "y"], TABLE),
    ),
    case(
        "Rename it, or save as safetensors",
        lambda: save("a.vec", TABLE, words=["", "y"]),
        lambda: vectors("a.vec", TABLE, words=["x", "y"])[1],
        lambda: vectors("a.safetensors", TABLE, words=["", "y"])[1],
        gives=TABLE,
    ),
    case(
        "all in quotes. Save as safetensors",
        lambda: save("a.vec", TABLE, words=['"x"', '"y"']),
        lambda: vectors("a.safetensors", TABLE, words=['"x"', '"y"'])[0],
        gives=['"x"', '"y"'],
    ),
    case(
        "byte-order mark. Move it",
        lambda: save("a.glove", TABLE, words=["\ufeffx", "y"]),
        lambda: vectors("a.glove", TABLE, words=["y", "\ufeffx"])[0],
        gives=["y", "\ufeffx"],
    ),
    case(
        "Save it as safetensors instead",
        lambda: save("a.model", {"w": f32(np.inf)}),
        lambda: again("a.safetensors", {"w": f32(np.inf)}),
        gives={"w": [np.inf]},
    ),
    case(
        "Pass its text in `metadata`",
        lambda: save("a.bin", {"w": W, "special:model.yml": np.frombuffer(b"x: 1", np.int8)}),
        lambda: fnopt.io.describe(saved("a.bin", {"w": W}, metadata={"special:model.yml": "x: 1"})).metadata,
        gives={"special:model.yml": "x: 1"},
    ),
    case(
        "Write only tables, with `tables`",
        lambda: save("a.mach", cslm_with_another_table()),
        lambda: again("a.mach", cslm_with_another_table(), tables="table"),
        gives={"table": TABLE},
    ),
    case(
        "Reshape it or leave it out",
        lambda: save("a.model", {"w": W[0]}),
        lambda: again("a.model", {"w": W[0].reshape(1)}),
        gives={"w": [1]},
    ),
    case("Save {'name': array}", lambda: save("a.model", W), lambda: again("a.model", {"name": W}), gives={"name": W}),
    case("Give the name of a file", lambda: save(".", {"w": W}), lambda: again("./a", {"w": W}), gives={"w": W}),
)
