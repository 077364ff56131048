"""Translating between the contents of DyNet's trainer files and an optimizer with its state."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.formats.contents import Contents, FormatError, to_host
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import SCALARS, Stage
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.params.tree import Params
from fnopt.toolkits import presets
from fnopt.toolkits.formats import dynet, dynet_trainer
from fnopt.toolkits.formats.dynet_trainer import AVERAGE, CYCLE, SETTINGS, TRAINERS, Settings, slot_path


class _Rule(NamedTuple):
    """The rule that equals a DyNet trainer, and what it calls DyNet's slots and hyperparameters."""

    kind: str
    slots: dict[str, str]
    hyperparameters: dict[str, str]
    flags: tuple[str, ...] = ()


_ADAM = {"beta1": "b1", "beta2": "b2", "eps": "eps"}
_RULES = {
    "sgd": _Rule("sgd", {}, {}),
    "momentum": _Rule("sgd", {"u": "velocity"}, {"momentum": "momentum"}, ("lr_in_velocity",)),
    "adagrad": _Rule("adagrad", {"v": "total"}, {"eps": "eps"}),
    "adadelta": _Rule("adadelta", {"v": "nu", "d": "delta"}, {"eps": "eps", "rho": "rho"}),
    "rmsprop": _Rule("rmsprop", {"v": "nu"}, {"eps": "eps", "rho": "decay"}, ("eps_in_sqrt",)),
    "adam": _Rule("adam", {"m": "mu", "v": "nu"}, _ADAM, ("eps_before_correction",)),
    "amsgrad": _Rule("amsgrad", {"m": "mu", "v": "nu", "vmax": "nu_max"}, _ADAM, ("eps_before_correction",)),
    "eg": _Rule("exponentiated_gradient", {"u": "velocity"}, {"momentum": "momentum"}),
}
_CLIP = "clip_by_global_norm"
_NOT_IN_THE_FILE = ("skip_nonfinite", "weight_decay")
_ONLY_AT_THE_START = ("initial_accumulator_value", "initial_scale")


def resumed_run(
    params: Params, weights: Contents, saved: Contents, options: dict[str, Any]
) -> tuple[Optimizer, Params, State]:
    """The run that a model file's `weights` and a trainer's `saved` state describe."""
    settings = json.loads(saved.metadata[SETTINGS])
    _check_resumable(settings, saved, weights)
    opt = _optimizer(settings, options)
    return opt, params, _resumed(opt, opt.init(params), settings, saved, weights)


def _counts(weights: Contents) -> dict[str, int]:
    return {"dense": len(weights.arrays) - len(weights.tables), "table": len(weights.tables)}


def _positions(weights: Contents) -> Iterator[tuple[str, str, int]]:
    """Each path with its kind, and its position among that kind."""
    tables, seen = set(weights.tables), {"dense": 0, "table": 0}
    for path in weights.arrays:
        kind = "table" if path in tables else "dense"
        yield path, kind, seen[kind]
        seen[kind] += 1


def _sign(slot: str) -> int:
    """DyNet adds its velocity to the weights, and fnopt subtracts it."""
    return -1 if slot == "u" else 1


def _labels(opt: Optimizer) -> dict[str, tuple[str, Stage]]:
    """The label and stage for each of the parts that a DyNet trainer has."""
    found = {}
    for label, stage in opt._stages.items():
        part = "rule" if stage.phase == "rule" else stage.kind
        if part in found or part not in ("rule", _CLIP, AVERAGE, *_NOT_IN_THE_FILE):
            raise FormatError(f"a DyNet trainer has no place for {stage!r}. Use fnopt.presets.dynet")
        found[part] = label, stage
    return found


def _check_resumable(settings: Settings, saved: Contents, weights: Contents) -> None:
    counts = _counts(weights)
    if settings["steps"] and any(settings[kind] > count for kind, count in counts.items()):
        raise FormatError(
            f"it is for {settings['dense']} dense parameters and {settings['table']} tables, but the model has "
            f"{counts['dense']} and {counts['table']}"
        )
    has_average = any(path.startswith(AVERAGE + "/") for path in saved.arrays)
    if settings["swapped"] or (settings["mode"] != "None" and settings["samples"] and not has_average):
        raise FormatError("DyNet saved it while swapped to the moving average, and dropped the weights")
    if settings.get("cycling") and settings["position"] != settings["steps"]:
        raise FormatError("its cycle of rates did not begin with the first step, as that of presets.dynet does")


def _optimizer(settings: Settings, options: dict[str, Any]) -> Optimizer:
    name = settings["trainer"]
    saved = {key: settings[key] for key in ("learning_rate", *_RULES[name].hyperparameters)}
    if name == "sgd" and options.keys() & CYCLE:
        name, saved = "cyclical_sgd", {}
    if settings.get("cycling"):
        saved |= {key: settings[key] for key in CYCLE}
    saved["clip"] = settings["clip"] if settings["clipping"] else None
    if settings["mode"] != "None":
        beta = {"beta": settings["beta"]} if settings["mode"] == "Exponential" else {}
        saved["average"] = {"kind": settings["mode"].lower(), "every": settings["every"], **beta}
    try:
        return presets.dynet(name, **(saved | options))
    except ValueError as error:
        raise FormatError(f"its settings give no optimizer: {str(error).rstrip('.')}") from None


def _resumed(opt: Optimizer, state: State, settings: Settings, saved: Contents, weights: Contents) -> State:
    """Fill in a fresh state, which nothing else refers to yet."""
    steps, parts = int(settings["steps"]), _labels(opt)
    if not steps:
        return state

    def stored(slot: str, path: str, kind: str, position: int, factor: float) -> jax.Array:
        values, shape = saved.arrays.pop(slot_path(slot, kind, position)), weights.arrays[path].shape
        if values.size != math.prod(shape):
            raise FormatError(f"its slot {slot!r} for {path!r} has {values.size:,} values, not the shape {shape}")
        return jnp.array(dynet.from_stored(values * np.float32(factor), shape, kind == "table"))

    def saved_places(slot: str) -> list[tuple[str, str, int]]:
        """Parameters that were added after DyNet last sized this slot have none, and keep their fresh state."""
        return [place for place in _positions(weights) if slot_path(slot, *place[1:]) in saved.arrays]

    rule = parts["rule"][0]
    state.stages[rule]["count"] = jnp.int32(steps)
    for slot, name in _RULES[settings["trainer"]].slots.items():
        for place in saved_places(slot):
            if name in (slots := state.slots[rule][place[0]]):  # Without momentum there is no velocity.
                slots[name] = stored(slot, *place, _sign(slot))
    if AVERAGE in parts and settings["mode"] != "None" and (samples := settings["samples"]):
        label = parts[AVERAGE][0]
        mass = 1 - settings["beta"] ** samples if settings["mode"] == "Exponential" else 1
        state.stages[label]["count"] = jnp.int32(steps)
        for place in saved_places(AVERAGE):
            slots = state.slots[label][place[0]]
            slots["value"] = stored(AVERAGE, *place, 1 / mass)  # fnopt keeps the average debiased.
            slots["seen"], slots[SCALARS]["samples"] = slots["seen"] + samples, jnp.int32(samples)
    return state._replace(step=jnp.int32(steps))


def _trainer_settings(rule: Stage) -> Settings:
    """The DyNet trainer that takes the same steps as a rule."""
    arguments = {key: value for key, value in rule.arguments().items() if key not in ("lr", *_ONLY_AT_THE_START)}
    arguments = {key: x for key, x in arguments.items() if not (key.startswith("bias_correction_") and x)}
    for name, known in _RULES.items():
        is_same = known.kind == rule.kind and arguments.keys() - known.hyperparameters.values() == set(known.flags)
        if is_same and not any(map(callable, arguments.values())):
            values = {theirs: float(arguments.get(ours, 0)) for theirs, ours in known.hyperparameters.items()}
            return {"trainer": name, **dict.fromkeys(TRAINERS[name].fields, 0), **values}
    raise FormatError(f"no DyNet trainer takes the steps of {rule!r}. Use fnopt.presets.dynet")


def trainer_contents(opt: Optimizer, params: PyTree, state: State, weights: Contents) -> Contents:
    is_scaled = any(leaf.lr_factors or leaf.followers for leaf in opt._programs.plan(params).plan.leaves.values())
    if is_scaled or len({frozenset(by_path) for by_path in state.slots.values()}) > 1:
        raise FormatError("a DyNet trainer treats all parameters alike, and this optimizer does not")
    if unknown := [path for by_path in state.slots.values() for path in by_path if path not in weights.arrays]:
        raise FormatError(f"the state of the packed buffer {unknown[0]!r} has no place in DyNet")
    parts = _labels(opt)
    label, rule = parts["rule"]
    settings: Settings = dict.fromkeys(dynet_trainer.COMMON, 0)
    settings |= {"mode": "None", "every": 1, "clip": 5.0}
    settings |= _trainer_settings(rule) | _counts(weights)
    settings |= {"learning_rate": float(opt.info(state)[f"{label}/lr"]), "steps": int(state.stages[label]["count"])}
    if _CLIP in parts:
        settings |= {"clipping": 1, "clip": float(parts[_CLIP][1].arguments()["max_norm"])}
    slots = {
        slot: {path: leaf_slots[name] for path, leaf_slots in state.slots[label].items() if name in leaf_slots}
        for slot, name in _RULES[settings["trainer"]].slots.items()
    }
    if AVERAGE in parts:
        settings |= _average_settings(*parts[AVERAGE], state)
        averages = opt.averaged(params, state, debias=False) if settings["samples"] else {}
        slots[AVERAGE] = paths.arrays(averages)
    contents = Contents({}, metadata={SETTINGS: json.dumps(settings)})
    for slot, arrays in slots.items():
        for path, kind, position in _positions(weights):
            values = to_host(arrays[path]) if path in arrays else np.zeros(weights.arrays[path].shape)
            values = values if _sign(slot) > 0 else 0 - values
            contents.add(slot_path(slot, kind, position), dynet.to_stored(values, kind == "table"))
    return contents


def _average_settings(label: str, stage: Stage, state: State) -> Settings:
    decay, every = (stage.arguments()[key] for key in ("decay", "every"))
    if callable(decay):
        raise FormatError("DyNet's moving average has no schedule. Use fnopt.presets.dynet")
    mode = "Cumulative" if decay is None else "Exponential"
    samples = math.ceil(int(state.stages[label]["count"]) / every)
    return {"mode": mode, "beta": float(decay or 0), "every": every, "samples": samples}
