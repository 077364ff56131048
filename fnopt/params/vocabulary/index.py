"""A hash table from keys to rows. It uses separate chaining, so a removal leaves no tombstone to clean up."""

import numpy as np

_BUCKETS_PER_ROW = 3
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)


def hashes(keys: np.ndarray) -> np.ndarray:
    """32 bits for each key, which depend on all of its bits. Those of strings differ between processes."""
    if keys.dtype == object:  # Python has mixed these already.
        return np.fromiter(map(hash, keys.flat), np.int64, len(keys)).view(np.uint64) >> _HALF
    mixed = keys >> _HALF
    mixed ^= keys
    mixed *= _MIXERS[0]
    mixed ^= mixed >> np.uint64(29)
    mixed *= _MIXERS[1]
    mixed >>= _HALF
    return mixed


def _buckets(codes: np.ndarray, count: int) -> np.ndarray:
    scaled = codes * np.uint64(count)
    scaled >>= _HALF
    return scaled.view(np.int64)


def deduplicate(keys: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index and the inverse that `np.unique` returns, but with the keys in order of first occurrence."""
    positions, size = np.arange(len(keys)), min(16 * len(keys), 2**22)
    buckets, claims = _buckets(codes, size), np.empty(size, np.int32)
    first, left = np.empty_like(positions), positions
    while len(left):  # The earliest key in a bucket claims it, and those that differ from it go round again.
        wanted = buckets[left]
        claims[wanted[::-1].copy()] = left[::-1].copy()
        first[left] = winners = claims.take(wanted)
        left = left[winners != left]
        left = left[keys.take(first.take(left)) != keys.take(left)]
    distinct = (first == positions).nonzero()[0]
    positions[distinct] = np.arange(len(distinct))
    return distinct, positions.take(first)


class Index:
    """`links` has the next row in the chain of each row, then the first row of each bucket. -1 ends a chain."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, min(_BUCKETS_PER_ROW * capacity, 2**32)
        self.keys = np.zeros(0, np.uint64)  # The first key decides the type.
        self.links = np.full(capacity + self._count + 1, -1, np.int32)

    def _heads(self, codes: np.ndarray) -> np.ndarray:
        heads = _buckets(codes, self._count)
        heads += self._capacity
        return heads

    def find(self, keys: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The row of each key, or -1."""
        rows = self.links.take(self._heads(codes))
        if not len(self.keys):
            return rows
        left = ((self.keys.take(rows) != keys) & (rows >= 0)).nonzero()[0]
        while len(left):
            rows[left] = following = self.links.take(rows.take(left))
            left = left[(self.keys.take(following) != keys.take(left)) & (following >= 0)]
        return rows

    def insert(self, keys: np.ndarray, codes: np.ndarray, rows: np.ndarray) -> None:
        """Put distinct new keys in free rows."""
        if len(keys) and not len(self.keys):
            self.keys = np.full(self._capacity, "" if keys.dtype == object else 0, keys.dtype)
        self.keys[rows] = keys
        heads = self._heads(codes)
        while len(rows):  # One key for each bucket gets to the front in a round.
            self.links[rows] = self.links.take(heads)
            self.links[heads] = rows
            lost = (self.links.take(heads) != rows).nonzero()[0]
            rows, heads = rows.take(lost), heads.take(lost)

    def remove(self, rows: np.ndarray) -> None:
        """Free distinct rows that are in use."""
        links, before = self.links, self._heads(hashes(self.keys.take(rows)))
        left = (links.take(before) != rows).nonzero()[0]
        while len(left):
            before[left] = following = links.take(before.take(left))
            left = left[links.take(following) != rows.take(left)]
        after = links.take(rows)
        links[rows] = -2 - np.arange(len(rows))  # The mark leads a neighbour that also leaves to this row's successor.
        while len(left := ((marks := links.take(after)) < -1).nonzero()[0]):
            after[left] = after.take(-2 - marks.take(left))
        links[before] = after
