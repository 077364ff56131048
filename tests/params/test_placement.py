import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fnopt import Collection, Params, global_norm, shard, summary


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((4, 2), ("rows", "cols"), axis_types=(request.param,) * 2)


@pytest.fixture
def params():
    table = np.arange(32, dtype=np.float32).reshape(8, 4)
    return Params({"a/table": jnp.asarray(table), "b/table": table, "bias": jnp.ones(3)})


def test_the_first_match_wins_and_the_rest_is_replicated(params, mesh):
    placed = shard(params, mesh, {"b/*": P(None, "cols"), "*table": P("rows")})
    assert [x.sharding for x in placed.values()] == [
        NamedSharding(mesh, spec) for spec in (P("rows"), P(None, "cols"), P())
    ]
    assert placed == params


def test_the_original_outlives_its_shards(params, mesh):
    jax.jit(lambda x: -x, donate_argnums=0)(shard(params, mesh, {})["bias"])
    assert params["bias"].tolist() == [1, 1, 1]


def test_descriptions_tracers_and_static_leaves(mesh):
    rows = NamedSharding(mesh, P("rows"))
    tree = shard({"w": jax.ShapeDtypeStruct((8,), "float32"), "f": abs}, mesh, {"*": P("rows")})
    assert (tree["w"].sharding, tree["f"]) == (rows, abs)
    with jax.set_mesh(mesh):
        assert jax.jit(lambda: shard(jnp.arange(8), mesh, {"*": P("rows")}))().sharding == rows


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"w": P("rows")}, "'w' has 10 rows, .* 4 equal shards. Pad it to 12 rows"),
        ({"w": P(("rows", "cols"))}, "Pad it to 16 rows"),
        ({"w": P(None, "cols")}, "Pad it to 4 entries along axis 1"),
        ({"w": P("data")}, "the mesh has the axes 'rows', 'cols'"),
        ({"w": P(None, None, "rows")}, "too few axes"),
        ({"w": "rows"}, "needs a PartitionSpec"),
        ({"v": P()}, "matches no path"),
        (P("rows"), "maps patterns to specs"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(mesh, specs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shard({"w": np.ones((10, 3))}, mesh, specs)


def test_editing_and_measuring_keep_the_shards(params, mesh):
    placed = shard(params, mesh, {"*table": P("rows", "cols")})
    for edit in (
        lambda p: p.set_rows("a/table", [7, 0], np.ones((2, 4))),
        lambda p: p.set("a/table", np.ones((8, 4))).set("b/table", 2),
        lambda p: p.copy_from({"a/table": jnp.ones((8, 4))}),
    ):
        assert edit(placed) == edit(params)
        assert [x.sharding for x in edit(placed).values()] == [x.sharding for x in placed.values()]
    assert summary(placed) == summary(params)
    assert global_norm(placed) == global_norm(params)


def declare(sharding):
    model = Collection(0)
    model.add_table("drawn", 8, 4, jax.nn.initializers.normal(0.3), sharding=sharding)
    model.add_table("given", 8, 4, np.arange(32.0).reshape(8, 4), sharding=sharding)
    model.add("constant", (8, 4), 2, sharding=sharding)
    return model


def test_a_collection_creates_the_same_values_in_shards(mesh):
    sharding = NamedSharding(mesh, P("rows", "cols"))
    params = declare(sharding).build()
    assert all(leaf.sharding == sharding for leaf in params.values())
    assert params == declare(None).build()
    with pytest.raises(ValueError, match="Pad it to 12 rows"):
        Collection(0).add_table("table", 9, 4, sharding=sharding)


def test_no_device_ever_holds_the_whole_table(mesh, monkeypatch):
    peaks, jit = [], jax.jit

    def measuring_jit(function, **options):
        def run(*args):
            compiled = jit(function, **options).lower(*args).compile()
            memory = compiled.memory_analysis()
            peaks.append(memory.temp_size_in_bytes + memory.output_size_in_bytes)
            return compiled(*args)

        return run

    model = Collection(0)
    model.add_table("table", 8000, 16, sharding=NamedSharding(mesh, P(("rows", "cols"))))
    monkeypatch.setattr(jax, "jit", measuring_jit)
    with jax.set_mesh(mesh):
        table = model.build()["table"]
    assert len(peaks) == 1
    assert peaks[0] < 0.6 * table.nbytes


WORKER = """
import sys, jax, numpy as np, fnopt
jax.config.update("jax_num_cpu_devices", 2)
address = sys.argv[1]
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
values = np.arange(16, dtype=np.float32).reshape(8, 2)
mesh = jax.make_mesh((4,), ("rows",))
placed = fnopt.shard({"host": values, "device": jax.numpy.asarray(values)}, mesh, {"*": jax.P("rows")})
model = fnopt.Collection(0)
model.add_table("drawn", 8, 2, lambda *_: values + 0, sharding=placed["host"].sharding)
model.add_table("given", 8, 2, values, sharding=placed["host"].sharding)
for table in [*placed.values(), *model.build().values(), fnopt.shard(placed, mesh, {})["host"]]:
    assert not table.is_fully_addressable
    assert all((part.data == values[part.index]).all() for part in table.addressable_shards)
print(fnopt.summary(placed)["host"].max)
"""


def test_two_processes_each_place_their_own_shards():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", WORKER, address, str(rank)] for rank in range(2)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        assert [worker.communicate(timeout=120)[0].split()[-1:] for worker in workers] == [["15.0"]] * 2
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
