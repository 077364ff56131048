import argparse
import contextlib
import io
from pathlib import Path

import fnopt
from fnopt.cli import corpus, demo_options, main
from tests.advice.helpers import case, f32, following

TABLE = f32([0.5, 1], [2, 3])


def run(line):
    """Run a command beside some small files. What it prints is returned, or raised if it fails."""
    fnopt.save("run", {"E": TABLE, "b": TABLE[0], "epoch": 7}, metadata={"note": "first"})
    fnopt.save("two", {"E": TABLE, "F": -TABLE})
    Path("words").write_text("a\nb\n")
    Path("numbered").write_text("7 0.5 1\n8 2 3\n")
    Path("narrow").write_text("2 1\na 5\n")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = main(line.split())
    if status:
        raise ValueError(out.getvalue())
    return out.getvalue()


def made(line, read=fnopt.load):
    run(f"convert {line}")
    return read(line.split()[1])


def added(phrase, line, options, gives):
    return case(phrase, lambda: made(line), lambda: made(f"{line} {options}", fnopt.io.load_vectors), gives=gives)


test_convert = following(
    case(
        "Give another name, or --force",
        lambda: made("two run"),
        lambda: made("two other"),
        lambda: made("two run --force"),
        gives={"E": TABLE, "F": -TABLE},
    ),
    case(
        "To accept that, give --lossy",
        lambda: made("run a.npz"),
        lambda: made("run a.npz --lossy"),
        gives={"E": TABLE, "b": TABLE[0]},
    ),
    added("Choose the tables with --tables", "run a.vec --words words", "--tables E", (["a", "b"], TABLE)),
    added("Choose one with --tables", "two a.vec --words words", "--tables E", (["a", "b"], TABLE)),
    added("Save it with --words", "two a.vec --tables E", "--words words", (["a", "b"], TABLE)),
    added('For vectors, pass format="glove" or --from glove', "numbered a", "--from glove", (["7", "8"], TABLE)),
    added('header, pass format="glove" or --from glove', "narrow a", "--from glove", (["2", "a"], [[1], [5]])),
)


def words(data):
    Path("text").write_bytes(data)
    return corpus.read_words(["text"])


def output(name):
    Path("text").touch()
    return demo_options.check_output(argparse.Namespace(output=name, text=["text"]))


test_demo = following(
    *(
        case(phrase, lambda data=data: words(data), lambda: words("un été".encode()), gives=["un", "été"])
        for phrase, data in [
            ("Give a file of plain text", b""),
            ("or save it as UTF-8", "un été".encode("utf-16")),
            ("Save it as UTF-8", "un été".encode("latin-1")),
        ]
    ),
    case("Give the name of a file", lambda: output("."), lambda: output("vectors"), gives=None),
    case("Choose another name", lambda: output("text"), lambda: output("vectors"), gives=None),
)


def test_show_says_how_to_see_the_metadata(tmp_path):
    with contextlib.chdir(tmp_path):
        assert "print it with --metadata" in run("show run")
        assert "first" in run("show run --metadata")
