"""A whole Adam step on 200 small leaves: packed, unpacked, and with Optax.

Run with `python -m benchmarks.packed`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnopt
from benchmarks.interleave import median_seconds

LAYERS, WIDTH, BATCH, RATE = 100, 16, 8, 1e-3  # A weight and a bias in each layer.


def initial_params():
    model = fnopt.Collection(0)
    for index in range(LAYERS):
        layer = model.sub(f"layer{index}")
        layer.add("w", (WIDTH, WIDTH), fnopt.glorot(0.1))
        layer.add("b", WIDTH, 0)
    return dict(model.build())


def loss_fn(params, x, y):
    for index in range(LAYERS):
        x = x + jnp.tanh(x @ params[f"layer{index}/w"] + params[f"layer{index}/b"])
    return jnp.mean((x - y) ** 2)


class Run:
    """Takes one more training step at each call."""

    def __init__(self, step, opt, params, batch):
        self.step, self.params, self.state, self.batch = step, params, opt.init(params), batch

    def __call__(self):
        self.params, self.state, loss = self.step(self.params, self.state, *self.batch)
        return loss


def fnopt_run(params, batch):
    opt = fnopt.adam(RATE)
    return Run(fnopt.train_step(loss_fn, opt), opt, params, batch)


def optax_run(params, batch):
    opt = optax.adam(RATE)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, x, y):
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return Run(step, opt, params, batch)


def main():
    batch = tuple(jax.random.normal(jax.random.key(1), (2, BATCH, WIDTH)))
    runs = {
        "fnopt, packed": fnopt_run(fnopt.pack(initial_params()), batch),
        "fnopt, unpacked": fnopt_run(initial_params(), batch),
        "Optax": optax_run(initial_params(), batch),
    }
    for run in runs.values():
        for _ in range(5):
            run()
    for name in ("fnopt, packed", "fnopt, unpacked"):
        for path, expected in runs["Optax"].params.items():
            np.testing.assert_allclose(runs[name].params[path], expected, atol=RATE / 50, err_msg=path)

    times = median_seconds(runs, rounds=20, calls=10)
    print(f"Adam step on {2 * LAYERS} leaves: width {WIDTH}, batch {BATCH}; JAX {jax.__version__}")
    for name, seconds in times.items():
        print(f"  {name:16} {1e3 * seconds:6.3f} ms  {times['Optax'] / seconds:5.2f} times Optax's speed")
    print("  Results agree. The target for the packed step is 1.5.")


if __name__ == "__main__":
    main()
