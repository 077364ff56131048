"""Optax, Flax, and the trainers of other toolkits."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fnopt.interop.train_state import TrainState

__all__ = ["TrainState"]


def __getattr__(name: str) -> Any:
    """Flax is imported only when `TrainState` is asked for."""
    if name != "TrainState":
        raise AttributeError(f"module 'fnopt.interop' has no attribute {name!r}")
    try:
        from fnopt.interop.train_state import TrainState
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("fnopt.interop.TrainState needs Flax: run `pip install flax`.") from error
    return TrainState
