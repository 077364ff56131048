import shutil
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy

import fnopt
from fnopt.formats import word_lists
from tests.advice.helpers import case, f32, following
from tests.io.helpers import written

TABLE = f32([0.5, 1], [2, 3])
GOOD, VECTORS = b"a 0.5 1\nb 2 3\n", (["a", "b"], TABLE)
FRAME = pd.DataFrame({"word": ["a", "b"], "x": TABLE[:, 0], "y": TABLE[:, 1]})


def read(data, **options):
    return fnopt.io.load_vectors(written(Path(), data), **options)


def edited(phrase, bad, good=GOOD, gives=VECTORS):
    return case(phrase, lambda: read(bad), lambda: read(good), gives=gives)


def as_glove(phrase, data, gives):
    return case(phrase, lambda: read(data), lambda: read(data, format="glove"), gives=gives)


def listed(phrase, bad, good):
    return case(phrase, lambda: word_lists.read(bad, 2), lambda: word_lists.read(good, 2), gives=good.decode().split())


def archived(kind):
    Path("folder").mkdir()
    Path("folder/a").write_bytes(GOOD)
    return shutil.make_archive("a", kind, "folder")


def unpacked(name):
    shutil.unpack_archive(name, "out", **({"filter": "data"} if name.endswith("tar") else {}))
    return fnopt.io.load_vectors("out/a")


def rewritten(*left_out):
    fnopt.save("a", {"w": TABLE, "epoch": 7})
    with safetensors.safe_open("a", "np") as file:
        metadata = {name: text for name, text in file.metadata().items() if name not in left_out}
    safetensors.numpy.save_file({"w": 2 * TABLE}, "b", metadata)
    return fnopt.load("b", like={"w": TABLE, "epoch": 0})


def cut_word():
    with warnings.catch_warnings(action="ignore"):
        return read(b"1 1\n\xe6\x97 2\n")[0][0]


test_text = following(
    edited("Save the file as UTF-8", b"\xe9t\xe9 0.5 1\nb 2 3\n", "été 0.5 1\nb 2 3\n".encode(), (["été", "b"], TABLE)),
    edited("Save it as UTF-8", GOOD.decode().encode("utf-16")),
    edited("Write numbers with a decimal point and no commas", b"a;0,5;1\nb;2;3\n", b"a;0.5;1\nb;2;3\n"),
    edited("Write numbers plainly", b"a 0.5 1\nb (2) 3\n", b"a 0.5 1\nb -2 3\n", (["a", "b"], [[0.5, 1], [-2, 3]])),
    edited("Remove a title or a comment", b"Vectors\n" + GOOD),
    edited("part the fields as the other lines do", b"a;0.5;1\n" + GOOD[8:] * 2),
    edited("Correct or remove it", GOOD * 5 + b"c 1\n", GOOD * 5, (["a", "b"] * 5, np.tile(TABLE, (5, 1)))),
    edited("Remove the line", b"word 0 1\n" + GOOD),
    edited(
        "write its numbers with decimal points",
        b"a 0 1\nb 2 3\n",
        b"a 0.0 1.0\nb 2 3\n",
        (["a", "b"], [[0, 1], [2, 3]]),
    ),
    edited("Write it without the index", FRAME.to_csv(sep="\t").encode(), FRAME.to_csv(sep="\t", index=False).encode()),
    edited("as in a spreadsheet. Remove it", GOOD + b"Total 2.5 4\n"),
    as_glove(
        'If it is a word, pass format="glove"', GOOD + b"total 2.5 4\n", (["a", "b", "total"], [*TABLE, [2.5, 4]])
    ),
    as_glove('are numbers. For vectors, pass format="glove"', b"7 0.5 1\n8 2 3\n", (["7", "8"], TABLE)),
    as_glove('their counts. For vectors, pass format="glove"', b"a 9\nb 4\n", (["a", "b"], [[9], [4]])),
    as_glove('no header, pass format="glove"', b"2 1\na 5\n", (["2", "a"], [[1], [5]])),
    case(
        "a bare matrix, which numpy.loadtxt reads",
        lambda: read(b"0.5 1\n2 3\n"),
        lambda: np.loadtxt("file"),
        gives=TABLE,
    ),
    case(
        'word.encode(errors="surrogateescape") gives back',
        lambda: read(b"1 1\n\xe6\x97 2\n"),
        lambda: cut_word().encode(errors="surrogateescape"),
        gives=b"\xe6\x97",
    ),
    listed("Keep only the words", b"sun 9\nsky 1\n", b"sun\nsky\n"),
    listed("If it stands for a row, give it a name", b"\nsky\n", b"<pad>\nsky\n"),
    listed("is a title or a header, remove it", b"word\nsun\nsky\n", b"sun\nsky\n"),
    listed("Give one on each line", b"sun sky\n", b"sun\nsky\n"),
)

test_binary = following(
    case("Unzip it first", lambda: fnopt.load(archived("zip")), lambda: unpacked("a.zip"), gives=VECTORS),
    case("tar archive. Unpack it first", lambda: fnopt.load(archived("tar")), lambda: unpacked("a.tar"), gives=VECTORS),
    case(
        "Read it with numpy.load",
        lambda: (np.save("a", TABLE), fnopt.load("a.npy")),
        lambda: np.load("a.npy"),
        gives=TABLE,
    ),
    case(
        "give their dtype in `like`",
        lambda: (np.savez("a", w=TABLE.astype(jnp.bfloat16)), fnopt.load("a.npz")),
        lambda: fnopt.load("a.npz", like={"w": np.zeros((2, 2), jnp.bfloat16)}),
        gives={"w": TABLE},
    ),
    case(
        "must leave out the metadata 'fnopt.checksums' and 'fnopt.version'",
        rewritten,
        lambda: rewritten("fnopt.checksums", "fnopt.version"),
        gives={"w": 2 * TABLE, "epoch": 7},
    ),
)
