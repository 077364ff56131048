import html.parser

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import treescope

import fnopt
from fnopt.display import facts, markup

HOSTILE = "<script>alert(1)<&\"'><img src=x onerror=alert(1)>"


class Page(html.parser.HTMLParser):
    """What a browser would find in an object's HTML: its tags, and the words of each row."""

    def __init__(self, value):
        super().__init__()
        self.tags, self.open, self.rows, self.alerts = set(), [], [], []
        self.feed(value._repr_html_())
        assert not self.open
        self.lines = [" ".join("".join(row).split()) for row in self.rows]
        self.text = "\n".join(self.lines)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.open.append(tag)
        classes = dict(attrs).get("class", "").split()
        if tag == "summary" or "r" in classes:
            self.rows.append([])
            self.alerts.append("a" in classes)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if self.open[-1] != "style":
            self.rows[-1].append(data)


def everything(name="table"):
    params = fnopt.Params({name: jnp.ones((4, 2)), "head/w": jnp.ones((4, 2)), "head/v": jnp.ones((4, 2))})
    opt = fnopt.by_path({name: fnopt.adam(0.1, name=name), "*": fnopt.sgd(0.1)})
    return {
        "params": params,
        "packed": fnopt.pack(params),
        "rows": fnopt.Rows([1, 1, 3, -1], jnp.ones((4, 2)), 10),
        "state": opt.init(params),
        "optimizer": opt,
        "summary": fnopt.summary(params),
        "explanation": fnopt.explain(lambda p, ids: p[name][ids].sum(), params, np.arange(2)),
    }


def containers():
    return [value for kind, value in everything().items() if kind in ("params", "packed", "rows", "state")]


def forms(value):
    return repr(value), Page(value).text, treescope.render_to_text(value, ignore_exceptions=False)


def test_params_nest_with_sizes_and_joint_norms():
    params = fnopt.Params({"a/v": np.float32([3]), "a/w": np.float32([0, 4]), "b/c/d": np.int8([[2]])})
    assert Page(params).lines == [
        "Params 3 arrays, 4 values, 13 B",
        "shape dtype size norm",
        "a/ 12 B 5",
        "v (1,) float32 4 B 3",
        "w (2,) float32 8 B 4",
        "b/c/d (1, 1) int8 1 B 2",
    ]


@pytest.mark.parametrize("seed", range(5))
def test_every_path_is_shown_once(seed):
    rng = np.random.default_rng(seed)
    names = {"/".join(rng.choice(["a", "b", "ab", ""], rng.integers(1, 5))) for _ in range(30)}
    params = fnopt.Params({name: np.zeros(index + 1, np.int8) for index, name in enumerate(sorted(names))})
    text = Page(params).text
    assert [text.count(f"({len(array)},)") for array in params.values()] == [1] * len(params)


def test_a_bad_array_marks_its_row_and_those_above():
    page = Page(fnopt.Params({"a/v": np.float32([np.nan, 1]), "a/w": np.ones(1), "b": np.ones(1)}))
    assert [line.split()[0] for line, alert in zip(page.lines, page.alerts) if alert] == ["a/", "v"]
    assert "1 not finite" in page.text


def test_rows_show_the_dense_norm_and_distinct_ids():
    rows = everything()["rows"]
    assert repr(rows) == "Rows(4 ids into 10 rows, values: float32 of shape (4, 2))"
    assert Page(rows).lines[2:] == [
        "ids (4,) int32 16 B 2 distinct rows",
        "values (4, 2) float32 32 B",
        f"as a table (10, 2) float32 80 B {np.sqrt(2 * 2**2 + 2):.4g}",
    ]


def test_packed_arrays_keep_their_paths_and_offsets():
    packed = everything()["packed"]
    assert "table (4, 2) float32 16 32 B 2.828" in Page(packed).lines
    assert "table (4, 2) float32 32 B 2.828" in Page(fnopt.Params({"inner": packed})).lines


def test_a_state_says_which_stages_govern_each_path():
    params = {"table": jnp.ones((1024, 64)), "w": jnp.ones((4, 2)), "fixed": jnp.ones((4, 2))}
    routes = fnopt.by_path({"table": fnopt.exact(fnopt.sgd(0.1, 0.9)), "*": optax.sgd(0.1)})
    state = fnopt.freeze(fnopt.chain(fnopt.clip_by_value(1.0), routes), "fixed").init(params)
    assert "sgd + clip_by_value on 'table'" in repr(state)
    assert "optax + clip_by_value on 'w'" in repr(state)
    lines = Page(state).lines
    assert lines[2].startswith("table sgd + clip_by_value")
    assert lines[3] == "sgd/velocity (1024, 64) float32 262 kB 0"
    assert lines[4].startswith("ledger") and lines[4].endswith("settled")
    assert not any(line.startswith("fixed") for line in lines)


def test_an_optimizer_shows_every_combinator():
    routes = fnopt.by_path({("a", "b"): fnopt.exact(fnopt.sgd(0.5)), "*": optax.sgd(0.1)})
    opt = fnopt.skip_nonfinite(fnopt.freeze(fnopt.chain(routes, fnopt.average(0.5)), "a", [True, False]))
    lines = Page(opt).lines[2:]
    names = ["skip_nonfinite", "freeze", "chain", "by_path", "exact", "sgd", "from_optax", "average"]
    assert [line.split()[0] for line in lines] == names
    assert lines[1] == "freeze frozen: 1 row of a"
    assert lines[4].startswith("exact a, b") and lines[5] == "sgd rule lr=0.5"


def test_names_stay_text():
    for kind, value in everything(HOSTILE).items():
        page = Page(value)
        assert page.tags <= {"div", "style", "details", "summary", "b", "span"}
        assert kind == "rows" or HOSTILE in page.text
        tags, parser = set(), html.parser.HTMLParser()
        parser.handle_starttag = lambda tag, attrs, tags=tags: tags.add(tag)
        parser.feed(treescope.render_to_html(value, compressed=False, ignore_exceptions=False))
        assert "span" in tags and "img" not in tags
    assert "'a\\n\\x1b'" in Page(fnopt.Params({"a\n\x1b": np.ones(1)})).text


def test_treescope_shows_the_content():
    for kind, value in everything().items():
        assert ("num_rows=10" if kind == "rows" else "table") in forms(value)[2]


def test_tracers():
    seen = []
    jax.make_jaxpr(lambda values: seen.extend(map(forms, values)))(containers())
    assert len(seen) == 4 and all("traced" in page for _, page, _ in seen)


def test_concrete_arrays_inside_a_trace():
    values, seen = containers(), []
    jax.make_jaxpr(lambda: seen.extend(Page(value).text for value in values))()
    assert seen == [Page(value).text for value in values]


def test_donated_arrays():
    values = containers()
    for leaf in jax.tree.leaves(values):
        leaf.delete()
    assert all("donated" in forms(value)[1] for value in values)
    assert "(donated)" in repr(values[0])


@pytest.mark.parametrize(
    "change", [lambda x: None, lambda x: "label", lambda x: object(), lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)]
)
def test_leaves_may_be_anything(change):
    for value in containers():
        text, page, _ = forms(jax.tree.map(change, value))
        assert text.startswith(type(value).__name__) and page.startswith(type(value).__name__)


def test_a_state_of_axes():
    assert forms(fnopt.State(0, None, 0, None, 0))[0] == "State(step=0, stages=None, slots=0, ledgers=None, log=0)"


def test_a_large_table_stays_on_its_devices(monkeypatch):
    mesh = jax.make_mesh((2,), ("rows",))
    params = fnopt.shard(fnopt.Params({"t": np.ones((2**14, 64), "f")}), mesh, {"t": jax.P("rows")})
    pulled, kind = [], type(params["t"])
    to_host = kind.__array__  # NumPy cannot view a sharded array, so it has to ask for a copy.
    monkeypatch.setattr(kind, "__array__", lambda x, *args, **kw: pulled.append(x.size) or to_host(x, *args, **kw))
    assert "t (16384, 64) float32 4.19 MB 1024 shards of (8192, 64)" in Page(params).lines
    assert "(16384, 64)" in repr(params) and max(pulled, default=1) == 1
    np.asarray(params["t"])
    assert max(pulled) == 2**20


def test_a_huge_array_is_not_read():
    huge = np.broadcast_to(np.float32(1), (2**34, 4))
    assert Page(fnopt.Params({"t": huge})).lines[-1] == "t (17179869184, 4) float32 275 GB shape only"


def test_long_trees_are_cut_short():
    params = fnopt.Params({f"w{index:03}": np.float32([np.nan if index == 299 else 1]) for index in range(300)})
    assert len(repr(params).splitlines()) == 23 and "... 280 more" in repr(params)
    page = Page(params)
    assert page.lines[-1] == "... 200 more" and page.alerts[-1]


def test_a_failing_display_warns_and_degrades(monkeypatch):
    params = fnopt.Params({"w": np.ones(1)})
    monkeypatch.setattr(markup, "outline", None)
    monkeypatch.setattr(facts, "brief", None)
    with pytest.warns(UserWarning, match="Could not display this Params"):
        assert params._repr_html_() is None
        assert "Params object" in repr(params)


def test_a_state_that_holds_a_random_key_and_a_frozen_slice_are_shown():
    opt = fnopt.freeze(optax.noisy_sgd(0.1, key=0), "w", rows=slice(1))
    assert "rng_key key<fry>" in Page(opt.init({"w": jnp.ones(3)})).text
    assert "rows slice(None, 1, None) of w" in Page(opt).text
