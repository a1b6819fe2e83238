import jax
import jax.numpy as jnp
import numpy as np

from mimo_jax.mesh import MeshConfig, make_mesh, partition_spec
from mimo_jax.model import context
from mimo_jax.model.execution import Execution


def test_every_shard_attends_to_as_many_keys_and_gets_its_own_results_back():
    """Balance changes no loss, so only this shows whether there is any."""
    execution, spec = Execution(make_mesh(MeshConfig(context=8))), partition_spec(None, "sequence")

    def attend(keys_seen):
        return jnp.stack([keys_seen, jnp.full_like(keys_seen, keys_seen.sum())], axis=-1)

    run = execution.per_device(lambda x: context.balanced(attend, x, execution), (spec,), spec)
    keys_seen = np.arange(1, 33)[None]
    results, work = np.moveaxis(jax.jit(run)(keys_seen), -1, 0)
    np.testing.assert_array_equal(results, keys_seen)
    np.testing.assert_array_equal(work, keys_seen.sum() // 8)
