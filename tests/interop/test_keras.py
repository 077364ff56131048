"""Keras's `fit` after `compile_keras`, against Optax and against Keras's own optimizers."""

import subprocess
import sys

import jax
import keras
import numpy as np
import optax
import pytest
from keras import callbacks, layers

import fnopt
from fnopt.interop import compile_keras
from tests.optim.helpers import assert_close, assert_same_bits

ROWS, WIDTH, BATCH = 8192, 8, 16
_rng = np.random.default_rng(0)
X = _rng.integers(0, 40, (5 * BATCH, 2), np.int32)
Y, WEIGHTS = _rng.normal(size=(len(X), 1)).astype("f"), _rng.random(len(X), "f")
FIT = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
COMPILE = {"loss": "mse", "metrics": ["mae"], "weighted_metrics": ["mse"]}


def make_model(names=("users", "items"), constraint=None):
    keras.utils.set_random_seed(0)
    ids = keras.Input((2,), dtype="int32")
    x = [layers.Embedding(ROWS, WIDTH, name=name)(ids[:, i]) for i, name in enumerate(names)]
    x.append(layers.Embedding(50, WIDTH, name="frozen", trainable=False)(ids[:, 1]))
    x = layers.Dropout(0.2, seed=1)(layers.BatchNormalization(name="norm")(layers.Concatenate()(x)))
    return keras.Model(ids, layers.Dense(1, kernel_regularizer="l2", kernel_constraint=constraint, name="out")(x))


def exact_model(lag=False, **options):
    model = make_model(**options)
    compile_keras(
        model, fnopt.exact(fnopt.adamw(0.01, eps=1e-4, weight_decay=0.1), lag=lag), sparse="*s/embeddings", **COMPILE
    )
    return model


@pytest.fixture(scope="module")
def dense():
    """The weights after each step of two epochs under Optax."""
    model, tx = make_model(), optax.adamw(0.01, eps=1e-4, weight_decay=0.1)

    def loss(trainable, others, x, y):
        predicted, others, penalties = model.stateless_call(trainable, others, x, training=True, return_losses=True)
        return ((predicted - y) ** 2).mean() + sum(penalties), others

    @jax.jit
    def step(trainable, others, state, x, y):
        grads, others = jax.grad(loss, has_aux=True)(trainable, others, x, y)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), others, state

    variables = model.trainable_variables, model.non_trainable_variables
    trainable, others = ([variable.value for variable in own] for own in variables)
    state, found = tx.init(trainable), []
    for x, y in list(zip(np.split(X, 5), np.split(Y, 5))) * 2:
        trainable, others, state = step(trainable, others, state, x, y)
        for variable, value in zip([*variables[0], *variables[1]], trainable + others):
            variable.assign(value)
        found.append(model.get_weights())
    return found


def test_exact_has_the_numbers_of_optax_whenever_it_is_read(dense):
    class Reader(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 2:
                assert_close(self.model.get_weights(), dense[2])
                seen.append(int(self.model.optimizer.iterations))

    model, seen = exact_model(lag=True), []
    model.fit(X, Y, callbacks=[Reader()], validation_data=(X, Y), **FIT)
    assert seen == [3]
    model.train_on_batch(X[:BATCH], Y[:BATCH])
    assert_close(model.get_weights(), dense[5])
    model.fit(X[BATCH:], Y[BATCH:], **FIT)
    reference = make_model()
    reference.set_weights(dense[-1])
    assert_close(model.predict(X, verbose=0), reference(X))
    assert_close(model.get_weights(), dense[-1])


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_metrics_rates_and_constraints_are_those_of_keras(steps_per_execution):
    def history(model):
        watchers = [
            callbacks.LearningRateScheduler(lambda epoch, rate: [0.0, 0.05, rate, rate][epoch]),
            callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=9, cooldown=0),
            callbacks.EarlyStopping("loss", min_delta=9, patience=2, restore_best_weights=True, start_from_epoch=1),
        ]
        found = model.fit(X[3:], Y[3:], sample_weight=WEIGHTS[3:], epochs=9, callbacks=watchers, **options).history
        return jax.tree.map(float, (found, model.evaluate(X, Y, verbose=0))), model.get_weights()

    options = FIT | {"validation_data": (X[:32], Y[:32])}
    ours, theirs = (make_model(constraint=keras.constraints.NonNeg()) for _ in range(2))
    compile_keras(ours, fnopt.exact(fnopt.sgd(0.1)), steps_per_execution=steps_per_execution, **COMPILE)
    theirs.compile(keras.optimizers.SGD(0.1), **COMPILE)
    assert_close(history(ours), history(theirs), 1e-4)


def test_a_run_resumes_from_each_kind_of_file(dense, tmp_path):
    whole, weights = tmp_path / "model.keras", tmp_path / "model.weights.h5"
    savers = [callbacks.ModelCheckpoint(whole), callbacks.ModelCheckpoint(weights, save_weights_only=True)]
    model = exact_model()
    model.fit(X, Y, callbacks=savers, **FIT)

    loaded = keras.saving.load_model(whole)
    assert_close(loaded.evaluate(X, Y, verbose=0), model.evaluate(X, Y, verbose=0))
    with pytest.raises(ValueError, match=r"compile_keras.*load_weights"):
        loaded.fit(X, Y, **FIT)
    assert_close(loaded.get_weights(), dense[4])
    compile_keras(loaded, fnopt.exact(fnopt.adamw(0.01, eps=1e-4, weight_decay=0.1)), **COMPILE)
    for resumed, file in (loaded, whole), (exact_model(names=("as", "zs")), weights):  # These sort the other way.
        resumed.load_weights(file)
        resumed.layers[-2].seed_generator.state.assign(model.layers[-2].seed_generator.state)  # Keras does not save it.
        resumed.fit(X, Y, **FIT)
        assert_close(resumed.get_weights(), dense[-1])


def test_backup_and_restore_goes_on_after_a_crash(tmp_path):
    def fit(crash_at):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2,), dtype="int32"), layers.Embedding(ROWS, WIDTH), layers.Dense(1)])
        compile_keras(model, fnopt.exact(fnopt.adam(0.01)), loss="mse")
        crash = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - crash_at))
        history = model.fit(
            X, X[..., None] / 9, epochs=3, callbacks=[callbacks.BackupAndRestore(tmp_path), crash], **FIT
        )
        return history.epoch, model.get_weights()

    expected = fit(crash_at=-1)[1]
    with pytest.raises(ZeroDivisionError):
        fit(crash_at=2)
    epochs, found = fit(crash_at=-1)
    assert epochs == [2]
    assert_close(found, expected)


def test_a_file_opens_without_fnopt(tmp_path):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    compile_keras(model, fnopt.sgd(0.25), loss="mse")
    model.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
    model.save(tmp_path / "model.keras")
    code = "import keras, numpy as np; print(keras.saving.load_model('model.keras').test_on_batch(*np.ones((2, 1, 1))))"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout == "1.0\n"


def test_a_lazy_step_is_in_place_on_its_rows_and_an_id_past_the_end_trains_nothing():
    model = make_model()
    compile_keras(model, fnopt.by_path({"users/*": fnopt.adamw(0.1), "*": fnopt.sgd(0.02)}), loss="mse")
    start, table = model.get_weights(), model.get_layer("users").embeddings
    for bad in [ROWS, 0], [0, 50]:
        model.train_on_batch(np.array([bad, [1, 1]], np.int32), Y[:2])
        assert_same_bits(model.get_weights(), start)
    with pytest.raises(IndexError, match="id 8192 of 'users/embeddings'"):
        model.optimizer.opt.check(model.optimizer.get_state()[1])
    address, before, frozen = (
        table.value.unsafe_buffer_pointer(),
        table.numpy(),
        model.get_layer("frozen").embeddings.value,
    )
    model.train_on_batch(np.array([[3, 0], [7, 1]], np.int32), Y[:2])
    assert np.flatnonzero((table.numpy() != before).any(1)).tolist() == [3, 7]
    assert table.value.unsafe_buffer_pointer() == address and model.get_layer("frozen").embeddings.value is frozen

    optimizer = model.optimizer
    optimizer.learning_rate.assign(optimizer.learning_rate / 2)
    optimizer.set_state(*optimizer.opt.reset_rows(*optimizer.get_state(), "users/embeddings", [3], 9.0))
    info = optimizer.opt.info(optimizer.get_state()[1])
    assert_close((info["adamw/lr"], info["sgd/lr"], table.numpy()[3]), (0.05, 0.01, 9))


def test_layers_with_one_name_get_their_own_paths():
    def tower():
        ids = keras.Input((), dtype="int32")
        return keras.Model(ids, layers.Embedding(3, 1, embeddings_initializer="zeros", name="table")(ids))

    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, tower()(ids) + tower()(ids))
    compile_keras(model, fnopt.by_path({"table/*": fnopt.sgd(0.5), "table#2/*": fnopt.sgd(1.0)}), loss="mse")
    model.train_on_batch(np.array([1]), np.ones((1, 1)))
    assert [weight[1, 0] for weight in model.get_weights()] == [1, 2]


def test_a_subclassed_model_is_built_by_fit_and_a_constraint_on_its_table_is_warned_of():
    class Model(keras.Model):
        def __init__(self, constraint):
            super().__init__()
            self.table = layers.Embedding(ROWS, WIDTH, "zeros", embeddings_constraint=constraint)

        def call(self, batch):
            return self.table(batch["ids"])[:, 0]

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return (y_pred * x["sign"]).sum()

    batch = {"ids": np.int32([0, 1]), "sign": np.float32([1, -1])}
    compile_keras(model := Model("non_neg"), fnopt.sgd(1.0))
    with pytest.warns(UserWarning, match="costs the whole table because of its Keras constraint"):
        model.fit(batch, verbose=0)
    assert model.get_weights()[0][:3, 0].tolist() == [0, 1, 0]
    compile_keras(model := Model(None), fnopt.chain(fnopt.sgd(1.0), fnopt.max_norm(0.5)))
    model.fit(batch, verbose=0)
    assert_close(model.get_weights()[0][:3, 0], np.array([-0.5, 0.5, 0]))


def test_an_optax_members_random_key_is_saved(tmp_path):
    model, data = keras.Sequential([keras.Input((1,)), layers.Dense(1)]), np.ones((2, 1, 1), "f")
    compile_keras(model, optax.noisy_sgd(0.1, key=jax.random.key(0)), loss="mse")
    model.train_on_batch(*data)
    model.save_weights(tmp_path / "model.weights.h5")
    expected = [model.train_on_batch(*data) for _ in range(2)]
    model.load_weights(tmp_path / "model.weights.h5")
    assert [model.train_on_batch(*data) for _ in range(2)] == expected


def test_weights_from_a_run_at_another_rate_go_on_at_the_new_one(tmp_path):
    def compiled(rate):
        model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(ROWS, WIDTH, "zeros")])
        compile_keras(model, fnopt.exact(fnopt.sgd(rate, momentum=0.5)), loss=lambda _, y: y.sum())
        return model

    first, second = compiled(1.0), compiled(0.25)
    assert float(second.optimizer.learning_rate) == 0.25
    second.save_weights(tmp_path / "start.weights.h5")
    first.load_weights(tmp_path / "start.weights.h5")
    first.train_on_batch(np.int32([0]), Y[:1])
    first.save_weights(tmp_path / "model.weights.h5")
    second.load_weights(tmp_path / "model.weights.h5")
    second.train_on_batch(np.int32([1]), Y[:1])
    assert_close(second.get_weights()[0][:2, 0], np.array([-1.125, -0.25]))


def test_a_loop_of_ones_own_is_sent_to_train_step():
    model, opt = keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "ones")]), fnopt.sgd(0.5)
    compile_keras(model, opt)
    with pytest.raises(TypeError, match=r"fnopt\.train_step on a loss that calls `model\.stateless_call`"):
        model.optimizer.apply(model.get_weights(), model.trainable_variables)
    step = fnopt.train_step(lambda weights: model.stateless_call(weights, [], np.ones((1, 1)))[0].sum(), opt)
    assert step(model.get_weights(), opt.init(model.get_weights()))[0][0].item() == 0.5


def test_mixed_float16_scales_the_loss():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros", dtype="mixed_float16")])
    model.dtype_policy = "mixed_float16"
    compile_keras(model, fnopt.sgd(1.0), loss=lambda _, y: 2.0**-30 * y)
    model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
    assert model.get_weights()[0].item() == -(2.0**-30)


def test_slots_follow_a_table_under_model_parallel(dense):
    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"], jax.devices()[:4])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["^users/embeddings"] = ("model", None)
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model = exact_model()
        model.fit(X, Y, **FIT)
        assert model.optimizer.get_state()[1].slots["adamw"]["users/embeddings"]["mu"].sharding.spec[0] == "model"
    assert_close(model.get_weights(), dense[4])


def test_errors_say_what_to_do_and_lose_no_weight():
    class Custom(keras.Model):
        def train_step(self, state, data):
            return super().train_step(state, data)

    with pytest.raises(TypeError, match="overrides train_step"):
        compile_keras(Custom(), fnopt.sgd(0.1))
    table = layers.Embedding(ROWS, WIDTH, embeddings_regularizer="l2", name="table")
    model = keras.Sequential([keras.Input((), dtype="int32"), table], name="net")
    start, data = model.get_weights(), (X[:, 0], np.ones((len(X), WIDTH)))
    compile_keras(model, optax.sgd(0.1), loss="mse", sparse="*")
    with pytest.raises(ValueError, match="'net/table/embeddings', but its gradient is dense"):
        model.fit(*data, **FIT)
    assert_same_bits(model.get_weights(), start)
    with pytest.raises(ValueError, match="an Optax rule hides"):
        model.optimizer.learning_rate = 0.2
    table.trainable = False
    with pytest.raises(ValueError, match="Call compile_keras again"):
        model.fit(*data, **FIT)
    table.trainable = True
    model.compile("sgd", "mse")
    model.fit(*data, **FIT)
    assert int(model.optimizer.iterations) == 5
