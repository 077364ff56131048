"""A tournament tree over the rows' priorities, which finds the lowest ones without scanning the rest."""

import numpy as np

NEVER = np.iinfo(np.int64).max
"""The priority of a row that is not to be chosen. All others must differ from each other."""

_SHIFT = 4
_FAN_OUT = 1 << _SHIFT
_TOP = 4096  # A level this short is searched whole.


class Tournament:
    """`levels[0]` has the priorities, and each further level the minimum of every 16 entries of the one below."""

    def __init__(self, capacity: int) -> None:
        self.levels: list[np.ndarray] = []
        while not self.levels or len(self.levels[-1]) > _TOP:
            capacity = -(-capacity // _FAN_OUT)
            self.levels.append(np.full(capacity * _FAN_OUT, NEVER))

    @property
    def priorities(self) -> np.ndarray:
        return self.levels[0]

    def set(self, rows: np.ndarray, priorities: np.ndarray | int) -> None:
        """Of the priorities for a row that repeats, the last one counts."""
        for level, above in zip(self.levels, self.levels[1:]):
            groups = rows >> _SHIFT
            minima = above.take(groups)
            changed = np.sort(groups[(level.take(rows) == minima) | (priorities < minima)])
            level[rows] = priorities
            if not len(changed):
                return
            rows = np.concatenate([changed[:1], changed[1:][changed[1:] != changed[:-1]]])
            priorities = np.minimum.reduce(level.reshape(-1, _FAN_OUT).take(rows, axis=0).T.copy())
        self.levels[-1][rows] = priorities

    def lowest(self, count: int) -> np.ndarray:
        """The rows with the lowest priorities, in order. They can lie only under the `count` lowest of each level."""
        chosen = _lowest(self.levels[-1], count)
        for level in reversed(self.levels[:-1]):
            places = _lowest(level.reshape(-1, _FAN_OUT).take(chosen, axis=0).reshape(-1), count)
            chosen = chosen.take(places >> _SHIFT) << _SHIFT | places & (_FAN_OUT - 1)
        return chosen.take(self.priorities.take(chosen).argsort())


def _lowest(values: np.ndarray, count: int) -> np.ndarray:
    bound = np.partition(values, count - 1)[count - 1] if count < len(values) else NEVER
    return (values <= min(bound, NEVER - 1)).nonzero()[0]
