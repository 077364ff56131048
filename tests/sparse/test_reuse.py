"""Without `jit`, a gradient is compiled once, and never uses a value that has since changed."""

import dataclasses
import functools
import types

import jax
import numpy as np
import pytest

import fnopt

TABLE, IDS = np.ones(5, np.float32), np.array([3])
FACTOR = 1.0


@pytest.fixture
def compilations():
    found = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


def slope(loss, *args):
    return np.asarray(fnopt.grad(loss)(TABLE, *args).values).item()


def test_a_new_wrapper_and_new_numbers_trace_nothing(compilations):
    traces = []

    def loss(w, ids, factor):
        traces.append(1)
        return w[ids].sum() * factor * 1.5

    assert slope(loss, IDS, 1.0) == 1.5
    assert compilations
    compilations.clear()
    assert [slope(lambda *args: loss(*args), IDS + i, 2.0 * i) for i in (0, 1, 1)] == [0, 3, 3]
    assert len(traces) == 2 and not compilations


def test_a_lambda_that_captures_each_batch_compiles_once(compilations):
    for step, ids in enumerate(map(jax.device_put, np.arange(6).reshape(3, 2))):
        grads = fnopt.grad(lambda w, ids=ids: jax.nn.relu(w[ids]).sum())(TABLE)
        assert grads.ids.tolist() == [2 * step, 2 * step + 1]
        assert step == 0 or not compilations
        compilations.clear()


def test_vmap_without_jit_compiles_once(compilations):
    for step in range(2):
        compilations.clear()
        grads = jax.vmap(fnopt.grad(lambda w, i: w[i]), (None, 0))(TABLE, np.array([step, 2]))
    assert not compilations and grads.ids.tolist() == [[1], [2]]


def test_no_dense_table_is_built(monkeypatch):
    """Whatever a call without `jit` hands to the compiler needs next to no memory."""
    jit, sizes = jax.jit, []

    def measured(function, **options):
        jitted = jit(function, **options)

        def call(*args):
            memory = jitted.lower(*args).compile().memory_analysis()
            sizes.append(memory.temp_size_in_bytes + memory.output_size_in_bytes)
            return jitted(*args)

        return call if function.__name__ == "gradient" else jitted

    monkeypatch.setattr(jax, "jit", measured)
    assert fnopt.grad(lambda w: (2 * w)[IDS].sum())(np.ones(2**20, np.float32)).values.tolist() == [2]
    assert len(sizes) == 1 and sizes[0] < 2**12


@dataclasses.dataclass
class Settings:
    factor: float = 1.0

    def __call__(self, w):
        return self.loss(w)

    def loss(self, w):
        return w[IDS].sum() * self.factor


def global_factor():
    return FACTOR


def changing_losses(monkeypatch):
    """Losses of slope 1, each with a way to make it 2."""
    nested, array, settings = {"factors": [1.0]}, np.ones(1, np.float32), [Settings() for _ in range(4)]
    module, factor = types.ModuleType("config"), 1.0
    module.__file__, module.factor = __file__, 1.0

    class Constants:
        factor = 1.0

    def rebind():
        nonlocal factor
        factor = 2.0

    def set_on(owner):
        return lambda: setattr(owner, "factor", 2.0)

    yield "closure", lambda w: w[IDS].sum() * factor, rebind
    yield "global", lambda w: w[IDS].sum() * global_factor(), lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0)
    yield "item", lambda w: w[IDS].sum() * nested["factors"][0], lambda: nested["factors"].insert(0, 2.0)
    yield "array", lambda w: (w[IDS] * array).sum(), lambda: array.fill(2)
    yield "attribute", lambda w: settings[0].loss(w), set_on(settings[0])
    yield "method", settings[1].loss, set_on(settings[1])
    yield "callable", settings[2], set_on(settings[2])
    yield "partial", functools.partial(Settings.loss, settings[3]), set_on(settings[3])
    yield "module", lambda w: w[IDS].sum() * module.factor, set_on(module)
    yield "class", lambda w: w[IDS].sum() * Constants.factor, set_on(Constants)


def test_captured_values_are_never_stale(monkeypatch):
    for kind, loss, change in changing_losses(monkeypatch):
        assert slope(loss) == 1, kind
        change()
        assert slope(loss) == 2, kind


def test_an_argument_changed_in_place_is_not_stale():
    settings = Settings()
    for settings.factor in (1.0, 2.0):
        assert slope(lambda w, settings: settings.loss(w), settings) == settings.factor


def test_a_captured_tracer_is_not_kept():
    def outer(factor):
        return fnopt.grad(lambda w: w[IDS].sum() * factor**2)(TABLE).values[0]

    with jax.checking_leaks():
        assert [jax.grad(outer)(x) for x in (1.0, 3.0)] == [2, 6]
