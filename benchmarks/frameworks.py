"""Keras and NumPyro with fnopt's Adam and with their own, on tables of a million rows.

Run with `python -m benchmarks.frameworks`. Each time is that of one step, through the call that a user makes, and
leaves out compiling, except under NumPyro's progress bar, which compiles in every run. Under `exact` the numbers are
dense Adam's, and bringing every row up to date is included. Dense Adam is slow here, so it takes six minutes.
"""

import argparse
import os

import jax
import jax.numpy as jnp
import numpy as np

import fnopt
from benchmarks.interleave import median_seconds

RATE, BATCH = 1e-2, 1024
OURS = {"lazy": lambda: fnopt.adam(RATE), "exact": lambda: fnopt.exact(fnopt.adam(RATE))}


def keras_calls(rows, steps):
    """A recommender: the dot product of a user's and an item's 32 numbers. A call is an epoch of `fit`."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    rng = np.random.default_rng(0)
    x, y = list(rng.integers(0, rows, (2, steps * BATCH), np.int32)), rng.random((steps * BATCH, 1), np.float32)

    def call(opt):
        ids = [keras.Input((), dtype="int32") for _ in range(2)]
        model = keras.Model(ids, keras.layers.Dot(1)([keras.layers.Embedding(rows, 32)(own) for own in ids]))
        if opt is None:
            model.compile(keras.optimizers.Adam(RATE), loss="mse", metrics=["mae"])
        else:
            fnopt.interop.compile_keras(model, opt, loss="mse", metrics=["mae"])

        def fit():
            model.fit(x, y, batch_size=BATCH, verbose=0)
            return [weight.value[0] for weight in model.weights]

        return fit

    yield "model.fit", steps, {"own": call(None)} | {name: call(make()) for name, make in OURS.items()}


def numpyro_calls(rows, steps):
    """A latent vector of 16 numbers for each row, with a mean-field guide on a subsampled plate."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO

    data, key = jax.random.normal(jax.random.key(0), (rows,)), jax.random.key(1)

    def model(data):
        with numpyro.plate("rows", rows, subsample_size=min(BATCH, rows // 2)):
            z = numpyro.sample("z", dist.Normal().expand([16]).to_event(1))
            numpyro.sample("x", dist.Normal(z.sum(-1)), obs=numpyro.subsample(data, 0))

    def guide(data):
        with numpyro.plate("rows", rows, subsample_size=min(BATCH, rows // 2)):
            loc = numpyro.param("loc", lambda _: jnp.zeros((rows, 16)), event_dim=1)
            positive = {"constraint": dist.constraints.positive, "event_dim": 1}
            scale = numpyro.param("scale", lambda _: jnp.ones((rows, 16)), **positive)
            numpyro.sample("z", dist.Normal(loc, scale).to_event(1))

    def update(optim, steps, jitted):
        svi = SVI(model, guide, optim, Trace_ELBO())
        state, step = svi.init(key, data), jax.jit(svi.update, donate_argnums=0) if jitted else svi.update

        def loop():
            nonlocal state
            for _ in range(steps):
                state, _ = step(state, data)
            return svi.get_params(state)

        return loop

    def run(optim, steps, progress_bar):
        svi = SVI(model, guide, optim, Trace_ELBO())
        state = svi.init(key, data)

        def call(state, data):
            return svi.run(key, steps, data, init_state=state, progress_bar=progress_bar).params

        call = call if progress_bar else jax.jit(call)  # `run` itself compiles at every call.
        return lambda: call(state, data)

    def each(call, **options):
        ours = {name: fnopt.interop.NumPyroOptimizer(make()) for name, make in OURS.items()}
        return {name: call(optim, **options) for name, optim in ({"own": numpyro.optim.Adam(RATE)} | ours).items()}

    yield "SVI.update, jitted and donating", steps, each(update, steps=steps, jitted=True)
    yield "SVI.update, bare", 5, each(update, steps=5, jitted=False)
    yield "SVI.run, progress_bar=False", steps, each(run, steps=steps, progress_bar=False)
    yield "SVI.run, progress bar, compiling included", 50, each(run, steps=50, progress_bar=True)


def main():
    frameworks = {"keras": (keras_calls, 10), "numpyro": (numpyro_calls, 5)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=frameworks)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--steps", type=int, default=200, help="in each call")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"Adam on {options.rows:,} rows, batch {BATCH}; JAX {jax.__version__}")
    for framework in [options.only] if options.only else frameworks:
        make_calls, target = frameworks[framework]
        for title, steps, calls in make_calls(options.rows, options.steps):
            times = median_seconds(calls, rounds=options.rounds, calls=1)
            print(f"{framework}: {title} ({steps} steps a call, target {target}x)")
            for name, seconds in times.items():
                print(f"  {name:6} {1e3 * seconds / steps:8.3f} ms  {times['own'] / seconds:6.1f}x")


if __name__ == "__main__":
    main()
