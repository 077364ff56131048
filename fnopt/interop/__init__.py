"""Using fnopt with Optax, Flax, Keras and NumPyro.

The modules are independent, so start with the one you need. `train_state` is for Flax Linen and `nnx_optimizer` for
Flax NNX. `keras_trainer` trains a Keras model, whose state `keras_optimizer` holds. `numpyro_optimizer` is for SVI.
Both use `lag`. `to_optax` gives an optimizer Optax's interface, with the help of `updates`. `export` registers
pytrees with `jax.export`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fnopt.interop.keras_optimizer import KerasOptimizer
    from fnopt.interop.keras_trainer import compile_keras
    from fnopt.interop.nnx_optimizer import NNXOptimizer
    from fnopt.interop.numpyro_optimizer import NumPyroOptimizer
    from fnopt.interop.train_state import TrainState

__all__ = ["KerasOptimizer", "NNXOptimizer", "NumPyroOptimizer", "TrainState", "compile_keras"]
_MODULES_AND_EXTRAS = {
    "KerasOptimizer": ("keras_optimizer", "keras"),
    "NNXOptimizer": ("nnx_optimizer", "flax"),
    "NumPyroOptimizer": ("numpyro_optimizer", "numpyro"),
    "TrainState": ("train_state", "flax"),
    "compile_keras": ("keras_trainer", "keras"),
}


def __getattr__(name: str) -> Any:
    """A framework is imported only when a name that needs it is asked for."""
    if name not in _MODULES_AND_EXTRAS:
        raise AttributeError(f"module 'fnopt.interop' has no attribute {name!r}")
    module, extra = _MODULES_AND_EXTRAS[name]
    try:
        return getattr(importlib.import_module(f"fnopt.interop.{module}"), name)
    except ImportError as error:
        backend = ", and set the environment variable KERAS_BACKEND=jax" if extra == "keras" else ""
        raise type(error)(
            f"fnopt.interop.{name} needs the extra fnopt[{extra}] ({error}). Run `pip install '.[{extra}]'` in a clone "
            f"of fnopt{backend}."
        ) from error
