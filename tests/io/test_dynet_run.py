import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt.io import FormatError, load_dynet_run, save_dynet_run
from tests.io.helpers import DYNET, TEXT_VARIANTS, assert_refused, assert_same, recorded, written
from tests.io.test_fuzz import mutated

RUNS = sorted(DYNET.glob("trainer_*.state"))
ADAM = DYNET / "trainer_adam_ema.state"


def resumed(path):
    """Only the bounds of a cycle are passed, since DyNet does not save them."""
    run = recorded(path)
    options = run["hyperparameters"] if run["trainer"] == "cyclical_sgd" else {}
    return load_dynet_run(path.with_suffix(".model"), path, **options)


def gradients(event):
    """Padded with filler to one length, so that one compilation serves every step."""
    rows = event["rows"]["E"]
    padding = 8 - len(rows["ids"])
    table = fnopt.Rows(rows["ids"] + [-1] * padding, rows["grads"] + [[0.0] * 3] * padding, 7)
    return fnopt.Params({name: np.float32(grad) for name, grad in event["grads"].items()} | {"E": table})


def tokens(path):
    return [float(token) if token[0] in "+-" else token for token in path.read_text().split()]


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_a_run_begun_in_dynet_goes_on_as_recorded(path):
    run = recorded(path)
    opt, params, state = resumed(path)
    assert opt.info(state)["step"] == run["saved"]["after_events"] < len(run["events"])
    for event in run["events"][run["saved"]["after_events"] :]:
        if event["op"] == "step":
            params, state = opt.update(params, gradients(event), state)
            values = params
        else:
            values = opt.averaged(params, state, debias=event["bias_correction"])
        [rate] = [value for name, value in opt.info(state).items() if name.endswith("/lr")]
        assert rate == pytest.approx(event["expected"]["learning_rate"], abs=5e-6)
        for name, expected in event["expected"]["values"].items():
            np.testing.assert_allclose(values[name], expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_writes_the_files_that_dynet_wrote(tmp_path, path):
    save_dynet_run(tmp_path / "model", tmp_path / "state", *resumed(path), tables="E")
    assert (tmp_path / "model").read_bytes() == path.with_suffix(".model").read_bytes()
    ours, theirs = tokens(tmp_path / "state"), tokens(path)
    if path.stem == "trainer_eg":  # Its last line starts with two scratch numbers.
        theirs[-9:-7] = 0, 0
    assert ours == [x if isinstance(x, str) else pytest.approx(x, rel=3e-7) for x in theirs]


def test_a_large_table_under_decay_goes_to_dynets_files_and_back(tmp_path):
    options = {"weight_decay": 0.01}
    opt = fnopt.presets.dynet("momentum", average={"kind": "cumulative", "every": 2}, **options)
    params = fnopt.Params({"E": jax.random.normal(jax.random.key(0), (8192, 2, 4))})

    def train(params, state, steps):
        for step in steps:
            grads = fnopt.Params({"E": fnopt.Rows([step, 9], jnp.arange(16.0).reshape(2, 2, 4), 8192)})
            params, state = opt.update(params, grads, state)
        return params, state

    params, state = train(params, opt.init(params), range(3))
    save_dynet_run(tmp_path / "model", tmp_path / "state", opt, params, state, tables="E")
    loaded, *run = load_dynet_run(tmp_path / "model", tmp_path / "state", **options)
    assert loaded == opt
    ends = [train(*start, range(3, 6)) for start in ((params, state), run)]
    for read in (opt.averaged, lambda *end: opt.settle(*end)[0]):
        np.testing.assert_allclose(read(*ends[1])["E"], read(*ends[0])["E"], atol=5e-6)


def test_parameters_that_the_state_lacks_start_at_zero(tmp_path):
    _, known, before = resumed(ADAM)
    late = {"late": np.ones(2, np.float32), "F": np.ones((3, 2), np.float32)}
    fnopt.save(tmp_path / "model", {path: known[path] for path in "WbE"} | late, "dynet", tables=["E", "F"])
    _, params, state = load_dynet_run(tmp_path / "model", ADAM)
    assert set(params) == {*known, *late}
    for label, slots in before.slots.items():
        assert_same({path: state.slots[label][path] for path in slots}, slots)
    assert not any(state.slots["adam"][path][slot].any() for path in late for slot in ("mu", "nu"))


def test_the_average_may_cover_fewer_parameters_than_the_slots(tmp_path):
    lines = ADAM.read_bytes().replace(b"#MA# 2 1", b"#MA# 1 1").splitlines(keepends=True)
    path = written(tmp_path, b"".join(lines[:5] + lines[6:]))
    opt, params, state = load_dynet_run(ADAM.with_suffix(".model"), path)
    averages, whole = opt.averaged(params, state), opt.averaged(*resumed(ADAM)[1:])
    assert_same(dict(averages), dict(whole) | {"b": params["b"]})


def test_the_resumed_state_can_be_donated():
    opt, params, state = resumed(ADAM)
    step = fnopt.train_step(lambda p: p["E"][jnp.array([1])].sum() + p["W"].sum(), opt)
    assert opt.info(step(params, state)[1])["step"] == 4


def test_load_gives_the_slots_by_position():
    slots, expected = fnopt.load(ADAM), recorded(ADAM)["saved"]["slots"]
    assert len(slots) == 9
    for name, values in expected.items():
        assert_same(slots[f"{name}/dense/0"], np.float32(values["W"]).ravel("F"))
        assert_same(slots[f"{name}/table/0"], np.float32(values["E"]).ravel())
    settings = json.loads(fnopt.io.describe(ADAM).metadata["dynet:trainer"])
    assert settings.items() >= recorded(ADAM)["hyperparameters"].items()


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_read_the_same(tmp_path, variant):
    path = written(tmp_path, TEXT_VARIANTS[variant](ADAM.read_bytes()))
    assert_same(fnopt.load(path), fnopt.load(ADAM))
    assert fnopt.io.describe(path) == fnopt.io.describe(ADAM)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"#AdamTrainer#", b"#OtherTrainer#", "line 8 should name one of"),
        (b"#MA# 2 1", b"#MA# 2 2", "counts other parameters"),
        (b"#Parameter# 6", b"#Parameter# 99999999999", "should have 99,999,999,999 numbers"),
        (b"Exponential", b"Harmonic", "gives mode as 'Harmonic'"),
        (b"+3.00000000e+00", b"-1", "gives steps as '-1'"),
        (b"+2.89999992e-02\n", b"+2.8", "middle of a number"),
    ],
)
def test_bad_files(tmp_path, old, new, cause):
    assert_refused(written(tmp_path, ADAM.read_bytes().replace(old, new)), cause)


def test_a_state_that_cannot_be_resumed_is_refused(tmp_path):
    swapped = written(tmp_path, ADAM.read_bytes().replace(b"Exponential +0", b"Exponential +1"))
    for model, trainer, cause in [
        ("extremes.model", ADAM, "2 dense parameters and 1 tables, but the model has 1 and 0"),
        ("trainer_eg.model", ADAM, r"'W' has 6 values, not the shape \(5,\)"),
        ("trainer_adam.model", swapped, "while swapped"),
    ]:
        with pytest.raises(FormatError, match=f"{trainer.name}: .*{cause}"):
            load_dynet_run(DYNET / model, trainer)


def test_a_damaged_state_resumes_or_is_refused(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(100):
        try:
            load_dynet_run(ADAM.with_suffix(".model"), written(tmp_path, mutated(ADAM.read_bytes(), rng)))
            outcomes.add("result")
        except FormatError:
            outcomes.add("error")
    assert outcomes == {"result", "error"}


@pytest.mark.parametrize(
    ("opt", "cause"),
    [
        (fnopt.adam(0.1), "no DyNet trainer takes the steps of adam"),
        (fnopt.sgd(0.1, momentum=0.9), "no DyNet trainer takes the steps of sgd"),
        (fnopt.chain(fnopt.sgd(0.1), fnopt.max_norm(1.0)), "no place for max_norm"),
        (fnopt.by_path({"a": fnopt.sgd(0.1), "b": fnopt.adagrad(0.1)}), "treats all parameters alike"),
        (fnopt.sgd(0.1), "'b' has values that are not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_dynet_could_not_go_on_with_writes_neither_file(tmp_path, opt, cause):
    params = {"a": jnp.ones(1), "b": jnp.array([jnp.nan])}
    with pytest.raises(FormatError, match=cause):
        save_dynet_run(tmp_path / "model", tmp_path / "state", opt, params, opt.init(params))
    assert not list(tmp_path.iterdir())
