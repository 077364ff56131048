"""`Vocabulary`: which key has which row."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from fnopt.params.displayable import Displayable
from fnopt.params.vocabulary import keys as keys_
from fnopt.params.vocabulary.cache import Cache
from fnopt.params.vocabulary.index import deduplicate, hashes
from fnopt.params.vocabulary.pending import Pending
from fnopt.params.warning import warn

# Files store a policy and a kind as an index into these, so the order is part of the format.
_POLICIES = (None, "lru", "lfu")
_KINDS: tuple[keys_.Kind, ...] = typing.get_args(keys_.Kind)
_PENDING = "pending/"


class Vocabulary(Displayable):
    """Gives integer or string keys the rows of a table of fixed size, as they arrive. It lives on the host.

    Distinct keys never share a row, and the rows depend only on the batches that `assign` has been given. Unlike the
    rest of fnopt it changes in place, so use it from one thread at a time.

    Args:
        capacity: The number of rows of the table.
        min_count: How often a key must be seen before it gets a row.
        evict: Which key loses its row when none is free: the least recently used (`"lru"`), or the least frequently
            used since it was admitted (`"lfu"`), and of those the least recent. By default none does.
        max_pending: How many keys' counts are kept while they are below `min_count`. Those not seen for longest are
            forgotten. The default is a third of `capacity`, and at least 65,536.

    >>> vocabulary = Vocabulary(2, evict="lru")
    >>> ids, fresh = vocabulary.assign(["tea", "milk", "tea"])
    >>> ids.tolist(), fresh.tolist()
    ([0, 1, 0], [0, 1, -1])
    >>> vocabulary.assign(["coffee"])[0].tolist(), vocabulary.find(["milk", "tea"]).tolist()
    ([1], [-1, 0])
    """

    def __init__(
        self,
        capacity: int,
        min_count: int = 1,
        evict: Literal["lru", "lfu"] | None = None,
        *,
        max_pending: int | None = None,
    ) -> None:
        if evict not in _POLICIES:
            raise ValueError(f"A Vocabulary needs evict to be 'lru', 'lfu' or None, but got {evict!r}.")
        capacity, self._min_count = _positive("capacity", capacity), _positive("min_count", min_count)
        self._max_pending = None if max_pending is None else _positive("max_pending", max_pending)
        self._cache = Cache(capacity, evict)
        self._pending = Pending(self._max_pending or max(capacity // 3, 2**16)) if min_count > 1 else None
        self._kind: keys_.Kind = "any"
        self._admissions = 0
        self._has_warned = False

    @property
    def capacity(self) -> int:
        """The number of rows, in use or not."""
        return self._cache.capacity

    @property
    def min_count(self) -> int:
        """How often a key must be seen before it gets a row."""
        return self._min_count

    @property
    def evict(self) -> str | None:
        """The eviction policy."""
        return self._cache.policy

    def assign(self, keys: Any) -> tuple[np.ndarray, np.ndarray]:
        """The row of each key. New keys get rows in the order in which they occur, never from a key of this batch.

        Args:
            keys: Integers of up to 64 bits or strings, in an array of any shape, lists, or a pandas or Arrow column.

        Returns:
            ids: int32 in the shape of `keys`, with -1 for a key that has no row. `fnopt.lookup` reads -1 as zeros,
                whereas `table[ids]` would read the last row.
            fresh: The rows that were just given out, for `Optimizer.reset_rows`, padded with -1 to `ids.size`.
        """
        batch, cache = keys_.read(keys), self._cache
        kind, codes = keys_.common_kind(self._kind, batch.kind), hashes(batch.keys)
        ids = cache.index.find(batch.keys, codes)
        absent = (ids < 0).nonzero()[0]
        new, codes = batch.keys.take(absent), codes.take(absent)
        first, places = deduplicate(new, codes)
        if len(ids) > self.capacity and (count := len(first) + len(np.unique(ids[ids >= 0]))) > self.capacity:
            raise ValueError(
                f"The batch has {count:,} distinct keys, but the vocabulary's capacity is {self.capacity:,}. Use "
                "smaller batches, or grow the vocabulary and its table."
            )
        self._kind = kind
        fresh, refused = np.full(len(ids), -1, np.int32), False
        if len(first):
            chosen = np.arange(len(first))
            room = self.capacity if self.evict else self.capacity - len(self)
            if self._pending:
                seen = np.bincount(places)
                chosen = self._pending.qualify(new.take(first), codes.take(first), seen, self.min_count, room)
            chosen, refused = chosen[:room], len(chosen) > room
            rows, admitted = np.full(len(first), -1, np.int32), first.take(chosen)
            fresh[: len(chosen)] = rows[chosen] = cache.admit(new.take(admitted), codes.take(admitted), ids)
            ids[absent] = rows.take(places)
            self._admissions += len(chosen)
        if self.evict:
            cache.touch((ids[ids >= 0] if self._pending else ids).astype(np.intp))
        if refused and not self._has_warned:
            self._has_warned = True
            warn(
                f"The vocabulary is full, with {self.capacity:,} keys, so new ones get the id -1. To admit them, "
                "grow it and its table, or make it with evict='lru' or 'lfu'."
            )
        return ids.reshape(batch.shape), fresh

    def find(self, keys: Any) -> np.ndarray:
        """The row of each key, or -1. Nothing is admitted or counted, so this is the call for evaluation."""
        batch = keys_.read(keys)
        keys_.common_kind(self._kind, batch.kind)
        return self._cache.index.find(batch.keys, hashes(batch.keys)).reshape(batch.shape)

    def keys(self) -> np.ndarray:
        """The key of each row in use. Those are always the first `len(vocabulary)` rows."""
        return keys_.typed(self._cache.keys, self._kind)

    def grow(self, capacity: int) -> None:
        """Raise the capacity. Every key keeps its row, so add the table's new rows at its end."""
        if _positive("capacity", capacity) < self.capacity:
            raise ValueError(
                f"A Vocabulary cannot shrink, from {self.capacity:,} rows to {capacity:,}. Make a new one."
            )
        vars(self).update(vars(from_arrays(to_arrays(self) | {"capacity": np.array(capacity)})))

    def info(self) -> dict[str, int | float]:
        """The `size`, `capacity` and `occupancy`, the `admissions` and `evictions` so far, and the `bytes` it takes.

        The bytes leave out the text of strings.
        """
        return {
            "size": len(self),
            "capacity": self.capacity,
            "occupancy": len(self) / self.capacity,
            "admissions": self._admissions,
            "evictions": self._admissions - len(self),
            "bytes": self._cache.nbytes + (self._pending.nbytes if self._pending else 0),
        }

    def check_table(self, table: Any, path: str | None = None) -> None:
        """Raise unless the table has one row for each that the vocabulary can give out. `path` names it."""
        if (shape := np.shape(table))[:1] != (self.capacity,):
            raise ValueError(
                f"The table{f' {path!r}' if path else ''} has shape {shape}, but the vocabulary's capacity is "
                f"{self.capacity:,}. Give it that many rows, or grow the vocabulary to match."
            )

    def __len__(self) -> int:
        return self._cache.size

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 4096):
            yield from keys_.typed(self._cache.keys[start : start + 4096], self._kind).tolist()

    def __contains__(self, key: object) -> bool:
        return self.find([key]).item() >= 0

    def __reduce__(self) -> tuple[Any, ...]:
        return from_arrays, (to_arrays(self),)  # The index itself is valid only in this process.

    def __repr__(self) -> str:
        return (
            f"<Vocabulary: {len(self):,} of {self.capacity:,} rows, min_count={self.min_count}, evict={self.evict!r}>"
        )


def _positive(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"A Vocabulary needs a whole number as its {name}, but got {value!r}.")
    if not 0 < value < 2**31:
        raise ValueError(f"A Vocabulary needs a {name} from 1 to 2**31 - 1, but got {value!r}.")
    return int(value)


def to_arrays(vocabulary: Vocabulary) -> dict[str, np.ndarray]:
    """A vocabulary's whole state, as arrays of numbers. Some are views that the next `assign` changes."""
    numbers = {
        "capacity": vocabulary.capacity,
        "min_count": vocabulary.min_count,
        "evict": _POLICIES.index(vocabulary.evict),
        "max_pending": vocabulary._max_pending or 0,
        "kind": _KINDS.index(vocabulary._kind),
        "admissions": vocabulary._admissions,
    }
    pending = vocabulary._pending.to_arrays() if vocabulary._pending else {}
    arrays = {name: np.array(number, np.int64) for name, number in numbers.items()} | vocabulary._cache.to_arrays()
    return arrays | {_PENDING + name: array for name, array in pending.items()}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Vocabulary:
    """The inverse of `to_arrays`. It keeps no reference to the arrays."""
    capacity, min_count, evict, most = (int(arrays[name]) for name in ("capacity", "min_count", "evict", "max_pending"))
    vocabulary = Vocabulary(capacity, min_count, _POLICIES[evict], max_pending=most or None)
    vocabulary._kind, vocabulary._admissions = _KINDS[int(arrays["kind"])], int(arrays["admissions"])
    vocabulary._cache.restore(arrays, vocabulary._kind)
    if vocabulary._pending:
        pending = {name.removeprefix(_PENDING): array for name, array in arrays.items() if name.startswith(_PENDING)}
        vocabulary._pending.restore(pending, vocabulary._kind)
    return vocabulary
