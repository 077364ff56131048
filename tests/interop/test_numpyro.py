"""NumPyro's `SVI` under `NumPyroOptimizer`, against the same under Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import SVI, Trace_ELBO, autoguide

import fnopt
from fnopt.interop import NumPyroOptimizer
from tests.optim.helpers import assert_close, assert_same_bits

ROWS, WIDTH, STEPS, KEY = 8192, 8, 6, jax.random.key(0)
DATA = np.random.default_rng(0).normal(size=ROWS).astype(np.float32)


def plate(*_):
    return numpyro.plate("rows", ROWS, subsample_size=64)


def model(data, penalty=0.0):
    shift, seen = numpyro.param("shift", 0.5), numpyro.primitives.mutable("seen", {"calls": jnp.zeros(())})
    seen["calls"] += 1
    numpyro.factor("penalty", penalty)
    with plate():
        z = numpyro.sample("z", dist.Normal().expand([WIDTH]).to_event(1))
        numpyro.sample("x", dist.Normal(z.sum(-1) + shift), obs=numpyro.subsample(jnp.asarray(data), 0))


def make_svi(optim=None):
    optim = optim or NumPyroOptimizer(fnopt.exact(fnopt.adam(0.05)), sparse=["z_auto_loc", "z_auto_scale"])
    return SVI(model, autoguide.AutoNormal(model, create_plates=plate), optim, Trace_ELBO())


@pytest.fixture(scope="module")
def dense():
    svi = make_svi(optax.adam(0.05))
    result = svi.run(KEY, STEPS, DATA, progress_bar=False)
    return result, jax.jit(svi.evaluate)(result.state, DATA)


@pytest.mark.parametrize("options", [{"progress_bar": False}, {"stable_update": True}])
def test_run_has_the_numbers_of_optax(dense, options):
    svi = make_svi()
    result = svi.run(KEY, STEPS, DATA, **options)
    assert_close(result.params, dense[0].params, 1e-4)
    np.testing.assert_allclose(result.losses, dense[0].losses, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(svi.evaluate)(result.state, DATA), dense[1], rtol=1e-5)
    assert result.state.optim_state[0] == STEPS and result.state.mutable_state == dense[0].state.mutable_state


def test_bare_updates_compile_once_and_leave_the_old_state(dense, caplog):
    svi = make_svi()
    first = svi.init(KEY, DATA)
    start, state = jax.device_get(svi.get_params(first)), svi.update(svi.update(first, DATA)[0], DATA)[0]
    with jax.log_compiles():
        for _ in range(STEPS - 2):
            state, _ = svi.update(state, DATA)
    assert "Compiling" not in caplog.text
    assert_close(svi.get_params(state), dense[0].params, 1e-4)
    assert_same_bits(svi.get_params(first), start)


def test_a_donating_stable_update_copies_no_table_and_skips_what_is_not_finite():
    svi = make_svi()
    state = svi.init(KEY, DATA)
    step = jax.jit(svi.stable_update, donate_argnums=0).lower(state, DATA, 0.0).compile()
    assert step.memory_analysis().temp_size_in_bytes < ROWS * WIDTH * 4
    state, _ = step(state, DATA, 0.0)
    before = jax.tree.map(np.array, svi.get_params(state))
    for arguments in (DATA * np.nan, 0.0), (DATA, -np.inf):
        state, loss = step(state, *arguments)
        assert np.isnan(loss) and state.optim_state[0] == 1
        assert_same_bits(svi.get_params(state), before)
    assert np.isfinite(svi.get_params(svi.init(KEY, DATA))["z_auto_loc"]).all()


def lookup_model(ids):
    table, frozen = numpyro.param("table", jnp.zeros(100)), numpyro.param("frozen", jnp.ones(10))
    numpyro.factor("reward", (jnp.take(table, ids[0]) * jnp.take(frozen, ids[1])).sum())


def test_a_lazy_rule_moves_only_its_rows_and_an_id_past_the_end_trains_nothing():
    optim = NumPyroOptimizer(fnopt.freeze(fnopt.sgd(1.0, momentum=0.5), "frozen"))
    svi = SVI(lookup_model, lambda ids: None, optim, Trace_ELBO())
    state, step = svi.init(KEY, np.zeros((2, 1), int)), jax.jit(svi.update)
    for ids in [3, 0], [100, 0], [3, 10], [4, 0]:
        state, _ = step(state, np.array(ids)[:, None])
    np.testing.assert_array_equal(svi.get_params(state)["table"], np.isin(np.arange(100), [3, 4]))
    with pytest.raises(IndexError, match=r"2 step.*id 100 of 'table'"):
        optim.opt.check(state.optim_state[1][1])


def test_bare_updates_see_what_a_custom_derivative_captures():
    def model(factor):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvps(lambda tangent, *_: factor * tangent)
        numpyro.factor("reward", scaled(numpyro.param("x", 0.0)))

    svi = SVI(model, lambda factor: None, NumPyroOptimizer(fnopt.sgd(1.0)), Trace_ELBO())
    state = svi.init(KEY, 1.0)
    for factor in 1.0, 2.0, jnp.array(4.0), jnp.array(8.0):
        state, _ = svi.stable_update(state, factor)
    assert svi.get_params(state)["x"] == 15


def test_forward_mode_goes_through_a_while_loop():
    def model():
        x = jax.lax.while_loop(lambda x: x < 5, lambda x: 2 * x, numpyro.param("x", 1.0))
        numpyro.factor("reward", -x)

    svi = SVI(model, lambda: None, NumPyroOptimizer(fnopt.sgd(0.1)), Trace_ELBO())
    state, loss = svi.update(svi.init(KEY), forward_mode_differentiation=True)
    assert_close((loss, svi.get_params(state)["x"]), (8, 0.2))


def test_given_gradients_step_an_exact_rule_wherever_it_stands():
    rule = fnopt.by_path({"w": fnopt.exact(fnopt.sgd(1.0, momentum=0.5))})
    optim = NumPyroOptimizer(fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(9.0), rule, fnopt.average())))
    state, update = optim.init({"w": jnp.zeros(2**16)}), jax.jit(optim.update)
    for row in 0, 1:
        state = update({"w": fnopt.Rows([row], [1.0], 2**16)}, state)
    assert_close(optim.get_params(state)["w"][:3], np.array([-1.5, -1, 0]))
    assert_close(optim.opt.averaged(*state[1])["w"][:3], np.array([-1.25, -0.5, 0]))
