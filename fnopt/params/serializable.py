"""Making a class known to `flax.serialization` without importing Flax, whichever of the two is imported first.

Flax calls no method of an object. It looks the object's class up in a dict, which hashes the class. That is the one
moment at which fnopt's code is sure to run after Flax's import and before its `to_bytes` or `from_bytes`.
"""

import abc
import sys
from typing import Any


class FlaxSerializable(abc.ABCMeta):
    """The metaclass of a class that has `_to_state_dict(self)` and `_from_state_dict(self, stored)`."""

    def __hash__(cls: Any) -> int:
        if "_is_registered" not in vars(cls):  # A subclass needs an entry of its own.
            register = getattr(sys.modules.get("flax.serialization"), "register_serialization_state", None)
            if register is not None:
                cls._is_registered = True  # First, since registering hashes the class too.
                register(cls, cls._to_state_dict, cls._from_state_dict, override=True)
        return type.__hash__(cls)
