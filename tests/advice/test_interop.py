import fnopt
from tests.advice.helpers import case, f32, following

W, TX = f32(1, 2), fnopt.to_optax(fnopt.sgd(0.5))

test_optax = following(
    case(
        "call `tx.update(grads, state, params)`",
        lambda: TX.update(W, TX.init(W)),
        lambda: TX.update(W, TX.init(W), W)[0],
        gives=-W / 2,
    ),
)
