"""The demo's data: words as hashed n-grams, and batches of words with their contexts."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnopt.cli import corpus

PIECES = 16  # Rows of the n-gram table for each word.
WINDOW = np.array([-4, -3, -2, -1, 1, 2, 3, 4])
NOISE = 128  # Negative samples, which a whole batch shares.


class Batch(NamedTuple):
    pieces: np.ndarray  # [words, PIECES] rows of the n-gram table
    context: np.ndarray  # [words, len(WINDOW)] ids of each word's context words
    noise: np.ndarray  # [NOISE] ids of the negative samples


def pieces_of(word: str, rows: int) -> list[int]:
    """The rows of a word's 4- and 5-grams. The whole word's row pads them to `PIECES`, a quarter or more."""
    marked = f"<{word}>"
    grams = [marked[start : start + n] for n in (4, 5) for start in range(len(marked) - n + 1)]
    grams = grams[:: 1 + max(len(grams) - 1, 0) // (PIECES * 3 // 4)]
    return [zlib.crc32(gram.encode(errors="replace")) % rows for gram in (grams + [marked] * PIECES)[:PIECES]]


class SkipGrams:
    """A text, cut into a part to train on and a part to hold out. A batch depends only on its step."""

    def __init__(self, words: Sequence[str], rows: int, batch_size: int = 512) -> None:
        self.rows, self.batch_size, self.length = rows, batch_size, len(words)
        self.words = corpus.vocabulary(words, min_count=5, max_size=100_000)
        if len(self.words) < 1000:  # A short text cannot spare its rare words.
            self.words = corpus.vocabulary(words, max_size=1000)
        if len(self.words) < 2:
            raise ValueError(f"The text has only the word {words[0]!r}, and vectors need at least two different words.")
        self.pieces = np.array([pieces_of(word, rows) for word in self.words], np.int32)

        ids = corpus.encode(words, self.words)
        ids = ids[ids >= 0]
        share = np.bincount(ids) / len(ids)
        self._noise = np.cumsum(share**0.75) / np.sum(share**0.75)
        self._keep = np.sqrt(max(3e-4, 1 / len(share)) / share)

        held = np.arange(len(ids)) // np.clip(len(ids) // 100, 5, 100) % 20 == 10
        self.holds_out = bool(held.sum() >= 5)
        self._training = self._subsampled(ids[~held] if self.holds_out else ids)
        self.held_out = self._sample(self._subsampled(ids[held]) if self.holds_out else ids, 8 * batch_size, seed=0)

    def batch(self, step: int) -> Batch:
        return self._sample(self._training, self.batch_size, seed=1 + step)

    def _subsampled(self, ids: np.ndarray) -> np.ndarray:
        """Copies of the text, each without a random share of its frequent words, as in word2vec."""
        ids = np.tile(ids, np.clip(4_000_000 // len(ids), 1, 16))
        kept = ids[np.random.default_rng(0).random(len(ids)) < self._keep[ids]]
        return kept if len(kept) > len(WINDOW) else ids

    def _sample(self, ids: np.ndarray, size: int, seed: int) -> Batch:
        random = np.random.default_rng(seed)
        places = random.integers(len(ids), size=size)
        noise = np.searchsorted(self._noise[:-1], random.random(NOISE)).astype(np.int32)
        return Batch(self.pieces[ids[places]], ids.take(places[:, None] + WINDOW, mode="wrap"), noise)
