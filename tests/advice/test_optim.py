import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnopt
from fnopt import Rows, accumulate, adam, by_path, chain, exact, freeze, from_optax, loss_scale, pack, sgd
from tests.advice.helpers import abstract, case, f32, following, is_sparse, mesh, ones, read, trained

W, SGD, KEY = f32(1, 2), sgd(1.0), jax.random.key(0)
TWO, STACK = {"a": W, "b": W}, {"E": abstract(2, 4096, 8)}
MOVED, ONLY_A = {"a": [0, 2], "b": [0, 2]}, {"a": [0, 2], "b": W}
CLIP = fnopt.clip_by_global_norm(1.0)
SEARCH = chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(3, decrease_factor=0.5))
COASTING = exact(sgd(1.0, momentum=0.5))
LAGGING = exact(sgd(1.0, momentum=0.5), lag=True)


def moved(opt, params=TWO, **options):
    return trained(opt, params, **options)[0]


def updated(opt, params, grads, state=None):
    return opt.update(params, grads, opt.init(params) if state is None else state)[0]


def on_stack(opt, **options):
    return is_sparse(opt, STACK, lambda p: p["E"][np.array([1]), np.array([5])].sum(), **options)


def on_flat_stack(opt):
    return is_sparse(opt, loss=lambda p: p["E"].reshape(2, 4096, 8)[np.array([1]), np.array([5])].sum())


def behind():
    """A table whose row 0 is at -1 and has one idle step of -0.5 pending."""
    params, state = trained(LAGGING, {"E": jnp.zeros((256, 256))})
    return trained(LAGGING, params, lambda p: p["E"][np.array([1])].sum(), state=state)


def taken_over(params, state):
    opt = sgd(1.0)
    return opt.settled(params, opt.init(params, keep=state))["E"][0, 0]


def with_less_momentum(params, state):
    return exact(sgd(1.0, momentum=0.25), lag=True).settled(params, state)["E"][0, 0]


def in_own_jit(opt):
    step, table = jax.jit(fnopt.train_step(read, opt), donate_argnums=(0, 1)), abstract(8192, 8)
    return not fnopt.report(step, table, jax.eval_shape(opt.init, table)).table_sized


def read_every(every):
    step, params = fnopt.train_step(read, COASTING), {"E": jnp.zeros((256, 256))}
    state = COASTING.init(params)
    for number in range(1, 101):
        params, state, _ = step(params, state)
        if number % every == 0:
            last = np.asarray(params["E"])[0, 0].item()
    return last


def switched(old, new, params=TWO, steps=1):
    """`params` after a step of `new`, which keeps what `old` learned on the leaf `a`."""
    state = trained(old, {"a": W}, steps=steps)[1]
    return moved(new, params, state=new.init(params, keep=state))


def after_step(table, keep=lambda w: w, **options):
    kept = keep(table)
    new, _ = trained(SGD, table, **options)
    return moved(SGD, kept), new


def checked(opt, loss, params=W, steps=1):
    params, state = trained(opt, params, loss, steps)
    opt.check(state)
    return params


def with_rate(opt, **options):
    return moved(opt, state=opt.set_lr(opt.init(TWO), **options))


def reset(values, ids=(0,), path="a", **options):
    params = {"a": jnp.ones((2, 1))}
    return SGD.reset_rows(params, SGD.init(params), path, np.array(ids), values, **options)[0]["a"]


def assigned(values, **options):
    params = {"a": jnp.ones((2, 1))}
    return SGD.assign_rows(params, SGD.init(params), fnopt.Vocabulary(2), "a", ["x"], values, **options)[0]["a"]


def slot_spec(shardings):
    return adam(1.0).state_shardings({"a": W}, shardings).slots["adam"]["a"]["mu"].spec == jax.P("rows")


def costs(wrap):
    def step(w, state):
        return SGD.update(w, fnopt.grad(read)(w), state)

    return fnopt.report(wrap(step), table := abstract(8192, 8), jax.eval_shape(SGD.init, table)).table_sized


def private():
    return optax.contrib.differentially_private_aggregate(10.0, 0.0, 0)


def mixed(first, **options):
    return by_path({"a": from_optax(first, **options), "b": sgd(1.0)})


def searched(opt, **options):
    """A full step would overshoot this loss's minimum, and half of it lands there."""
    step = fnopt.train_step(lambda w, x: (x.mean() * w**2).sum(), opt, **options)
    return step(W, opt.init(W), ones(2))[0]


def sam(rate):
    return optax.contrib.sam(optax.sgd(rate), optax.sgd(0.1))


test_building = following(
    case("Call it, as in sgd(...)", lambda: chain(sgd), lambda: moved(chain(sgd(1.0))), gives=MOVED),
    case(
        "such as optax.adam(1e-3)",
        lambda: from_optax(optax.adam),
        lambda: moved(from_optax(optax.adam(1e-3)), W, dense="*"),
        gives=[0.999, 2],
    ),
    case(
        "Wrap Optax's with from_optax",
        lambda: fnopt.train_step(read, optax.sgd(1.0)),
        lambda: moved(from_optax(optax.sgd(1.0)), dense="*"),
        gives=MOVED,
    ),
    case(
        "needs has_aux=True, and a loss that returns `(loss, new_carry)`",
        lambda: fnopt.train_step(read, SGD, carry=True),
        lambda: fnopt.train_step(lambda w, n: (read(w), n + 1), SGD, True, carry=True)(W, SGD.init(W), W)[2],
        gives=(1, W + 1),
    ),
    case(
        "np.isin(np.arange(num_rows), ids)",
        lambda: freeze(SGD, "b", rows=[0]),
        lambda: moved(freeze(SGD, "b", rows=np.isin(np.arange(2), [0]))),
        gives=ONLY_A,
    ),
    case(
        "pad the mask with False",
        lambda: moved(freeze(SGD, "b", rows=[True])),
        lambda: moved(freeze(SGD, "b", rows=[True, False])),
        gives=ONLY_A,
    ),
    case(
        "To try several, use jax.vmap",
        lambda: sgd(W),
        lambda: jax.vmap(lambda lr: updated(sgd(lr), W, ones(2)))(W),
        gives=[[0, 1], [-1, 0]],
    ),
    case(
        "Otherwise pass name= to one",
        lambda: moved(chain(fnopt.clip_by_value(2.0), fnopt.clip_by_value(1.0), SGD)),
        lambda: moved(chain(fnopt.clip_by_value(2.0), fnopt.clip_by_value(1.0, name="second"), SGD)),
        gives=MOVED,
    ),
    case(
        "use `opt.set_lr(state, ...)`",
        lambda: setattr(SGD, "lr", 0.5),
        lambda: with_rate(sgd(3.0), lr=1.0),
        gives=MOVED,
    ),
    case(
        "Add one with chain",
        lambda: SGD.averaged(W, SGD.init(W)),
        lambda: (opt := chain(SGD, fnopt.average())).averaged(*trained(opt, W, steps=2)),
        gives=[-0.5, 2],
    ),
    case(
        "Choose one with stage=",
        lambda: (opt := chain(SGD, fnopt.average(), fnopt.average(0.5, name="e"))).averaged(W, opt.init(W)),
        lambda: (opt := chain(SGD, fnopt.average(), fnopt.average(0.5, name="e"))).averaged(W, opt.init(W), stage="e"),
        gives=W,
    ),
)

test_plans = following(
    case(
        "such as {'*': 0.5}",
        lambda: fnopt.scale_lr(sgd(2.0), 0.5),
        lambda: moved(fnopt.scale_lr(sgd(2.0), {"*": 0.5})),
        gives=MOVED,
    ),
    case(
        "has the label 'y', but the keys of by_path are",
        lambda: moved(by_path({"x": SGD}, labels={"a": "x", "b": "y"})),
        lambda: moved(by_path({"x": SGD, "y": sgd(0.0)}, labels={"a": "x", "b": "y"})),
        gives=ONLY_A,
    ),
    case(
        "Add a last entry such as `'*': fnopt.adam(1e-3)`",
        lambda: moved(by_path({"a": SGD})),
        lambda: moved(by_path({"a": SGD, "*": adam(1e-3)})),
        gives={"a": [0, 2], "b": [0.999, 2]},
    ),
    case(
        "or freeze those paths",
        lambda: moved(by_path({"a": SGD})),
        lambda: moved(freeze(by_path({"a": SGD}), "b")),
        gives=ONLY_A,
    ),
    case(
        "Put the narrower pattern first",
        lambda: moved(by_path({"*": sgd(0.0), "a": SGD})),
        lambda: moved(by_path({"a": SGD, "*": sgd(0.0)})),
        gives=ONLY_A,
    ),
    case(
        "Add one, such as fnopt.adam, or freeze it",
        lambda: moved(by_path({"a": SGD, "b": CLIP})),
        lambda: moved(by_path({"a": SGD, "b": chain(CLIP, adam(0.0))})),
        lambda: moved(freeze(by_path({"a": SGD, "b": CLIP}), "b")),
        gives=ONLY_A,
    ),
    case(
        "Give each rule its own leaves with by_path",
        lambda: moved(chain(SGD, adam(1.0))),
        lambda: moved(by_path({"a": SGD, "b": adam(0.0)})),
        gives=ONLY_A,
    ),
    case(
        "Put it before: the order is",
        lambda: moved(chain(fnopt.clip_params(0.5, 9), SGD), W),
        lambda: moved(chain(CLIP, SGD, fnopt.clip_params(0.5, 9)), W),
        gives=[0.5, 2],
    ),
    case(
        "Wrap the whole optimizer in loss_scale",
        lambda: moved(by_path({"a": loss_scale(SGD), "b": SGD})),
        lambda: moved(loss_scale(by_path({"a": SGD, "b": SGD}))),
        gives=MOVED,
    ),
    case(
        "Wrap all of it in one accumulate",
        lambda: moved(by_path({"a": accumulate(SGD, 2), "b": accumulate(SGD, 2)})),
        lambda: moved(accumulate(by_path({"a": SGD, "b": SGD}), 2), steps=2),
        gives=MOVED,
    ),
    case(
        "as in `accumulate(chain(...), every)`",
        lambda: moved(chain(CLIP, accumulate(SGD, 2)), W),
        lambda: moved(accumulate(chain(CLIP, SGD), 2), W, steps=2),
        gives=[0, 2],
    ),
    case(
        "Keep its real and imaginary parts as real arrays",
        lambda: moved(SGD, W + 1j * W),
        lambda: moved(SGD, {"a": (W + 1j * W).real, "b": (W + 1j * W).imag}),
        gives=MOVED,
    ),
    case(
        "use jnp.asarray(value, float)",
        lambda: SGD.init({"w": 3}),
        lambda: updated(SGD, {"w": jnp.asarray(3, float)}, {"w": ones()}),
        gives={"w": 2},
    ),
    case(
        "It is called as `predicate(path, leaf)`",
        lambda: moved(freeze(SGD, lambda leaf, path: path == "b")),
        lambda: moved(freeze(SGD, lambda path, leaf: path == "b")),
        gives=ONLY_A,
    ),
    case(
        "to keep rows fixed, use freeze(..., rows=)",
        lambda: moved(freeze(SGD, lambda path, leaf: np.array([path == "b", False]))),
        lambda: moved(freeze(SGD, "b", rows=[True, False])),
        gives=ONLY_A,
    ),
    *(
        case(
            "as `jax.tree.map(lambda x: x.ndim > 1, params)` has",
            lambda mask=mask: moved(fnopt.adamw(1.0, weight_decay=0.5, mask=mask)),
            lambda: moved(fnopt.adamw(0.5, weight_decay=0.5, mask=jax.tree.map(lambda x: x.ndim > 1, TWO))),
            gives={"a": [0.5, 2], "b": [0.5, 2]},
        )
        for mask in ({"a": True}, {"a": True, "b": True, "c": True})
    ),
)

SUBTREE = {"E": ones(2, 2), "rest": pack(TWO)}

test_packed_buffers = following(
    *(
        case(
            phrase,
            lambda opt=opt: moved(opt, pack({"E": ones(2, 2), "rest": TWO})),
            lambda cured=cured: moved(cured, SUBTREE, loss=lambda p: p["rest"]["a"][0], dense="*")["rest"].unpack(),
            gives=ONLY_A,
        )
        for phrase, opt, cured in [
            ("lies inside the packed buffers", freeze(SGD, "E"), freeze(SGD, "E")),
            (
                "pack only the subtree whose arrays",
                freeze(SGD, lambda _, x: x.ndim > 1),
                freeze(SGD, lambda _, x: x.ndim > 1),
            ),
            ("packed buffer. Pack only a subtree", fnopt.muon(1.0), by_path({"E": fnopt.muon(1.0), "*": SGD})),
            ("'. Pack only a subtree", from_optax(optax.lamb(1.0)), by_path({"E": optax.lamb(1.0), "*": SGD})),
            (
                "give each buffer its rule with by_path",
                fnopt.adamw(1.0, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
                by_path({"E": fnopt.adamw(1.0), "*": SGD}),
            ),
        ]
    )
)

test_calls = following(
    case(
        "a pattern such as '*'",
        lambda: fnopt.train_step(read, SGD, return_grads=True),
        lambda: fnopt.train_step(read, SGD, return_grads="*")(W, SGD.init(W))[2],
        gives=(1, {"": {"rows": [1, 0]}}),
    ),
    *(
        case(
            phrase,
            lambda order=order: SGD.update(*order(W, Rows([0], [1.0], 2), SGD.init(W))),
            lambda: updated(SGD, W, Rows([0], [1.0], 2)),
            gives=[0, 2],
        )
        for phrase, order in [
            ("The order is `params, state = opt.update(params, grads, state)`", lambda p, g, s: (g, s, p)),
            ("The order is (params, grads, state)", lambda p, g, s: (g, p, s)),
            ("The parameters come first and the state last", lambda p, g, s: (s, g, p)),
        ]
    ),
    case(
        "fnopt.to_optax(opt) suits any code that expects Optax",
        lambda: SGD.update(W, SGD.init(W), W),
        lambda: optax.apply_updates(W, (tx := fnopt.to_optax(SGD)).update(f32(1, 0), tx.init(W), W)[0]),
        gives=[0, 2],
    ),
    case(
        "give None for a leaf that sits this step out",
        lambda: updated(SGD, TWO, {"a": f32(1, 0)}),
        lambda: updated(SGD, TWO, {"a": f32(1, 0), "b": None}),
        gives=ONLY_A,
    ),
    case(
        "average over the batch first",
        lambda: updated(SGD, W, ones(3, 2)),
        lambda: updated(SGD, W, ones(3, 2).mean(0)),
        gives=[0, 1],
    ),
    case(
        "pass Rows(ids, values, num_rows)",
        lambda: updated(SGD, W, ones(1)),
        lambda: updated(SGD, W, Rows([0], ones(1), 2)),
        gives=[0, 2],
    ),
    case(
        "copy it first, or use train_step(..., donate=False)",
        lambda: after_step(jnp.array(W)),
        lambda: after_step(jnp.array(W), jnp.copy),
        lambda: after_step(jnp.array(W), donate=False),
        gives=([0, 2], [0, 2]),
    ),
    case(
        "Give one at the path of each parameter",
        lambda: slot_spec({"a": jax.P("rows")}),
        lambda: slot_spec({"a": jax.NamedSharding(mesh(), jax.P("rows"))}),
        gives=True,
    ),
    case(
        "as in `jax.jit(step, donate_argnums=(0, 1))`",
        lambda: costs(lambda step: step),
        lambda: costs(lambda step: jax.jit(step, donate_argnums=(0, 1))),
        gives=[],
    ),
    case(
        "Grow the table, map unknown ids to -1 and read them with fnopt.lookup, or give the lookup mode='clip'",
        lambda: checked(SGD, lambda w: w[np.array([0, 2])].sum()),
        lambda: checked(SGD, lambda w: w[np.array([0, 2])].sum(), f32(1, 2, 3))[:1],
        lambda: checked(SGD, lambda w: fnopt.lookup(w, [0, -1]).sum())[:1],
        lambda: checked(SGD, lambda w: jnp.take(w, np.array([0, 2]), mode="clip").sum())[:1],
        lambda: checked(SGD, lambda w: jnp.take(w, np.array([0, 2]), fill_value=0).sum())[:1],
        gives=[0],
    ),
    case(
        "Lower the learning rate",
        lambda: checked(sgd(1e30), lambda w: (w**2).sum(), steps=3),
        lambda: checked(sgd(0.25), lambda w: (w**2).sum(), steps=3),
        gives=W / 8,
    ),
    case(
        "To survive such steps, use skip_nonfinite",
        lambda: checked(adam(1.0), lambda w: (w / 0).sum()),
        lambda: moved(fnopt.skip_nonfinite(adam(1.0)), W, loss=lambda w: (w / 0).sum()),
        gives=W,
    ),
)

test_new_rows = following(
    case(
        "needs key= for an initializer",
        lambda: reset(jax.nn.initializers.zeros),
        lambda: reset(jax.nn.initializers.zeros, key=KEY),
        gives=[[0], [1]],
    ),
    case(
        "Give a number, one row of shape (1,), or a row for each id, padding included: (2, 1)",
        lambda: reset(ones(3, 1), [0, -1]),
        lambda: reset(0, [0, -1]),
        lambda: reset(f32(0), [0, -1]),
        lambda: reset(f32([0], [9]), [0, -1]),
        gives=[[0], [1]],
    ),
    case(
        "Give a number, one row of shape (1,), or an initializer",
        lambda: assigned(ones(2, 1)),
        lambda: assigned(0),
        lambda: assigned(f32(0)),
        lambda: assigned(jax.nn.initializers.zeros, key=KEY),
        gives=[[0], [1]],
    ),
    case("as many rows as its capacity", lambda: reset(0, [2]), lambda: assigned(0), gives=[[0], [1]]),
)

test_states = following(
    case(
        "Use `opt.init(params, keep=state)` to carry over what matches",
        lambda: chain(CLIP, SGD).info(trained(SGD, W)[1]),
        lambda: (opt := chain(CLIP, SGD)).info(opt.init(W, keep=trained(SGD, W)[1]))["step"],
        gives=1,
    ),
    case(
        "or `opt.init(params, keep=state)` to carry over what still matches",
        lambda: moved(sgd(1.0, 0.5), state=trained(sgd(1.0, 0.5), {"a": W})[1]),
        lambda: switched(sgd(1.0, 0.5), sgd(1.0, 0.5)),
        gives={"a": [-0.5, 2], "b": [0, 2]},
    ),
    case(
        "call train_step again with the new one, or use `opt.init(params, keep=state)` with the step's",
        lambda: moved(SGD, state=sgd(3.0).init(TWO)),
        lambda: moved(SGD, state=SGD.init(TWO, keep=sgd(3.0).init(TWO))),
        gives=MOVED,
    ),
    case(
        "Keep the old value, or give the stage another name=",
        lambda: switched(chain(SGD, fnopt.average(0.5)), chain(SGD, fnopt.average(0.9))),
        lambda: switched(chain(SGD, fnopt.average(0.5)), chain(SGD, fnopt.average(0.5))),
        lambda: switched(chain(SGD, fnopt.average(0.5)), chain(SGD, fnopt.average(0.9, name="slow"))),
        gives=MOVED,
    ),
    case(
        "right after a step, when `opt.info(state)['accumulate/calls']` is 0",
        lambda: switched(accumulate(SGD, 2), SGD),
        lambda: switched(accumulate(SGD, 2), SGD, steps=2),
        gives=MOVED,
    ),
    *(
        case(
            f"{cause}. Call `params, state = old_opt.settle(params, state)` first",
            lambda go_on=go_on: go_on(*behind()),
            lambda go_on=go_on: go_on(*LAGGING.settle(*behind())),
            gives=-1.5,
        )
        for cause, go_on in [("cannot take over", taken_over), ("the new ones", with_less_momentum)]
    ),
)

test_costs = following(
    case(
        "Take gradients with train_step or `opt.value_and_grad`",
        lambda: updated(accumulate(SGD, 1, {"*": 1}), W, jax.grad(read)(jnp.array(W))),
        lambda: moved(accumulate(SGD, 1, {"*": 1}), W),
        lambda: updated(opt := accumulate(SGD, 1, {"*": 1}), W, opt.value_and_grad(read)(W, opt.init(W))[1]),
        lambda: updated(accumulate(SGD, 1), W, f32(1, 0)),
        gives=[0, 2],
    ),
    case(
        "Pass max_ids={'': 2}",
        lambda: updated(accumulate(SGD, 1, {"*": 1}), W, Rows([0, 0], [1.0, 1.0], 2)),
        lambda: updated(accumulate(SGD, 1, {"": 2}), W, Rows([0, 0], [1.0, 1.0], 2)),
        gives=[-1, 2],
    ),
    case(
        "Pass max_ids={'E': 1} to keep its rows",
        lambda: is_sparse(accumulate(SGD, 2)),
        lambda: is_sparse(accumulate(SGD, 2, max_ids={"E": 1})),
        lambda: not is_sparse(accumulate(SGD, 2), dense="E"),
        gives=True,
    ),
    case(
        "Store them with shape (8192, 8), name that in max_ids, and reshape it in the loss",
        lambda: on_stack(accumulate(SGD, 2)),
        lambda: on_flat_stack(accumulate(SGD, 2, max_ids={"E": 1})),
        gives=True,
    ),
    case(
        "Store them with shape (8192, 8) and reshape that in the loss",
        lambda: on_stack(fnopt.rowwise_adagrad(1.0)),
        lambda: on_flat_stack(fnopt.rowwise_adagrad(1.0)),
        lambda: not on_stack(fnopt.rowwise_adagrad(1.0), dense="E"),
        gives=True,
    ),
    case(
        "give it other stages with by_path, or accept the cost without this warning by naming it in dense=",
        lambda: is_sparse(fnopt.muon(1.0)),
        lambda: is_sparse(by_path({"E": adam(1.0), "*": fnopt.muon(1.0)})),
        lambda: not is_sparse(fnopt.muon(1.0), dense="E"),
        gives=True,
    ),
    case(
        "call train_step's function outside jit. Or use `exact(..., lag=True)`",
        lambda: in_own_jit(COASTING),
        lambda: is_sparse(COASTING),
        lambda: in_own_jit(LAGGING),
        gives=True,
    ),
    case(
        "or `average(..., lag=True)`",
        lambda: in_own_jit(chain(SGD, fnopt.average(0.5))),
        lambda: in_own_jit(chain(SGD, fnopt.average(0.5, lag=True))),
        gives=True,
    ),
    case("Read it less often", lambda: read_every(1), lambda: read_every(10), gives=-198),
)

test_optax_members = following(
    case(
        "Scale by a positive number, or give each rule its own leaves with by_path",
        lambda: moved(chain(sgd(2.0), optax.scale(-0.5))),
        lambda: moved(chain(sgd(2.0), optax.scale(0.5))),
        lambda: moved(mixed(optax.sgd(1.0), rowwise=True)),
        gives=MOVED,
    ),
    case(
        "Use microbatches=",
        lambda: searched(accumulate(SEARCH, 2)),
        lambda: searched(SEARCH, microbatches=2),
        gives=[0, 0],
    ),
    case(
        "`fnopt.from_optax(tx, rowwise=True)`",
        lambda: is_sparse(from_optax(optax.adamw(1.0))),
        lambda: is_sparse(from_optax(optax.adamw(1.0), rowwise=True)),
        gives=True,
    ),
    case(
        "use fnopt.clip_by_global_norm",
        lambda: is_sparse(chain(optax.clip_by_global_norm(1), adam(1.0))),
        lambda: is_sparse(chain(fnopt.clip_by_global_norm(1), adam(1.0))),
        gives=True,
    ),
    case(
        "and wrap any other Optax member in `fnopt.from_optax(tx, rowwise=True)`",
        lambda: is_sparse(from_optax(optax.chain(optax.clip_by_global_norm(1), optax.adam(1.0)))),
        lambda: is_sparse(chain(CLIP, from_optax(optax.adam(1.0), rowwise=True))),
        gives=True,
    ),
    case(
        "Drop rowwise=True",
        lambda: moved(from_optax(optax.lars(1.0), rowwise=True), W),
        lambda: moved(from_optax(optax.lars(1.0)), W, dense="*"),
        gives=[1 - 0.001 * 5**0.5, 2],
    ),
    *(
        case(
            "Use `fnopt.accumulate(opt, every, max_ids=...)`",
            lambda rowwise=rowwise: is_sparse(from_optax(optax.MultiSteps(optax.sgd(1.0), 2), rowwise)),
            lambda: is_sparse(accumulate(from_optax(optax.sgd(1.0), rowwise=True), 2, max_ids={"E": 1})),
            gives=True,
        )
        for rowwise in (False, True)
    ),
    case(
        "Put 'clip_by_global_norm' first, or drop rowwise=True",
        lambda: moved(chain(from_optax(optax.scale(1.0), rowwise=True), CLIP, SGD), W),
        lambda: moved(chain(CLIP, from_optax(optax.scale(1.0), rowwise=True), SGD), W),
        lambda: moved(chain(from_optax(optax.scale(1.0)), CLIP, SGD), W, dense="*"),
        gives=[0, 2],
    ),
    case(
        "End it with optax.scale_by_learning_rate, or add a rule",
        lambda: moved(chain(optax.trace(0.5)), dense="*"),
        lambda: moved(chain(optax.trace(0.5), optax.scale_by_learning_rate(1.0)), dense="*"),
        lambda: moved(chain(optax.trace(0.5), SGD), dense="*"),
        gives=MOVED,
    ),
    case(
        "Give each its own leaves with by_path. To maximize, negate the loss",
        lambda: moved(chain(optax.sgd(0.5), SGD), dense="*"),
        lambda: moved(mixed(optax.sgd(1.0)), dense="a"),
        gives=MOVED,
    ),
    case(
        "Use scale=, or name a rule with stage=",
        lambda: with_rate(mixed(optax.sgd(1.0), rowwise=True), lr=0.0),
        lambda: with_rate(mixed(optax.sgd(1.0), rowwise=True), scale=0.0)["b"],
        lambda: with_rate(mixed(optax.sgd(1.0), rowwise=True), lr=0.0, stage="sgd")["b"],
        gives=W,
    ),
    case(
        "Give it a schedule, or name a rule with stage=",
        lambda: with_rate(mixed(sam(1.0)), scale=0.5),
        lambda: moved(mixed(sam(lambda step: 0.5)), loss=lambda p: read(p["a"]), steps=2, dense="*")["a"],
        lambda: moved(opt := mixed(sam(1.0)), state=opt.set_lr(opt.init(TWO), scale=0.5, stage="sgd"), dense="a")["b"],
        gives=[0.5, 2],
    ),
    case(
        "run it first and pass its result to `update`",
        lambda: updated(chain(private(), SGD), W, ones(2)),
        lambda: updated(SGD, W, private().update(ones(3, 2), private().init(W))[0]),
        gives=[0, 1],
    ),
    case(
        "Use one of fnopt's rules, or use by_path to give the new leaves a transformation with another name=",
        lambda: (opt := from_optax(optax.adam(0.5))).init(TWO, keep=trained(opt, {"a": W}, dense="*")[1]),
        lambda: switched(adam(0.5), adam(0.5)),
        lambda: moved(
            opt := by_path({"a": optax.adam(0.5), "b": from_optax(optax.adam(0.5), name="late")}),
            state=opt.init(TWO, keep=trained(from_optax(optax.adam(0.5)), {"a": W}, dense="*")[1]),
            dense="*",
        ),
        gives={"a": [0.5, 2], "b": [0.5, 2]},
    ),
)
