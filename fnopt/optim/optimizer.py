"""`Optimizer`: what every rule, stage and combinator returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fnopt.optim import health, members, nodes, pending, stacked, takeover, taking
from fnopt.optim.assignment import check_assignment
from fnopt.optim.handover import is_behind
from fnopt.optim.hyper import Scalar, number
from fnopt.optim.initial import as_state, initial_state
from fnopt.optim.optax_stage import OptaxStage
from fnopt.optim.partitioned import partitioned
from fnopt.optim.programs import Programs
from fnopt.optim.reset import NewValues
from fnopt.optim.sharding import state_shardings
from fnopt.optim.stage import Averaging, Stage
from fnopt.optim.state import State, fresh, require_state
from fnopt.params import interrupts, paths
from fnopt.params.displayable import Displayable
from fnopt.params.pages import prefer_huge_pages
from fnopt.params.paths import Arrays, Pattern, PyTree
from fnopt.params.vocabulary.vocabulary import Vocabulary, assigning
from fnopt.sparse.derivative import Derivative

_OPTAX_ORDER = (
    "update expected the state from `init` last, but the second argument is the state, as in Optax's order, "
    "(grads, state, params). The order is `params, state = opt.update(params, grads, state)`. If Flax made this call, "
    "use fnopt.interop.NNXOptimizer in place of nnx.Optimizer, or fnopt.interop.TrainState in place of Flax's. "
    "fnopt.to_optax(opt) suits any code that expects Optax, but is dense."
)


class Optimizer(Displayable):
    """An immutable description of how to update parameters. All that changes is in the state.

    Rules such as `adam`, stages such as `clip_by_global_norm` and combinators such as `chain` return one.

    >>> import fnopt
    >>> opt = fnopt.sgd(0.5)
    >>> params = {"w": jnp.ones(2)}
    >>> params, state = opt.update(params, {"w": jnp.array([1.0, 2.0])}, opt.init(params))
    >>> params["w"].tolist(), opt.info(state)["step"]
    ([0.5, 0.0], 1)
    """

    _node: nodes.Node

    def __init__(self, node: nodes.Node) -> None:
        self.__dict__.update(_node=node)

    def init(self, params: PyTree, keep: PyTree = None) -> State:
        """A new state for `params`, which may be any pytree. Slots are sharded like their parameter.

        Args:
            params: The parameters.
            keep: An earlier state. Whatever still matches by stage name and path is carried over, also into
                a table that has gained or lost rows at its end. It may be the dict that Orbax restores without
                a target, from any release. What cannot be carried over without a guess raises.

                Or the state of a run under the matching Optax optimizer, whose moments and counts are copied. It
                does not record hyperparameters, so give the same ones. Nor does it tell Adam from the rules that
                store what Adam does, such as LAMB. A part that has no counterpart on either side raises.
        """
        paths.refuse_hidden_arrays(params)
        planned = self._programs.plan(params)
        if takeover.is_optax_state(keep):
            keep = takeover.taken_over(planned.plan, planned.arrays, keep)
        state = initial_state(planned.plan, planned.arrays, None if keep is None else as_state(keep))
        prefer_huge_pages((planned.arrays, state))
        return partitioned(params, state, state)

    def state_shardings(self, params: PyTree, shardings: PyTree) -> State:
        """Where each array of the state belongs, for the `out_shardings` of a jitted `init`.

        Args:
            params: The parameters, or their shapes.
            shardings: A `NamedSharding` at each of their paths, as Flax's `get_sharding` and `get_named_sharding` give.
        """
        planned, given = self._programs.plan(params), paths.flatten(shardings)[0]
        if missing := [path for path in planned.arrays if not isinstance(given.get(path), jax.NamedSharding)]:
            raise ValueError(
                f"state_shardings has no NamedSharding for {paths.listing(missing)}. Give one at the path of each "
                "parameter, as `nn.get_sharding(variables, mesh)` does."
            )
        layout = jax.eval_shape(functools.partial(fresh, planned.plan), planned.arrays)
        found = state_shardings(planned.arrays, layout, {path: given[path] for path in planned.arrays})
        return partitioned(params, layout, cast(State, found))

    def update(self, params: PyTree, grads: PyTree, state: State, **extra: object) -> tuple[PyTree, State]:
        """Take one step, and return the new parameters and state.

        It is pure and jitted and does not donate, so called on its own it copies each table. To update in
        place use `train_step`, or call it inside your own `jax.jit` that donates `params` and `state`.

        Args:
            params: The parameters.
            grads: The same tree, holding arrays or `Rows`. `None` pauses a leaf for this step.
            state: From `init` or the step before.
            **extra: Passed to Optax members, such as `value=loss`.
        """
        if extra and not self._programs.has_optax:
            raise TypeError(f"update got {paths.listing(extra)}, but only Optax members take extra arguments.")
        if isinstance(grads, State):
            raise TypeError(_OPTAX_ORDER)
        return self._programs.update(params, state, grads, **extra)

    @interrupts.postponed
    def flush(self, params: PyTree, state: State, *, donate: bool = False, **extra: object) -> tuple[PyTree, State]:
        """Step on the mean of the calls that `accumulate` has collected so far, as at the end of an epoch.

        If there are none, or the optimizer does not accumulate, nothing changes. With `donate` it works in place, and
        the old `params` and `state` cannot be read afterwards. `extra` is as for `update`.
        """
        self._check_stages(state, "flush")
        if not any(stage.phase == "accumulate" for stage in self._stages.values()):
            return params, state
        return _on_huge_pages(self._programs.flush[bool(donate)](params, state, **extra))

    def info(self, state: State, *, wait: bool = True, **metrics: PyTree) -> dict[str, Any]:
        """What is worth logging, and any `metrics` such as `loss=loss`, as a flat dict of numbers for pandas or JSON.

        It waits for the device. With `wait=False`, and under `jit`, the values are arrays, which stay valid when the
        state is donated. For a state that `vmap` or `pmap` has stacked, each has an entry for every run.

        | Key | Meaning |
        |---|---|
        | `step` | Steps taken |
        | `<rule>/lr` | The rate of the next step. NaN if another optimizer is stepping this one's state |
        | `optax/lr` | Under `optax.inject_hyperparams`, the rate that it stored in the last step |
        | `clip_by_global_norm/norm`, `.../clips` | The last norm before clipping; the steps clipped |
        | `skip_nonfinite/skips` | Steps skipped |
        | `loss_scale/scale`, `.../skips` | The factor of the next loss; the overflows so far |
        | `norms/<path>/grad_norm`, `.../update_norm` | With the stage `norms`, those of the last step |
        | `accumulate/calls` | Calls collected since the last step |
        | `nonfinite` | Steps with a non-finite gradient, where a clip, a guard or a rule without slots saw it |
        | `bad_ids` | Steps skipped for an id past the end of a table |
        | `rows_updated` | Distinct rows that the last step's `Rows` named. Plain `sgd` counts each id |
        """
        self._check_stages(state, "info")
        found = self._programs.info(state.step, state.log, {x: members.shared_of(state, x) for x in self._stages})
        return _as_numbers(found | metrics) if wait else found | metrics

    def set_lr(
        self, state: State, lr: ArrayLike | None = None, scale: ArrayLike | None = None, stage: str | None = None
    ) -> State:
        """A state whose rate is `scale` times `lr`. Without `lr` it scales the rate set last, or the configured one.

        A scale replaces the one before, and nothing recompiles. `set_lr(state)` undoes both.

        Args:
            state: The state to change.
            lr: A rate that replaces the configured rate or schedule.
            scale: A factor. For an Optax rule, whose rate is hidden, only this can be set.
            stage: The name of one rule. By default every rule is changed.
        """
        self._check_stages(state, "set_lr")
        new = {"lr_scale": 1.0 if scale is None else number("set_lr", "scale", scale, low=0)}
        if lr is not None or scale is None:
            new["lr_fixed"] = -1.0 if lr is None else number("set_lr", "lr", lr, low=0)
        stages = dict(state.stages)
        for label in self._select_labels(stage, [label for label in stages if "lr_scale" in stages[label]], "rule"):
            if lr is not None and "lr_fixed" not in stages[label]:
                raise ValueError(
                    f"{label!r} is from Optax, which hides its rate. Use scale=, or name a rule with stage=."
                )
            if isinstance(rule := self._stages[label], OptaxStage):
                rule.check_scale(label, new["lr_scale"])
            old = stages[label]
            stages[label] = old | {key: _like(old[key], value) for key, value in new.items() if key in old}
        return state._replace(stages=stages)

    def restart(self, params: PyTree, state: State) -> tuple[PyTree, State]:
        """Settle, then reset the rules' slots and bias correction. Schedules and averages go on.

        An Optax rule starts over entirely, with any schedule inside it.
        """
        return _on_huge_pages(self._programs.restart(params, state))

    @interrupts.postponed
    def settle(self, params: PyTree, state: State, *, donate: bool = False) -> tuple[PyTree, State]:
        """Apply all pending idle steps. Under `exact(..., lag=True)`, call it before evaluating, exporting or editing.

        It is idempotent, does not change where training goes, and without `exact` only updates averages. With
        `donate` it works in place, and the old `params` and `state` cannot be read afterwards.
        """
        if isinstance(state, State) and not state.ledgers and not self._programs.handover.has_average:
            self._check_stages(state, "settle")
            return params, state
        return _on_huge_pages(self._programs.settle[bool(donate)](params, state))

    def settled(self, params: PyTree, state: State) -> PyTree:
        """The parameters up to date, for evaluating, exporting or keeping as the best so far. No slot is copied.

        They are new arrays, so they stay valid when the next step donates `params`.
        """
        with self._programs.handover.lending(params, state) as stored:
            return self._programs.settled(*stored)

    @interrupts.postponed
    def reset_rows(
        self,
        params: PyTree,
        state: State,
        path: Pattern,
        ids: ArrayLike,
        values: NewValues,
        key: jax.Array | None = None,
    ) -> tuple[PyTree, State]:
        """Set some rows of a table, and make their slots, averages and pending idle steps those of new rows.

        It works in place, so like a training step it donates those tables and their slots. It works under `jit`.
        Frozen rows are set too, and the gradients that `accumulate` has collected for the rows are dropped.

        Args:
            params: The parameters.
            state: Their state.
            path: The table's path, or a pattern for several tables that share the ids.
            ids: The rows, such as `fresh` from `Vocabulary.assign`. Negative ids are skipped, and of a repeated one
                the last counts. One past the end raises, except under `jit`, where it is skipped.
            values: A number, one row, a row for each id, or an initializer, which is asked for one row at a time.
                Its key is made from `key`, the path and the row, so the values do not depend on the batch.
            key: The random key for an initializer.
        """
        return self._programs.reset_rows(params, state, path, ids, values, key)

    @interrupts.postponed
    def assign_rows(
        self,
        params: PyTree,
        state: State,
        vocabulary: Vocabulary,
        path: Pattern,
        keys: Any,
        values: NewValues,
        key: jax.Array | None = None,
    ) -> tuple[PyTree, State, np.ndarray]:
        """Give raw keys their rows, and reset those that are new. Returns `params`, `state` and the keys' ids.

        It is `vocabulary.assign` and then `reset_rows`, so it runs on the host and donates what that does.

        Args:
            params: The parameters.
            state: Their state.
            vocabulary: The map from keys to the table's rows.
            path: The table's path, or a pattern for several tables that share the vocabulary.
            keys: A batch of raw keys, as for `Vocabulary.assign`.
            values: What a new row starts as: a number, one row, or an initializer.
            key: The random key for an initializer.
        """
        check_assignment(params, vocabulary, path, values, key)
        with assigning(vocabulary, keys, will_reset=True) as (ids, fresh):
            return *self.reset_rows(params, state, path, fresh, values, key), ids

    def take_rows(self, params: PyTree, state: State, path: Pattern, ids: ArrayLike) -> tuple[PyTree, State]:
        """Prune, reorder or clone rows: tables become `table[ids]`, and all that the state holds for a row follows it.

        Nothing is donated, and each array is sharded as it was. A step is compiled again for a new number of rows.

        Args:
            params: The parameters.
            state: Their state.
            path: The table's path, or a pattern for several tables that share the ids.
            ids: A vector of row numbers, which may repeat, or a mask of the rows to keep. An id that is negative or
                past the end raises. Under `jit` it gives a row of NaN.

        >>> import fnopt
        >>> opt, params = fnopt.sgd(1.0, momentum=0.5), {"w": jnp.zeros(3)}
        >>> params, state = opt.update(params, {"w": jnp.array([1.0, 2.0, 3.0])}, opt.init(params))
        >>> params, state = opt.take_rows(params, state, "w", [2, 2])
        >>> params["w"].tolist(), state.slots["sgd"]["w"]["velocity"].tolist()
        ([-3.0, -3.0], [3.0, 3.0])
        """
        state = self._programs.handover.accept(params, state)
        self._programs.plan_for_state(params, state, "take_rows")
        own = (state.ledgers[table] for table in paths.match(path, paths.flatten(params)[0]) if table in state.ledgers)
        if any(is_behind(ledger) is not False for ledger in own):
            params, state = self.settle(params, state)
        return _on_huge_pages(taking.take_rows(self._programs.make_plan, params, state, path, ids))

    def averaged(self, params: PyTree, state: State, debias: bool = True, stage: str | None = None) -> PyTree:
        """New arrays that hold the moving average, or the present value where there is none yet.

        For a leaf that one of Optax's schedule-free rules trains, they are its evaluation weights.

        Args:
            params: The parameters.
            state: Their state.
            debias: Correct an exponential average for having started from zero.
            stage: The name of one average, if a leaf has several.
        """
        self._check_stages(state, "averaged")
        found = [
            x for x, own in self._stages.items() if isinstance(own, Averaging) or members.is_schedule_free(state, x)
        ]
        labels = self._select_labels(stage, found, "average")
        with self._programs.handover.lending(params, state) as stored:
            return self._programs.averaged(*stored, tuple(labels), bool(debias))

    def optax_state(self, params: PyTree, state: State, stage: str | None = None) -> PyTree:
        """The state of an Optax member as Optax lays it out, for `optax.tree.get` and the like.

        Its trees have None for the leaves that the member does not train. `stage` names one of several members.

        >>> import fnopt, optax
        >>> opt, w = fnopt.from_optax(optax.sgd(0.1, momentum=0.9)), jnp.zeros(1)
        >>> optax.tree.get(opt.optax_state(*opt.update(w, jnp.ones(1), opt.init(w))), "trace").tolist()
        [1.0]
        """
        planned = self._programs.plan_for_state(params, state, "optax_state")
        found = [label for label, own in self._stages.items() if isinstance(own, OptaxStage)]
        if len(labels := self._select_labels(stage, found, "Optax member")) > 1:
            raise ValueError(f"The optimizer has the Optax members {paths.listing(labels)}. Choose one with stage=.")
        return members.read(planned.plan, labels[0], planned.arrays, state)

    def check(self, state: State) -> None:
        """Raise `FloatingPointError`, naming the first bad path, if any gradient so far was non-finite.

        Raise `IndexError` if a step was skipped for an id past the end of a table.
        It runs on the host and reads every slot, so call it now and then rather than at each step.
        """
        self._check_stages(state, "check")
        with self._programs.handover.owner.lock:
            check = functools.partial(health.check, stages=self._stages)
            stacked.check_each(check, jax.tree.map(pending.as_stored, state))

    def value_and_grad(
        self,
        f: Callable[..., PyTree],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        sparse: Pattern | None = None,
        dense: Pattern | None = None,
        microbatches: int = 1,
    ) -> Callable[..., tuple[PyTree, PyTree]]:
        """As `fnopt.value_and_grad`, but called as `(params, state, *args)`. It reads rows up to date.

        Under `exact` only this and `train_step` leave the other rows as they are. Under
        `loss_scale` only those two scale the loss. The loss and the gradients come back unscaled.
        """
        return self._programs.value_and_grad(Derivative(f, argnums, has_aux, sparse, dense, microbatches))

    def _check_stages(self, state: State, call: str) -> None:
        require_state(state, call)
        if state.stages.keys() != self._stages.keys():
            raise ValueError(
                f"The state was made by another optimizer: it has the stages {paths.listing(state.stages)}, not "
                f"{paths.listing(self._stages)}. Use `opt.init(params, keep=state)` to carry over what matches."
            )

    def _select_labels(self, name: str | None, labels: list[str], what: str) -> list[str]:
        """The labels that a `stage=` argument selects: all of them for None."""
        chosen = [label for label in labels if name in (None, label, nodes.name_in(label))]
        if not chosen:
            others = f"It has {paths.listing(labels)}." if labels else "Add one with chain."
            raise ValueError(f"The optimizer has no {what}{'' if name is None else f' called {name!r}'}. {others}")
        return chosen

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self._node, self._stages)

    @functools.cached_property
    def _stages(self) -> dict[str, Stage]:
        return nodes.labelled(self._node)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An Optimizer is immutable. To change the rate, use `opt.set_lr(state, ...)`.")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Optimizer) and self._node == other._node)

    def __hash__(self) -> int:
        return hash(tuple(self._stages))

    def __reduce__(self) -> tuple[object, ...]:
        return Optimizer, (self._node,)

    def __repr__(self) -> str:
        return nodes.render(self._node)


def _as_numbers(metrics: Arrays) -> dict[str, Any]:
    """Scalars as numbers and other arrays as lists, after one wait for the device. Under a trace, as they are."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(metrics)):
        return metrics
    values = jax.tree.map(lambda x: x.tolist() if paths.is_array(x) else x, jax.device_get(list(metrics.values())))
    return dict(zip(metrics, values))


def _on_huge_pages(result: tuple[PyTree, State]) -> tuple[PyTree, State]:
    prefer_huge_pages(result)
    return result


def _like(old: jax.Array, value: Scalar) -> jax.Array:
    """`value` with the type and the devices of the scalar `old`."""
    return jnp.asarray(old) * 0 + jnp.asarray(value, old.dtype)
