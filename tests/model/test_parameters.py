import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.models import LLAMA, MIMO, random_params

from mimo_jax.errors import UserError
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.backbone import init_params
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.parameters import Precision, check_fits, parameter_shardings, publish
from pallas_kernels.mxfp4 import mxfp4_qdq_reference


def released(depth, global_depths, width, heads, global_kv_heads, experts):
    kinds = ["global_moe" if d in global_depths else "window_moe" for d in range(1, depth)]
    return ModelConfig(
        vocab_size=152_576,
        width=width,
        ffn_width=16_384,
        layers=("global_dense", *kinds),
        global_attention=AttentionConfig(heads, global_kv_heads, 192, 128, 64),
        window_attention=AttentionConfig(heads, 8, 192, 128, 64, window=129, sinks=True),
        moe=MoEConfig(experts, 8, 2048),
    )


FLASH = released(48, range(5, 48, 6), 4096, 64, 4, 256)
PRO = released(70, (*range(7, 56, 8), 62, 69), 6144, 128, 8, 384)
QDQ = jax.jit(mxfp4_qdq_reference, static_argnames="max_exponent_span")


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("config", "total", "active"),
    [(FLASH, 308_778_780_864, 15_445_936_320), (PRO, 1_021_248_126_336, 41_894_919_552)],
    ids=["flash", "pro"],
)
def test_the_released_models_parameter_counts(config, total, active):
    params = init_params.eval_shape(config, jax.random.key(0))
    experts = size([stack["ffn"].get("experts") for stack in params["layers"].values()])
    assert size(params) == total
    assert total - experts + experts * config.moe.top_k // config.moe.experts == active


def test_the_released_drafters_parameter_count():
    params = init_drafter.eval_shape(DrafterConfig(), FLASH, jax.random.key(0))
    assert size(params) - params["mask"].size == 1_468_057_152


@pytest.mark.parametrize(
    ("kernels", "mesh", "experts"),
    [("auto", None, 8), ("interpret", MeshConfig(2, 2), 8), ("interpret", MeshConfig(fsdp=4), 6)],
    ids=["twin", "kernel_on_a_mesh", "experts_that_the_mesh_does_not_divide"],
)
def test_publish_rounds_experts_casts_matrices_and_leaves_the_rest(kernels, mesh, experts):
    config = dataclasses.replace(MIMO, layers=("window_moe",) * 2, moe=MoEConfig(experts, 2, 64))
    masters, mesh = random_params(config), make_mesh(mesh)
    masters["layers"]["window_moe"]["ffn"]["experts"]["up"][:, :, 0, 0] = 16  # So that the span binds.
    layouts = parameter_shardings(masters, mesh)
    precision = Precision("bfloat16", mxfp4=True, mxfp4_exponent_span=2)
    weights = publish(jax.device_put(masters, layouts), precision, Execution(mesh, kernels))

    def check(path, master, weight, layout):
        names = [key.key for key in path]
        if "experts" in names:
            master = QDQ(master, max_exponent_span=2)
        exact = "router" in names or names[-1] in ("scale", "sinks")
        assert weight.dtype == (jnp.float32 if exact else jnp.bfloat16), names
        np.testing.assert_array_equal(weight, np.asarray(master).astype(weight.dtype))
        assert weight.sharding.is_equivalent_to(layout, weight.ndim)
        assert weight.addressable_shards[0].data.size * (1 if exact else mesh.shape["fsdp"]) == weight.size

    jax.tree.map_with_path(check, masters, from_storage(weights), layouts)


def test_compute_weights_outlive_their_masters():
    """The update donates the masters, while the sampler may still hold the weights."""
    values = random_params(LLAMA)
    masters = jax.tree.map(jnp.array, values)
    weights = publish(masters, Precision("float32"), Execution())
    jax.tree.map(lambda master: master.delete(), masters)
    jax.tree.map(np.testing.assert_array_equal, weights, values)


@pytest.mark.parametrize(
    ("config", "fsdp", "message"),
    [
        (dataclasses.replace(MIMO, width=36), 8, "mesh.fsdp=8 does not divide the model's width of 36"),
        (LLAMA, 1, "this model has none"),
        (dataclasses.replace(MIMO, moe=MoEConfig(8, 2, 48)), 1, "multiples of 32"),
    ],
)
def test_shapes_that_rule_out_a_mesh_or_mxfp4_are_refused(config, fsdp, message):
    with pytest.raises(UserError, match=message):
        check_fits(config, Precision(mxfp4=True), make_mesh(MeshConfig(fsdp=fsdp)))
