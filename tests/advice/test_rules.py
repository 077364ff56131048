import jax.numpy as jnp
import numpy as np
import optax

import fnopt
from fnopt import by_path, chain, exact, sgd
from tests.advice.helpers import abstract, case, f32, following, is_sparse, ones, trained

W = f32(1, 2)


def moved(opt, params=W, **options):
    return trained(opt, params, **options)[0]


def scaled_by_position(param, grad, factor, *, lr):
    return param - lr * grad


def scaled_by_keyword(param, grad, *, lr, factor=2):
    return param - lr * factor * grad


def normalized(axis, **options):
    def rule(param, grad, *, lr):
        return param - lr * grad / jnp.maximum(abs(grad).sum(axis, keepdims=True), 1)

    return fnopt.rule(**options)(rule)(1.0)


def with_shared_slot(**options):
    @fnopt.rule(init=lambda param, values: {"total": jnp.zeros(3)}, **options)
    def rule(param, grad, total, *, lr):
        return param - lr * grad, total

    return rule(1.0)


def with_axes(numbers):
    return moved(
        fnopt.muon(1.0, nesterov=False, muon_weight_dimension_numbers={"w": numbers}), {"w": ones(1, 1)}, dense="*"
    )["w"][0, 0]


@fnopt.gradient_stage
def times(param, grad, *, factor):
    return factor * grad


test_built_in = following(
    case(
        "Give an optax.contrib.MuonDimensionNumbers that names different axes of it, or None for AdamW",
        lambda: with_axes(optax.contrib.MuonDimensionNumbers(0, 0)),
        lambda: with_axes(optax.contrib.MuonDimensionNumbers(0, 1)) < 0.5,
        lambda: abs(with_axes(None)) < 1e-4,
        gives=True,
    ),
    case(
        "such as momentum=0.9",
        lambda: sgd(1.0, nesterov=True),
        lambda: moved(sgd(1.0, nesterov=True, momentum=0.9)),
        gives=[-0.9, 2],
    ),
    case(
        "two names for one rate. Pass one",
        lambda: sgd(1.0, learning_rate=1.0),
        lambda: moved(sgd(learning_rate=1.0)),
        gives=[0, 2],
    ),
    case(
        "Use jnp.bfloat16 for 16 bits",
        lambda: sgd(1.0, 0.5, slot_dtype=jnp.float16),
        lambda: moved(sgd(1.0, 0.5, slot_dtype=jnp.bfloat16), steps=2),
        gives=[-1.5, 2],
    ),
    case(
        "`by_path({'*table': chain(rule, unit_norm()), '*': rule})`",
        lambda: moved(chain(sgd(0.0), fnopt.unit_norm()), {"table": f32([3, 4]), "b": W}),
        lambda: moved(
            by_path({"*table": chain(sgd(0.0), fnopt.unit_norm()), "*": sgd(0.0)}), {"table": f32([3, 4]), "b": W}
        ),
        gives={"table": [[0.6, 0.8]], "b": W},
    ),
)

test_closed_forms = following(
    case(
        "fnopt.adamw has one",
        lambda: is_sparse(exact(fnopt.muon(1.0)), abstract(2**16)),
        lambda: is_sparse(exact(fnopt.adamw(1.0)), abstract(2**16)),
        gives=True,
    ),
    case(
        "leave it outside `exact`",
        lambda: is_sparse(exact(chain(sgd(1.0), fnopt.max_norm(1.0)))),
        lambda: is_sparse(chain(exact(sgd(1.0)), fnopt.max_norm(1.0))),
        gives=True,
    ),
    case(
        "fnopt.weight_decay has one",
        lambda: is_sparse(exact(fnopt.adadelta(1.0, weight_decay=0.1))),
        lambda: is_sparse(exact(chain(fnopt.adadelta(1.0), fnopt.weight_decay(0.1)))),
        gives=True,
    ),
    case(
        "outside `exact` it acts on the touched rows alone",
        lambda: is_sparse(exact(chain(times(factor=2), sgd(1.0)))),
        lambda: is_sparse(chain(times(factor=2), exact(sgd(1.0)))),
        gives=True,
    ),
)

test_your_own = following(
    case(
        "hyperparameters come after a `*`",
        lambda: moved(fnopt.rule(scaled_by_position)(1.0)),
        lambda: moved(fnopt.rule(scaled_by_keyword)(1.0)),
        gives=[-1, 2],
    ),
    case(
        "`(param, grad, *slots, *, ...)`, with its hyperparameters after the `*`",
        lambda: fnopt.gradient_stage(lambda grad, *, factor=2: factor * grad),
        lambda: moved(chain(times(factor=2), sgd(1.0))),
        gives=[-1, 2],
    ),
    case("as in times(factor=", lambda: times(2), lambda: moved(chain(times(factor=2), sgd(1.0))), gives=[-1, 2]),
    case(
        "@fnopt.rule(span=...): 'row' if it couples only the entries of a row",
        lambda: moved(normalized(-1, span="element"), ones(2, 2)),
        lambda: moved(normalized(-1, span="row"), ones(2, 2)),
        gives=[[0.5, 0.5], [1, 1]],
    ),
    case(
        "@fnopt.rule(span=...): 'leaf'",
        lambda: moved(normalized(None, span="row"), ones(2, 2)),
        lambda: moved(normalized(None, span="leaf"), ones(2, 2), dense="*"),
        gives=[[0.5, 0.5], [1, 1]],
    ),
    case(
        "Declare span='leaf' for a slot that rows share",
        lambda: moved(with_shared_slot()),
        lambda: moved(with_shared_slot(span="leaf"), dense="*"),
        gives=np.array([0, 2]),
    ),
)
