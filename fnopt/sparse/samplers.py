"""Drawing negatives on the device, in a time that does not depend on the number of classes."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from fnopt.params.paths import AnyArray
from fnopt.sparse.lookups import lookup
from fnopt.sparse.rows import Ids, as_ids

_LEADING_BITS = 9  # Drawn in float32. Ranks that share them differ in probability by under 0.4%.


class Sampler(abc.ABC):
    """A distribution over classes. It is a pytree, so a loss may close over it or take it as an argument."""

    def sample(
        self, key: jax.Array, shape: int | tuple[int, ...]
    ) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """Negatives drawn with replacement, and their `log_q`, both for `sampled_softmax`.

        Args:
            key: A random key.
            shape: `n` for negatives that all examples share, or `(*labels.shape, n)` for each example's own.
        """
        shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if not shape or not all(isinstance(n, int | np.integer) for n in shape) or shape[-1] < 1:
            raise ValueError(
                f"A sampler needs a shape whose last axis counts the negatives, from 1 up, but got {shape}."
            )
        return self._draw(key, shape), functools.partial(self.log_q, draws=shape[-1])

    def log_q(self, ids: Ids, draws: ArrayLike = 1) -> jax.Array:
        """The log of each id's expected count in so many draws."""
        return self._log_probability(as_ids(ids, "log_q")) + jnp.log(draws)

    @abc.abstractmethod
    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array: ...

    @abc.abstractmethod
    def _log_probability(self, ids: jax.Array) -> jax.Array: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _LogUniform(Sampler):
    num_classes: int

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A float32 has too few values to reach each of a million ranks, so the low bits are drawn separately."""
        coarse, fine = jax.random.split(key)
        rank = jnp.exp(jax.random.uniform(coarse, shape, jnp.float32) * math.log1p(self.num_classes))
        rank = jnp.clip(rank.astype(jnp.int32), 1, self.num_classes)
        low_bits = (1 << jnp.maximum(32 - lax.clz(rank) - _LEADING_BITS, 0)) - 1
        first, last = rank & ~low_bits, jnp.minimum(rank | low_bits, self.num_classes)
        return jax.random.randint(fine, shape, first - 1, last, jnp.int32)

    def _log_probability(self, ids: jax.Array) -> jax.Array:
        return jnp.log(jnp.log1p(1 / (ids.astype(float) + 1)) / math.log1p(self.num_classes))


def log_uniform_sampler(num_classes: int) -> Sampler:
    """Zipf's law, for classes that are numbered from the commonest to the rarest. It stores nothing.

        P(id) = log((id + 2) / (id + 1)) / log(num_classes + 1)

    >>> negatives, log_q = log_uniform_sampler(3).sample(jax.random.key(0), 8)
    >>> negatives.shape, round(jnp.exp(log_q(0)).item(), 3)
    ((8,), 4.0)
    """
    if isinstance(num_classes, bool) or not isinstance(num_classes, int | np.integer) or not 0 < num_classes < 2**31:
        raise ValueError(f"log_uniform_sampler needs the table's number of rows, but got {num_classes!r}.")
    return _LogUniform(int(num_classes))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class _Unigram(Sampler):
    """Walker's alias method: pick a class uniformly, then `keep` it or take its `alias`."""

    keep: AnyArray
    alias: AnyArray
    log_probabilities: AnyArray

    @functools.cached_property
    def _arrays(self) -> dict[str, jax.Array]:
        """The fields, put on the device at their first use. A process that has started JAX's backend cannot fork."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        with jax.ensure_compile_time_eval():
            return {name: jax.device_put(x) if isinstance(x, np.ndarray) else x for name, x in fields.items()}

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, jax.Array]], None]:
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in self._arrays.items()], None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: Iterable[jax.Array]) -> "_Unigram":
        return cls(*arrays)

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        (pick, toss), (keep, alias, _) = jax.random.split(key), self._arrays.values()
        ids = jax.random.randint(pick, shape, 0, len(keep), jnp.int32)
        return jnp.where(jax.random.uniform(toss, shape) < lookup(keep, ids), ids, lookup(alias, ids))

    def _log_probability(self, ids: jax.Array) -> jax.Array:
        return lookup(self._arrays["log_probabilities"], ids)


def unigram_sampler(counts: ArrayLike, power: float = 1.0) -> Sampler:
    """Classes in proportion to `counts**power`. It is built once, on the host, and stores 12 bytes a class.

    A negative `power` favours rare classes. A class with a count of 0 is never drawn, and as a label it has a loss
    of 0. Add 1 to counts that may miss one.

    >>> negatives, log_q = unigram_sampler([1, 0, 3]).sample(jax.random.key(0), 8)
    >>> jnp.exp(log_q(jnp.arange(3))).round().tolist()
    [2.0, 0.0, 6.0]
    """
    counts = np.asarray(counts, np.float64)
    if counts.ndim != 1 or not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
        raise ValueError(
            f"unigram_sampler needs a vector with a finite count of at least 0 for each class, not all 0, but got "
            f"{np.array2string(counts, threshold=8)}. From ids, make one with np.bincount(ids, minlength=num_classes)."
        )
    if not math.isfinite(power):
        raise ValueError(f"unigram_sampler needs power to be finite, such as 0.75, but got {power}.")
    likeliest = counts.max() if power >= 0 else counts[counts > 0].min()  # Its weight is 1, so none overflows.
    weights = np.power(counts / likeliest, power, out=np.zeros_like(counts), where=counts > 0)
    probabilities = weights / weights.sum()
    logs = np.log(probabilities, out=np.full_like(probabilities, -np.inf), where=probabilities > 0)
    keep, alias = _alias_table(probabilities * len(probabilities))
    dtype = jax.dtypes.canonicalize_dtype(float)
    return _Unigram(keep.astype(dtype), alias, logs.astype(dtype))


def _alias_table(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Walker's `keep` and `alias` arrays, for probabilities that are scaled to a mean of 1.

    It needs no loop: the deficits of the classes below 1 and the surpluses of the others are each summed cumulatively.
    A small class is filled by the large one in whose surplus its deficit starts. If that takes the large class below 1,
    the next large class fills it in turn.
    """
    is_large = shares >= min(1, shares.max())
    small, large = np.flatnonzero(~is_large), np.flatnonzero(is_large)
    deficits, surpluses = np.concatenate([[0], np.cumsum(1 - shares[small])]), np.cumsum(shares[large] - 1)
    keep, alias = shares.copy(), np.empty(len(shares), np.int32)
    alias[small] = large.take(np.searchsorted(surpluses, deficits[:-1], "right"), mode="clip")
    keep[large] = 1 - (deficits.take(np.searchsorted(deficits, surpluses), mode="clip") - surpluses)
    alias[large] = large.take(np.arange(1, len(large) + 1), mode="clip")
    return keep, alias
