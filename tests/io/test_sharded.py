import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fnopt
from tests.io.helpers import assert_same

TABLE = np.arange(64 * 16, dtype=np.float32).reshape(64, 16)

PROCESS = """
import sys, jax, numpy as np, fnopt
address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(jax.devices(), ("x",))
like = {"E": jax.ShapeDtypeStruct((64, 16), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))}
params = fnopt.load(folder + "/whole", like=like)
print("first", params["E"].addressable_data(0).tolist()[0][0])
try:
    fnopt.save(folder + "/sharded", params)
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("axis", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("mmap", [False, True])
def test_arrays_land_on_the_shardings_of_like(tmp_path, axis, mmap):
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(axis, axis))
    values = {"E": TABLE, "keys": jax.random.split(jax.random.key(0), 4)}
    fnopt.save(tmp_path / "run", jax.device_put(values, jax.NamedSharding(mesh, jax.P("y"))))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), values)
    for like in (shapes, jax.device_put(values, sharding)):
        loaded = fnopt.load(tmp_path / "run", like=like, mmap=mmap)
        assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in loaded.values())
        assert_same(loaded, values)


def test_sharded_arrays_do_not_borrow_the_file(tmp_path):
    path = tmp_path / "run"
    fnopt.save(path, TABLE)
    like = jax.device_put(TABLE, jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x")))
    loaded = fnopt.load(path, like=like)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(loaded, TABLE)


def test_shapes_from_eval_shape_under_a_mesh(tmp_path):
    fnopt.save(tmp_path / "run", TABLE)
    with jax.set_mesh(jax.make_mesh((8,), ("x",), axis_types=(AxisType.Explicit,))):
        like = jax.eval_shape(lambda: jnp.zeros((64, 16), out_sharding=jax.P("x")))
        assert fnopt.load(tmp_path / "run", like=like).addressable_data(0).shape == (8, 16)


def test_an_array_that_was_free_to_move_stays_free(tmp_path):
    fnopt.save(tmp_path / "run", TABLE)
    assert not fnopt.load(tmp_path / "run", like=jnp.asarray(TABLE)).committed


def test_two_processes_load_their_shards_and_are_sent_to_orbax_for_saving(tmp_path):
    fnopt.save(tmp_path / "whole", {"E": TABLE})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    commands = [[sys.executable, "-c", PROCESS, address, rank, tmp_path] for rank in "01"]
    processes = [subprocess.Popen(c, stdout=subprocess.PIPE, text=True, env=environment) for c in commands]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output, first in zip(outputs, (0, 512)):
        assert f"first {first}.0" in output
        assert "'E' is sharded over several processes" in output and "Orbax" in output
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]
