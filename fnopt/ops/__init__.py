"""CLSTM's operations as pure JAX functions.

Features come last, and a sequence is `[time, batch, features]`. A weight is `[n_out, 1 + n_in]`, with
the bias in column 0.

Start with `basic`, which has the single operations. `recurrent` builds the LSTM from them.
"""

from fnopt.ops.basic import (
    batchstack,
    btswitch,
    clip_gradient,
    full1,
    gate,
    identity,
    lin1,
    logmag,
    nonlingate,
    relu,
    reverse,
    sigmoid,
    softmax,
    stack,
    stack_delay,
    statemem,
    tanh,
)
from fnopt.ops.recurrent import add_lstm, bilstm, lstm

__all__ = [
    "add_lstm",
    "batchstack",
    "bilstm",
    "btswitch",
    "clip_gradient",
    "full1",
    "gate",
    "identity",
    "lin1",
    "logmag",
    "lstm",
    "nonlingate",
    "relu",
    "reverse",
    "sigmoid",
    "softmax",
    "stack",
    "stack_delay",
    "statemem",
    "tanh",
]
