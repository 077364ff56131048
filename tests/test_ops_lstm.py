import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import fnopt
from fnopt import ops

RNG = np.random.default_rng(0)
FORWARD, BACKWARD = ({n: RNG.normal(size=(3, 6)) for n in ("WGI", "WGF", "WGO", "WCI")} for _ in range(2))
XS = RNG.normal(size=(5, 4, 2))


def reference(weights, xs):
    """One sequence, in float64."""
    outs, state = [np.zeros(3)], np.zeros(3)
    for x in xs:
        z = {name: w @ np.concatenate([[1], x, outs[-1]]) for name, w in weights.items()}
        gi, gf, go = (1 / (1 + np.exp(-z[name])) for name in ("WGI", "WGF", "WGO"))
        state = np.tanh(z["WCI"]) * gi + gf * state
        outs.append(np.tanh(state) * go)
    return np.array(outs)[1:]


def test_padding_has_no_effect_in_either_direction():
    lengths = np.array([5, 2, 0, 1])
    padding = np.arange(5)[:, None] >= lengths

    def total(weights, xs, lengths):
        outs = ops.bilstm(*weights, xs, lengths)
        return outs.sum(), outs

    run = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    (d_weights, d_xs), outs = run((FORWARD, BACKWARD), np.where(padding[..., None], np.nan, XS), lengths)
    for b, length in enumerate(lengths):
        xs = XS[:length, b]
        expected = np.hstack([reference(FORWARD, xs), reference(BACKWARD, xs[::-1])[::-1]])
        np.testing.assert_allclose(outs[:length, b], expected, atol=1e-5)
    assert not outs[padding].any()
    assert not d_xs[padding].any()
    jax.tree.map(np.testing.assert_array_equal, d_weights, run((FORWARD, BACKWARD), XS, lengths)[0][0])
    assert np.isfinite(jax.tree.leaves(d_weights)).all()


def test_it_maps_over_an_ensemble_and_has_forward_derivatives():
    ensemble = jax.tree.map(lambda *ws: jnp.stack(ws), FORWARD, BACKWARD)
    outs, slopes = jax.jvp(lambda xs: jax.vmap(ops.lstm, (0, None))(ensemble, xs), (XS,), (np.ones_like(XS),))
    np.testing.assert_allclose(outs[1, :, 2], reference(BACKWARD, XS[:, 2]), atol=1e-5)
    difference = reference(BACKWARD, XS[:, 2] + 1e-6) - reference(BACKWARD, XS[:, 2] - 1e-6)
    np.testing.assert_allclose(slopes[1, :, 2], difference / 2e-6, atol=1e-5)


def test_two_orders_of_derivative_are_right_also_for_a_nonlinearitys_own_parameter():
    def run(weights, slope):
        return ops.lstm(weights, XS, [5, 2, 0, 1], cell_input_nonlin=lambda x: slope * x, reverse=True)

    with jax.enable_x64():
        check_grads(jax.jit(run), (FORWARD, 0.5), order=2, modes=["rev"], eps=1e-6)


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_the_batch_may_be_sharded(manual):
    spec = jax.P(None, "batch")
    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        run = jax.shard_map(ops.lstm, in_specs=(jax.P(), spec), out_specs=spec) if manual else ops.lstm
        grads = jax.jit(jax.grad(lambda w, xs: run(w, xs).sum()))(FORWARD, jax.device_put(XS, spec))
    totals = [
        sum(reference(FORWARD | {"WGF": FORWARD["WGF"] + shift}, xs).sum() for xs in XS.swapaxes(0, 1))
        for shift in (-1e-6, 1e-6)
    ]
    np.testing.assert_allclose(np.sum(np.asarray(grads["WGF"])), np.diff(totals) / 2e-6, atol=1e-5)


def test_add_lstm_declares_weights_that_lstm_takes():
    model = fnopt.Collection(0)
    net = model.sub("net")
    names = [ops.add_lstm(net, "lstm", 2, 3, init=0.5, dtype=jnp.bfloat16) for _ in range(2)]
    assert names == ["net/lstm", "net/lstm_1"]
    weights = model.build().sub(names[1])
    for held, xs in [(weights, XS[:0].astype(jnp.bfloat16)), (fnopt.pack(weights), XS.astype(np.float32))]:
        outs = jax.eval_shape(ops.lstm, held, xs)
        assert (outs.shape, outs.dtype) == ((len(xs), 4, 3), xs.dtype)


@pytest.mark.parametrize(
    ("weights", "xs", "lengths", "message"),
    [
        (
            FORWARD | {"WGO": np.ones((3, 5))},
            XS,
            None,
            r"WGO has shape \(3, 5\).*\(5, 4, 2\).*forget the bias",
        ),
        (FORWARD | {"WCI": np.ones((2, 5))}, XS, None, r"WGI has shape \(3, 6\) and WCI has shape \(2, 5\)"),
        ({"a/WGI": 0}, XS, None, "lack 'WGI'.* hold 'a/WGI'"),
        (np.ones((12, 6)), XS, None, "must map"),
        (FORWARD, XS[0], None, r"\[time, batch, features\]"),
        (FORWARD, XS, [1, 2], r"shape \(2,\), but xs has shape \(5, 4, 2\)"),
        (FORWARD, XS, [1, 2, 3, 6], "holds 6, but .* 5 steps"),
    ],
)
def test_a_misfit_is_refused(weights, xs, lengths, message):
    with pytest.raises((TypeError, ValueError), match=f"^lstm: .*{message}"):
        ops.lstm(weights, xs, lengths)
