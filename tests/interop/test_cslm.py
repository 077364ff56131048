import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt import ops

DATA = Path(__file__).parents[1] / "data" / "cslm"
CASES = {case["name"]: case for case in json.loads((DATA / "table.json").read_text())["cases"]}


def replay(case, opt, slot_coefficients):
    """CSLM is handed `grad_out`, which is minus the gradient of the outputs."""

    def loss_fn(tables, ids, grad_out):
        slots = [
            fnopt.lookup(tables[table], ids[:, slot], grad_scale=slot_coefficients[slot])
            for slot, table in enumerate(case["slot_table"])
        ]
        output = jnp.concatenate(slots, axis=-1)
        return -jnp.sum(output * grad_out), output

    tables = [jnp.array(table) for table in case["tables"]]
    assert fnopt.size(tables) == case["n_params"]
    step, state = fnopt.train_step(loss_fn, opt, has_aux=True, sparse="*"), opt.init(tables)
    for recorded in case["steps"]:
        batch = np.array(recorded["ids"]), np.float32(recorded["grad_out"])
        tables, state, (_, output) = step(tables, opt.set_lr(state, recorded["lrate"]), *batch)
        np.testing.assert_allclose(output, recorded["output"], atol=1e-6)
        np.testing.assert_allclose(tables, recorded["tables_after"], atol=1e-6)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_table_trains_as_in_cslm(case):
    opt = fnopt.presets.cslm(1.0, case["bsize"])
    replay(case, opt if case["update"] else fnopt.freeze(opt, "*"), case["slot_lr_coeff"])


def test_one_coefficient_for_all_slots_can_be_the_presets():
    case = CASES["lr_coeff"]
    replay(case, fnopt.presets.cslm(1.0, case["bsize"], lr_coeff=case["slot_lr_coeff"][0]), [None])


def test_a_loaded_language_model_gives_cslms_probabilities():
    expected = json.loads((DATA / "language_model.expected.json").read_text())
    params = fnopt.load(DATA / "language_model.mach")
    hidden, output = (jnp.column_stack([params[f"{n}/bias"], params[f"{n}/weights"].T]) for n in (1, 2))
    context = fnopt.lookup(params["0/0/table"], expected["ids"]).reshape(5, -1)
    probabilities = ops.softmax(output, ops.full1(hidden, context, ops.tanh))
    np.testing.assert_allclose(probabilities, expected["output"], atol=1e-6)
    assert fnopt.size(params) == expected["n_params"]


def test_a_step_makes_nothing_as_large_as_the_table():
    opt, table = fnopt.presets.cslm(0.1, 8), jnp.zeros((100_000, 8))
    step = fnopt.train_step(lambda table, ids: jnp.sum(fnopt.lookup(table, ids) ** 2), opt)
    compiled = step.lower(table, opt.init(table), jax.ShapeDtypeStruct((8, 3), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 100


@pytest.mark.parametrize("wrong", [{"batch_size": 0}, {"lr_coeff": -1}])
def test_hyperparameters_are_checked(wrong):
    with pytest.raises(ValueError, match=f"cslm needs {next(iter(wrong))}"):
        fnopt.presets.cslm(**{"lr": 0.1, "batch_size": 4} | wrong)
