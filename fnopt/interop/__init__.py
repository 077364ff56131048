"""Optax, Flax, and the trainers of other toolkits."""

from typing import TYPE_CHECKING, Any

from fnopt.interop.serialization import register_params

if TYPE_CHECKING:
    from fnopt.interop.train_state import TrainState

__all__ = ["TrainState"]

register_params()


def __getattr__(name: str) -> Any:
    """Flax is imported only when `TrainState` is asked for."""
    if name != "TrainState":
        raise AttributeError(f"module 'fnopt.interop' has no attribute {name!r}")
    try:
        from fnopt.interop.train_state import TrainState
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("fnopt.interop.TrainState needs Flax: run `pip install flax`.") from error
    return TrainState
