"""`Log`: the part of the state that says what happened in a run, and under which optimizer."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fnopt.optim.migrating import Migrating

_IN_EVERY_RELEASE = ("rows_updated", "nonfinite", "first_bad_path", "first_bad_step")
COUNTERS = (*_IN_EVERY_RELEASE, "bad_ids", "first_bad_id", "first_bad_id_path")


def joined_key(label: str, path: str) -> str:
    return f"joined/{label}/{path}"


def is_history(key: str) -> bool:
    """Whether it depends on the run so far, and not only on the optimizer, that a log has this key."""
    return key.startswith("joined/") or "=" in key


def terms(keys: Iterable[str]) -> dict[str, str]:
    """The settings that the keys of a log spell out."""
    parts = (key.rpartition("=") for key in keys if "=" in key and not key.startswith("joined/"))
    return {name: value for name, _, value in parts}


class Log(Migrating):
    """A dict of int32 arrays, with the `COUNTERS` behind `info` and `check` and the keys below. 0 stands for unknown.

    | Key | Meaning |
    |---|---|
    | `made_by` | A checksum of `init`'s hyperparameters. A step clears it, or if it had others, puts minus theirs |
    | `idle_under` | For each ledger, a checksum of the hyperparameters with which its rows must catch up |
    | `collected_every` | What `accumulate` has divided the collected gradients by |
    | `joined/<stage>/<path>` | The stage's count when it gained that leaf, if that was not at the start |
    | `<setting>=<value>` | A setting without which the arrays mean something else. As a key, it shows under `jit` |
    """

    source: Any = None
    """Set on the very object that an optimizer returns: see `Handover`. No copy or file has it."""

    def completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a stored log, with zeros for those of this one that its release did not have."""
        new = () if "made_by" in stored else self.keys() - _IN_EVERY_RELEASE
        return {key: np.zeros(np.shape(self[key]), np.int32) for key in new} | dict(stored)
