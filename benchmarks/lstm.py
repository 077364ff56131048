"""`ops.lstm` against Flax's `OptimizedLSTMCell` under `nn.RNN`, forward and backward.

Run with `python -m benchmarks.lstm`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import fnopt
from benchmarks.interleave import median_seconds
from fnopt import ops

STEPS, BATCH, WIDTH = 100, 32, 128
FLAX_GATES = {"WGI": "i", "WGF": "f", "WGO": "o", "WCI": "g"}


def to_flax(weights):
    cell = {}
    for name, gate in FLAX_GATES.items():
        bias, from_input, from_output = jnp.split(weights[name].T, [1, 1 + WIDTH])
        cell["i" + gate] = {"kernel": from_input}
        cell["h" + gate] = {"kernel": from_output, "bias": bias[0]}
    return {"params": {"cell": cell}}


def forward_and_backward(network):
    """The loss, and its gradients for the weights and the inputs."""
    return jax.jit(jax.value_and_grad(lambda weights, xs: jnp.sum(network(weights, xs) ** 2), (0, 1)))


def main():
    model = fnopt.Collection(0)
    path = ops.add_lstm(model, "lstm", WIDTH, WIDTH)
    weights = model.build().sub(path)
    variables = to_flax(weights)
    xs = jax.random.normal(jax.random.key(1), (STEPS, BATCH, WIDTH))
    ours = forward_and_backward(ops.lstm)
    theirs = forward_and_backward(nn.RNN(nn.OptimizedLSTMCell(WIDTH), time_major=True).apply)

    tolerance = 1e-5 if jax.default_backend() == "cpu" else 1e-2  # Accelerators multiply in fewer bits.
    loss, (d_weights, d_xs) = ours(weights, xs)
    found = jax.tree.leaves((loss, to_flax(d_weights), d_xs))
    for a, b in zip(found, jax.tree.leaves(theirs(variables, xs)), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())

    times = median_seconds({"fnopt": lambda: ours(weights, xs), "flax": lambda: theirs(variables, xs)})
    print(f"LSTM forward and backward: {STEPS} steps, batch {BATCH}, width {WIDTH}; JAX {jax.__version__}")
    print(f"  ops.lstm                {1e3 * times['fnopt']:7.2f} ms")
    print(f"  Flax OptimizedLSTMCell  {1e3 * times['flax']:7.2f} ms")
    print(f"  Results agree. ops.lstm is {times['flax'] / times['fnopt']:.2f} times as fast (target: 1).")


if __name__ == "__main__":
    main()
