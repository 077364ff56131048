"""What the demo measures and prints."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from fnopt.cli import corpus
from fnopt.cli.skipgrams import PIECES, Batch, SkipGrams, pieces_of
from fnopt.params.paths import PyTree

if TYPE_CHECKING:
    import optax

FAVOURITES = ("file", "error", "integer", "socket", "thread", "month")


class Log:
    """The loss and the duration of each step, and a progress bar."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._started = 0.0

    def batches(self, data: SkipGrams, steps: int) -> Iterator[Batch]:
        from tqdm import trange

        with trange(steps, desc=self.name, unit="step", mininterval=0.5, leave=False) as bar:
            for step in bar:
                batch = data.batch(step)
                self._started = time.perf_counter()
                yield batch
                bar.set_postfix_str(f"loss {statistics.fmean(self.losses[-50:]):.3f}", refresh=False)

    def record(self, loss: jax.Array) -> None:
        self.losses.append(float(loss))  # This waits for the step.
        self.seconds.append(time.perf_counter() - self._started)


def run_optax(
    opt: "optax.GradientTransformation", loss_fn: Callable[..., jax.Array], params: PyTree, data: SkipGrams, steps: int
) -> Log:
    """The same training with `jax.grad` and Optax, jitted and in place."""
    import optax

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: PyTree, state: optax.OptState, batch: Batch) -> tuple[PyTree, optax.OptState, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, log = opt.init(params), Log("Optax")
    for batch in log.batches(data, steps):
        params, state, loss = jax.block_until_ready(step(params, state, batch))
        log.record(loss)
    return log


def introduce(data: SkipGrams, width: int, steps: int, exact: bool) -> None:
    print(f"Text: {data.length:,} words, with a vocabulary of {len(data.words):,}")
    print(f"Table: {data.rows:,} x {width} hashed n-grams, of which a step reads {data.batch_size * PIECES:,}")
    print(f"Training: {steps:,} steps of {'exact' if exact else 'lazy'} AdamW", flush=True)


def loss(data: SkipGrams, before: jax.Array, after: jax.Array) -> None:
    name = "Held-out loss" if data.holds_out else "Training loss (the text is too short to hold any out)"
    print(f"\n{name}: {before:.3f} before, {after:.3f} after")
    if after > before:
        print("The vectors have learned this text by heart. Give more text, or fewer --steps.")


def neighbours(
    data: SkipGrams, vectors: jax.Array, asked: Sequence[str], embed: Callable[[np.ndarray], jax.Array]
) -> None:
    """Print each word's nearest neighbours. One that the text lacks still has a vector, from its n-grams."""
    shown = corpus.tokenize(" ".join(asked)) or _typical(data.words)
    queries = np.asarray(embed(np.array([pieces_of(word, data.rows) for word in shown])))
    table = np.asarray(vectors)
    table = table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)
    print("\nNearest neighbours:")
    for word, query in zip(shown, queries):
        nearest = [data.words[i] for i in np.argsort(-(table @ query))[:7] if data.words[i] != word][:6]
        found = ", ".join(nearest) if query.any() else "(none of its n-grams was trained)"
        print(f"  {word:{max(map(len, shown))}}  {found}")


def _typical(words: list[str]) -> list[str]:
    """Words that are frequent enough to have been learned, and not so frequent as to be dull."""
    if set(FAVOURITES) <= set(words):
        return list(FAVOURITES)
    long = [word for word in words if len(word) > 4] or words
    return long[min(len(long) // 20, 20) :][: len(FAVOURITES)]


def step_times(ours: Log, theirs: Log) -> None:
    """Print the median step times. The first step compiles, so it is left out."""
    if len(theirs.seconds) < 2:
        print("\nStep time: not measured, because the only step includes compiling.")
        return
    fast, slow = (1e3 * statistics.median(log.seconds[1:]) for log in (ours, theirs))
    print(f"\nStep time: fnopt {fast:.1f} ms, Optax {slow:.1f} ms on the same model ({slow / fast:.1f} times as long)")


def compare_losses(dense: Log, exact: Log, lazy: Log) -> None:
    """Print how closely the exact and the lazy losses follow those of Optax's dense step."""
    steps = len(dense.losses)
    print(f"\nTraining loss on the same batches:\n  {'step':>4}  {'Optax':>9}  {'exact':>9}  {'lazy':>9}")
    for step in np.unique(np.linspace(0, steps - 1, 7).round().astype(int)):
        print(f"  {step + 1:4}", *(f"{log.losses[step]:9.6f}" for log in (dense, exact, lazy)), sep="  ")
    gaps = [np.abs(np.subtract(log.losses[:steps], dense.losses)).max() for log in (exact, lazy)]
    print(f"Largest difference from Optax: exact {gaps[0]:.1e}, lazy {gaps[1]:.1e}")
