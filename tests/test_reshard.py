import functools

import jax
import numpy as np
import pytest

from mimo_jax import mesh as mesh_lib
from mimo_jax.mesh import AXES, MeshConfig, SamplerMeshConfig, make_mesh, sampler_mesh
from mimo_jax.reshard import reshard
from mimo_jax.training.planning import hlo

ARRAYS = {
    ("layers", "experts", "embed", "mlp"): (3, 8, 64, 8),
    ("layers", "heads", "embed"): (5, 8, 16),
    ("vocab", "table_width"): (67, 8),
}


def random_sizes(rng):
    return {axis: 2**count for axis, count in zip(AXES, rng.multinomial(3, [0.2] * 5).tolist(), strict=True)}


@pytest.mark.parametrize("seed", range(8))
def test_an_array_arrives_whole_and_no_device_holds_much_more_than_a_shard(seed):
    rng = np.random.default_rng(seed)
    source = make_mesh(MeshConfig(**random_sizes(rng)))
    target = sampler_mesh(SamplerMeshConfig(**random_sizes(rng)), source)
    arrays = [rng.integers(256, size=shape, dtype=np.uint8) for shape in ARRAYS.values()]
    placed = [
        jax.device_put(x, mesh_lib.sharding(source, *axes)) for x, axes in zip(arrays, ARRAYS, strict=True)
    ]

    @functools.partial(jax.jit, out_shardings=[mesh_lib.sharding(target, *axes) for axes in ARRAYS])
    def move(arrays):
        return [reshard(x, axes, source, target) for x, axes in zip(arrays, ARRAYS, strict=True)]

    compiled = move.lower(placed).compile()
    moved = compiled(placed)
    jax.tree.map(np.testing.assert_array_equal, moved, arrays)
    largest = max(sum(shape.bytes for shape in c.results) for c in hlo.collectives(compiled.as_text()))
    assert largest <= 1.35 * moved[0].addressable_shards[0].data.nbytes
