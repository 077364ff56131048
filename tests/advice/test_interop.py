import collections

import jax

import fnopt
from tests.advice.helpers import case, f32, following

W, TX = f32(1, 2), fnopt.to_optax(fnopt.sgd(0.5))


def serialized(tree):
    data = jax.export.export(jax.jit(lambda packed: packed["w"]))(packed := fnopt.pack(tree)).serialize()
    return jax.export.deserialize(data).call(packed)


test_export = following(
    case(
        "Pack its arrays as a dict",
        lambda: serialized(collections.namedtuple("Layer", "w")(W)),
        lambda: serialized({"w": W}),
        gives=W,
    ),
)

test_optax = following(
    case(
        "call `tx.update(grads, state, params)`",
        lambda: TX.update(W, TX.init(W)),
        lambda: TX.update(W, TX.init(W), W)[0],
        gives=-W / 2,
    ),
)
