"""The parts of the state that have gained keys since a release, and fill them in when a stored one lacks them."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax

from fnopt.params.serializable import FlaxSerializable


class Migrating(dict[str, Any], metaclass=FlaxSerializable):
    """A dict whose class `flax.serialization` knows, and so asks to complete what was stored."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

    def completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The stored entries, and a value for each of this one's that their release did not have."""
        raise NotImplementedError

    def __or__(self, other: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        return type(self)({**self, **other})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _to_state_dict(self) -> dict[str, Any]:
        return jax.tree.map(lambda x: x, dict(self))

    def _from_state_dict(self, stored: Mapping[str, Any]) -> Self:
        return type(self)(self.completed(stored))

    def tree_flatten(self) -> tuple[Iterable[Any], tuple[str, ...]]:
        keys = tuple(sorted(self))
        return [self[key] for key in keys], keys

    def tree_flatten_with_keys(self) -> tuple[Iterable[Any], tuple[str, ...]]:
        leaves, keys = self.tree_flatten()
        return list(zip(map(jax.tree_util.DictKey, keys), leaves)), keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], leaves: Iterable[Any]) -> Self:
        return cls(zip(keys, leaves))
