import collections
import contextlib
import copy
import dataclasses
import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import P

import fnopt
from fnopt import Params, Rows, Vocabulary, pack
from tests.advice.helpers import abstract, case, f32, following, mesh, ones

W, BIG = f32(1, 2), np.array([2**32 + 1])
PARAMS = Params({"a": {"w": W}, "n": np.int32([1])})
SGD = fnopt.sgd(1.0)


class Items(dict):
    pass


@dataclasses.dataclass
class Holder:
    w: object


def registered_items():
    cls = type("Items", (dict,), {})
    jax.tree_util.register_pytree_with_keys(
        cls, lambda x: ([(jax.tree_util.DictKey(k), x[k]) for k in x], tuple(x)), lambda ks, xs: cls(zip(ks, xs))
    )
    return cls(w=W)


def stepped(loss, *args):
    return fnopt.train_step(loss, SGD)(W, SGD.init(W), *args)[0]


def shape_after(loss, *args):
    return fnopt.train_step(loss, SGD).trace(W, SGD.init(W), *args).out_info[0].shape


def over_lengths(padded):
    """The step for sixteen lengths of ids, which is only traced unless they are padded."""
    step, w, state = fnopt.train_step(lambda w, ids: fnopt.lookup(w, ids).sum(), SGD), W, SGD.init(W)
    for length in range(1, 17):
        ids = np.zeros(length, np.int32)
        if padded:
            w, state, _ = step(w, state, np.pad(ids, (0, 16 - length), constant_values=-1))
        else:
            step.trace(w, state, ids)
    return w


def trained_paths(params):
    return list(SGD.init(params).slots["sgd"])


def with_x64(call):
    with jax.enable_x64():
        return call()


def first(w, n):
    return w[:n].sum()


def shard_shapes(params, specs):
    return {path: x.sharding.shard_shape(x.shape) for path, x in fnopt.shard(params, mesh(), specs).items()}


def ids(*batches, capacity=4, grown=None, will_reset=False, **options):
    """The ids of the last batch."""
    vocabulary = Vocabulary(capacity, **options)
    for batch in batches[:-1]:
        vocabulary.assign(batch)
    vocabulary.grow(grown or capacity)
    return vocabulary.assign(batches[-1], will_reset)[0]


def after_eviction(by_hand):
    vocabulary, table = Vocabulary(2, evict="lru"), jnp.ones(2)
    vocabulary.assign(["a"])
    if by_hand:
        return SGD.reset_rows(table, SGD.init(table), "", vocabulary.assign(["b"], will_reset=True)[1], 0)[0]
    return SGD.assign_rows(table, SGD.init(table), vocabulary, "", ["b"], 0)[0]


def in_a_worker(prepare):
    vocabulary = Vocabulary(3)
    vocabulary.assign(["a"])
    with mock.patch("os.getpid", return_value=os.getpid() + 1):
        return prepare(vocabulary).assign(["b", "a"])[0]


def after_a_crash():
    vocabulary = Vocabulary(3)
    vocabulary.assign(["a"])
    fnopt.save("run", {"keys": vocabulary})
    with mock.patch.object(type(vocabulary._cache), "admit", side_effect=MemoryError), contextlib.suppress(MemoryError):
        vocabulary.assign(["b"])
    vocabulary.assign(["b"])


def from_checkpoint():
    return fnopt.load("run", like={"keys": Vocabulary(3)})["keys"]


def fitted(rows, grown):
    vocabulary = Vocabulary(2)
    vocabulary.grow(grown)
    vocabulary.check_table(ones(rows))
    return rows - vocabulary.capacity


test_trees = following(
    case(
        "Convert it first if that is meant",
        lambda: PARAMS.set("n", 2.5),
        lambda: PARAMS.set("n", int(2.5))["n"],
        gives=[2],
    ),
    case(
        "64-bit types need jax.config.update('jax_enable_x64', True)",
        lambda: PARAMS.set("n", BIG),
        lambda: with_x64(lambda: PARAMS.set("n", BIG))["n"],
        gives=BIG,
    ),
    case("Use .set(path, value)", lambda: setattr(PARAMS, "n", 3), lambda: PARAMS.set("n", 3)["n"], gives=[3]),
    case("with no leading slash", lambda: PARAMS.set("/a/w", 3), lambda: PARAMS.set("a/w", 3)["a/w"], gives=[3, 3]),
    case(
        "Choose arrays with `only=`, move them with `prefix=`, or fill part of a table with set_rows",
        lambda: PARAMS.copy_from({"w": f32(5, 2), "other": W}),
        lambda: PARAMS.copy_from({"w": f32(5, 2), "other": W}, only="w", prefix="a")["a/w"],
        lambda: PARAMS.set_rows("a/w", [0], [5])["a/w"],
        gives=[5, 2],
    ),
    case(
        "Keep one vector for each row",
        lambda: PARAMS.set_rows("a/w", [0, 0], [4, 5]),
        lambda: PARAMS.set_rows("a/w", [0], [5])["a/w"],
        gives=[5, 2],
    ),
    case(
        "'*' stands for any text, '/' included",
        lambda: PARAMS.select("w"),
        lambda: PARAMS.select("*w"),
        gives={"a/w": W},
    ),
    case(
        "a glob such as '*embedding', or a list",
        lambda: PARAMS.select(3),
        lambda: PARAMS.select(["*n"]),
        gives={"n": [1]},
    ),
    case(
        "Rename one of their keys",
        lambda: fnopt.size({"a/w": W, "a": {"w": W}}),
        lambda: fnopt.size({"a_w": W, "a": {"w": W}}),
        gives=4,
    ),
    case(
        "Convert it with dict(...), or register the class with jax.tree_util.register_pytree_with_keys",
        lambda: trained_paths(Items(w=W)),
        lambda: trained_paths(dict(Items(w=W))),
        lambda: trained_paths(registered_items()),
        gives=["w"],
    ),
    case(
        "as with jax.tree_util.register_dataclass, or hold them in a dict or a NamedTuple",
        lambda: trained_paths({"h": Holder(W)}),
        lambda: trained_paths({"h": jax.tree_util.register_dataclass(dataclasses.make_dataclass("H", ["w"]))(W)}),
        lambda: trained_paths({"h": collections.namedtuple("H", "w")(W)}),
        gives=["h/w"],
    ),
    case(
        "use jax.tree_util.Partial",
        lambda: trained_paths({"f": functools.partial(jnp.dot, W)}),
        lambda: len(trained_paths({"f": jax.tree_util.Partial(jnp.dot, W)})),
        gives=1,
    ),
)

test_arguments = following(
    case(
        "as by `ids % num_rows` or a Vocabulary, pass a quantity as a float, or set jax_enable_x64",
        lambda: stepped(lambda w, ids: w[ids % 2].sum(), BIG),
        lambda: stepped(lambda w, ids: w[ids].sum(), BIG % 2),
        lambda: stepped(lambda w, x: (w[1] * x / 2.0**32).sum(), BIG.astype(float)),
        lambda: with_x64(lambda: stepped(lambda w, ids: w[ids % 2].sum(), BIG)),
        gives=[1, 1],
    ),
    case(
        "close over it or bind it with functools.partial",
        lambda: stepped(first, 1),
        lambda: stepped(lambda w: first(w, 1)),
        lambda: stepped(functools.partial(first, n=1)),
        gives=[0, 2],
    ),
    case("Pad ids with -1", lambda: over_lengths(False), lambda: over_lengths(True), gives=[1 - 136, 2]),
    case(
        "Use a tuple, a frozenset or a frozen dataclass",
        lambda: shape_after(lambda w, names: w.sum(), {"a"}),
        lambda: shape_after(lambda w, names: w.sum() * len(names), ("a",)),
        lambda: shape_after(lambda w, names: w.sum() * len(names), frozenset("a")),
        lambda: shape_after(lambda w, x: first(w, x.n), dataclasses.make_dataclass("S", ["n"], frozen=True)(1)),
        gives=[2],
    ),
)

test_packed = following(
    case(
        "Give an array's whole path, or call .unpack()",
        lambda: pack({"a": {"w": W}})["a"],
        lambda: pack({"a": {"w": W}})["a/w"],
        lambda: pack({"a": {"w": W}}).unpack()["a"]["w"],
        gives=W,
    ),
    case(
        "Unpack it, change the tree, and pack it again",
        lambda: setattr(pack({"w": W}), "w", -W),
        lambda: pack(pack({"w": W}).unpack() | {"w": -W})["w"],
        gives=-W,
    ),
    case(
        "Call to_dense first",
        lambda: pack({"w": Rows([1], [2.0], 2)}),
        lambda: pack(fnopt.to_dense({"w": Rows([1], [2.0], 2)}))["w"],
        gives=[0, 2],
    ),
    case(
        "Use jax.eval_shape(pack, tree)",
        lambda: pack({"w": abstract(2)}),
        lambda: fnopt.size(jax.eval_shape(pack, {"w": abstract(2)})),
        gives=2,
    ),
    case(
        "Make it an array, or leave it outside",
        lambda: pack({"w": W, "bytes": bytearray(2)}),
        lambda: pack({"w": W, "bytes": np.array(bytearray(2))})["w"],
        gives=W,
    ),
)

test_placement = following(
    case(
        "as in {'*table': P('rows')}",
        lambda: shard_shapes({"table": W}, P("rows")),
        lambda: shard_shapes({"table": W}, {"*table": P("rows")}),
        gives={"table": [1]},
    ),
    case(
        "a PartitionSpec such as P('rows')",
        lambda: shard_shapes({"table": W}, {"table": "rows"}),
        lambda: shard_shapes({"table": W}, {"table": P("rows")}),
        gives={"table": [1]},
    ),
    case(
        "Use a narrower pattern, or put one that gives it P() first",
        lambda: shard_shapes({"table": W, "b": ones()}, {"*": P("rows")}),
        lambda: shard_shapes({"table": W, "b": ones()}, {"table": P("rows")}),
        lambda: shard_shapes({"table": W, "b": ones()}, {"b": P(), "*": P("rows")}),
        gives={"table": [1], "b": []},
    ),
    case(
        "Pad it to 4 rows",
        lambda: shard_shapes({"table": ones(3)}, {"*": P("rows")}),
        lambda: shard_shapes({"table": ones(4)}, {"*": P("rows")}),
        gives={"table": [2]},
    ),
)

test_vocabulary = following(
    case(
        "Call it outside jax.jit, and pass ids",
        lambda: jax.jit(ids)(np.array([7, 5])),
        lambda: jax.jit(fnopt.lookup)(W, ids([7, 5])),
        gives=W,
    ),
    case("Use strings", lambda: ids([2**64, 1]), lambda: ids([str(2**64), "1"]), gives=[0, 1]),
    case("strings. Convert them to one kind", lambda: ids([1, "a"]), lambda: ids(["1", "a"]), gives=[0, 1]),
    case(
        "or more. Convert them to one kind: int64, uint64 or str",
        lambda: ids([-1], [2**63]),
        lambda: ids([-1], np.uint64([2**63]).astype(np.int64)),
        lambda: ids(np.int64([-1]).astype(np.uint64), [2**63]),
        lambda: ids(["-1"], [str(2**63)]),
        gives=[1],
    ),
    case(
        "Drop it, or fill it with a key of its own",
        lambda: ids(pd.Series([7, None], dtype="Int64")),
        lambda: ids(pd.Series([7, None, 8], dtype="Int64").dropna()),
        lambda: ids(pd.Series([7, None], dtype="Int64").fillna(-1)),
        gives=[0, 1],
    ),
    case(
        "Drop it, or fill it with a key of its own",
        lambda: ids(pd.Series([7, None])),
        lambda: ids(pd.Series([7, None], dtype="Int64").fillna(-1)),
        gives=[0, 1],
    ),
    case(
        "Pass them in a list, in lists of equal length, in an array or in a column",
        lambda: ids({"a": 0, "b": 0}.keys()),
        lambda: ids(["a", "b"]),
        lambda: ids([["a", "b"], ["b", "a"]])[0],
        lambda: ids(np.array(["a", "b"])),
        lambda: ids(pd.Series(["a", "b"])),
        gives=[0, 1],
    ),
    case("read them as integers", lambda: ids([2.0**60, 1.0]), lambda: ids([2**60, 2**60 + 1]), gives=[0, 1]),
    case("Decode them first", lambda: ids([b"a"]), lambda: ids([b"a".decode()]), gives=[0]),
    case("Make a new one", lambda: ids(["a"], grown=2), lambda: ids(["a"], capacity=2), gives=[0]),
    case(
        "Give it that many rows, or grow the vocabulary",
        lambda: fitted(3, 2),
        lambda: fitted(2, 2),
        lambda: fitted(3, 3),
        gives=0,
    ),
    case("Load its last checkpoint", after_a_crash, lambda: from_checkpoint().assign(["b", "a"])[0], gives=[1, 0]),
    case("copy.copy(vocabulary)", lambda: in_a_worker(lambda x: x), lambda: in_a_worker(copy.copy), gives=[1, 0]),
    case(
        "Use smaller batches, or grow the vocabulary",
        lambda: ids(["a", "b"], capacity=2, evict="lru"),
        lambda: ids(["a"], ["b"], capacity=2, evict="lru", will_reset=True)[0],
        lambda: ids(["a", "b"], capacity=2, evict="lru", grown=3)[0],
        gives=0,
    ),
    case(
        "Call opt.assign_rows, which resets their rows, or pass will_reset=True and give `fresh` to opt.reset_rows",
        lambda: ids(["a"], ["b"], capacity=2, evict="lru"),
        lambda: after_eviction(by_hand=False),
        lambda: after_eviction(by_hand=True),
        gives=[0, 1],
    ),
    case(
        "grow it and its table, or make it with evict='lru' or 'lfu'",
        lambda: ids(["a"], ["b"], capacity=2),
        lambda: ids(["a"], ["b"], capacity=2, grown=3) >= 0,
        lambda: ids(["a"], ["b"], capacity=2, evict="lru", will_reset=True) >= 0,
        lambda: ids(["a"], ["b"], capacity=2, evict="lfu", will_reset=True) >= 0,
        gives=[True],
    ),
)
