"""A state that moves: from Optax, to other rows, or out of a stack."""

import jax
import numpy as np
import optax

import fnopt
from fnopt import accumulate, adam, chain, freeze, from_optax, sgd
from tests.advice.helpers import case, f32, following, mesh, ones, trained

W, MOMENTUM = {"w": f32(1, 2)}, sgd(1.0, 0.5)


def optax_state(tx, calls=1):
    state = tx.init(W)
    for _ in range(calls):
        state = tx.update({"w": f32(1, 0)}, state, W)[1]
    return state


def by_way_of(tx, opt):
    """The step count of `opt`, after it has taken over from `tx` as a member."""
    return opt.info(opt.init(W, keep=from_optax(tx).init(W, keep=optax_state(tx))))["step"]


def velocity(state):
    return state.slots["sgd"]["w"]["velocity"]


def taken(opt, ids, params=W, pattern="w"):
    return opt.take_rows(params, opt.init(params), pattern, ids)[0]["w"]


def with_new_mask(mask, ids):
    params, state = trained(freeze(MOMENTUM, "w", mask), W)
    params, state = MOMENTUM.take_rows(params, MOMENTUM.init(params, keep=state), "w", ids)
    opt = freeze(MOMENTUM, "w", mask[ids])
    return opt.update(params, {"w": np.zeros(len(ids), np.float32)}, opt.init(params, keep=state))[0]["w"]


def with_added_row():
    params, state = MOMENTUM.take_rows(*trained(MOMENTUM, W), "w", [0, 1, 0])
    params, state = MOMENTUM.reset_rows(params, state, "w", [2], 7)
    return params["w"], velocity(state)


def cloned_between_calls(prepare=lambda opt, *both: both, wrap=lambda take: take, ids=(0, 0)):
    opt = accumulate(sgd(1.0), 2, max_ids={"w": 1})
    both = prepare(opt, *trained(opt, {"w": np.arange(1, 9, dtype=np.float32)}))
    return opt.flush(*wrap(lambda *both: opt.take_rows(*both, "w", np.array([*ids, *range(2, 8)])))(*both))[0]["w"][:2]


def stacked():
    params = {"w": ones(3, 2)}
    return params, jax.vmap(MOMENTUM.init)(params)


def checked_after(step_of, opt):
    params, state = jax.jit(lambda p, s: step_of.update(p, p, s))(W, opt.init(W))
    opt.check(state)
    return params["w"]


INJECTED = optax.inject_hyperparams(optax.sgd)(0.5)

test_from_optax = following(
    *(
        case(
            f"{cause}. Take the state over with the optimizer that matches Optax's, in which `fnopt.from_optax`",
            lambda tx=tx, opt=opt: opt.init(W, keep=optax_state(tx)),
            lambda tx=tx, opt=opt: by_way_of(tx, opt),
            gives=1,
        )
        for cause, tx, opt in [
            ("for 'w'", optax.adam(0.1), sgd(0.1)),
            ("for it", optax.adagrad(optax.constant_schedule(0.1)), adam(0.1)),
            ("has 0.1", INJECTED, sgd(0.1)),
        ]
    ),
    case(
        "For sgd, `lr_in_velocity` chooses that",
        lambda: sgd(1.0, 0.5, lr_in_velocity=True).init(W, keep=optax_state(optax.sgd(1.0, 0.5))),
        lambda: velocity(MOMENTUM.init(W, keep=optax_state(optax.sgd(1.0, 0.5)))),
        gives=[1, 0],
    ),
    case(
        "Pass the parameters of that run",
        lambda: MOMENTUM.init({"w": ones(3)}, keep=optax_state(optax.sgd(1.0, 0.5))),
        lambda: velocity(MOMENTUM.init(W, keep=optax_state(optax.sgd(1.0, 0.5)))),
        gives=[1, 0],
    ),
    case(
        "right after a step, when `mini_step` is 0",
        lambda: MOMENTUM.init(W, keep=optax_state(optax.MultiSteps(optax.sgd(1.0, 0.5), 2))),
        lambda: velocity(MOMENTUM.init(W, keep=optax_state(optax.MultiSteps(optax.sgd(1.0, 0.5), 2), calls=2))),
        gives=[1, 0],
    ),
    case(
        "Restore an Optax state with `tx.init(params)` as the target",
        lambda: (fnopt.save("a", optax_state(optax.sgd(1.0, 0.5))), MOMENTUM.init(W, keep=fnopt.load("a"))),
        lambda: velocity(MOMENTUM.init(W, keep=fnopt.load("a", like=optax.sgd(1.0, 0.5).init(W)))),
        gives=[1, 0],
    ),
    case(
        "Optax members 'optax', 'optax_2'. Choose one with stage=",
        lambda: (opt := chain(optax.trace(0.5), sgd(1.0), optax.ema(0.5))).optax_state(W, opt.init(W)),
        lambda: (opt := chain(optax.trace(0.5), sgd(1.0), optax.ema(0.5))).optax_state(W, opt.init(W), "optax").trace,
        gives={"w": [0, 0]},
    ),
)

test_take_rows = following(
    case(
        "Narrow the pattern",
        lambda: taken(MOMENTUM, [1], W | {"b": ones()}, "*"),
        lambda: taken(MOMENTUM, [1], W | {"b": ones()}),
        gives=[2],
    ),
    case("Leave out padding", lambda: taken(MOMENTUM, [1, -1]), lambda: taken(MOMENTUM, [1]), gives=[2]),
    case(
        "To add rows, repeat any id, and give the copies their values with reset_rows",
        lambda: taken(MOMENTUM, [0, 1, 2]),
        with_added_row,
        gives=([0, 2, 7], [1, 0, 0]),
    ),
    *(
        case(
            f"{cause}. Move the state to the optimizer without `freeze`",
            lambda ids=ids: taken(freeze(MOMENTUM, "w", [False, True]), ids),
            lambda ids=ids: with_new_mask(np.array([False, True]), ids),
            gives=gives,
        )
        for cause, ids, gives in [("mask", [0, 0, 1], [-0.5, -0.5, 2]), ("nowhere else", [1, 0], [2, -0.5])]
    ),
    case(
        "Select it by its path",
        lambda: taken(freeze(MOMENTUM, lambda _, x: x.size < 2), [1], W | {"b": ones()}),
        lambda: taken(freeze(MOMENTUM, "b"), [1], W | {"b": ones()}),
        gives=[2],
    ),
    case(
        "Repeat an id until they do",
        lambda: taken(MOMENTUM, [1], fnopt.shard(W, mesh(), {"w": jax.P("rows")})),
        lambda: taken(MOMENTUM, [1, 1], fnopt.shard(W, mesh(), {"w": jax.P("rows")})),
        gives=[2, 2],
    ),
    case(
        "Index the parameters yourself, and start over with `init`",
        lambda: taken(from_optax(optax.adafactor(1.0, min_dim_size_to_factor=2)), [1], {"w": ones(3, 2)}),
        lambda: jax.eval_shape(from_optax(optax.adafactor(1.0, min_dim_size_to_factor=2)).init, {"w": ones(1, 2)}).step,
        gives=[],
    ),
    case(
        "Call it outside",
        lambda: cloned_between_calls(wrap=jax.jit, ids=[1, 0]),
        lambda: cloned_between_calls(ids=[1, 0]),
        gives=[2, 0],
    ),
    case(
        "Call `opt.flush` first",
        cloned_between_calls,
        lambda: cloned_between_calls(lambda opt, *both: opt.flush(*both)),
        gives=[0, 0],
    ),
)

test_other_states = following(
    case(
        "Call it under the same transformation, or on one run: `jax.tree.map(lambda x: x[0], (params, state))`",
        lambda: MOMENTUM.settled(*stacked()),
        lambda: jax.vmap(MOMENTUM.settled)(*stacked())["w"][0],
        lambda: MOMENTUM.settled(*jax.tree.map(lambda x: x[0], stacked()))["w"],
        gives=[1, 1],
    ),
    case(
        "define and jit the step again",
        lambda: checked_after(sgd(1.0), sgd(0.5)),
        lambda: checked_after(sgd(0.5), sgd(0.5)),
        gives=[0.5, 1],
    ),
)
