import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.drafters import random_drafter
from support.models import LLAMA, MIMO, random_params

from mimo_jax.config.files import load_config
from mimo_jax.errors import UserError
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.config import AttentionConfig, MoEConfig
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.parameters import Precision, check_fits, parameter_shardings, publish, rounding_error
from pallas_kernels.mxfp4 import mxfp4_qdq_reference

QDQ = jax.jit(mxfp4_qdq_reference, static_argnames="max_exponent_span")


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def test_the_released_mtp_layers_parameter_count():
    flash = load_config("flash").model.architecture
    params = init_drafter.eval_shape(DrafterConfig("mtp", block=4), flash, jax.random.key(0))
    assert sum(x.size for x in jax.tree.leaves(params)) == 3 * 329_273_408


def test_the_released_drafters_parameter_count():
    params = init_drafter.eval_shape(
        DrafterConfig(), load_config("flash").model.architecture, jax.random.key(0)
    )
    assert size(params) - params["mask"].size == 1_468_057_152


@pytest.mark.parametrize(
    ("kernels", "mesh", "experts"),
    [("auto", None, 8), ("interpret", MeshConfig(2, 2), 8), ("interpret", MeshConfig(fsdp=4), 6)],
    ids=["twin", "kernel_on_a_mesh", "shards_that_cut_blocks"],
)
def test_publish_rounds_experts_casts_matrices_and_leaves_the_rest(kernels, mesh, experts):
    config = dataclasses.replace(MIMO, width=64, layers=("window_moe",) * 2, moe=MoEConfig(experts, 2, 64))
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

    jax.tree.map_with_path(check, masters, jax.jit(from_storage)(weights), layouts)


def test_the_rounding_error_is_of_the_rounded_matrices_alone():
    masters = random_params(MIMO)
    stacks = [x for path, x in jax.tree.leaves_with_path(masters) if "experts" in jax.tree_util.keystr(path)]
    whole, rounded = (np.concatenate([np.ravel(f(x)) for x in stacks]) for f in (np.asarray, QDQ))
    found = rounding_error(masters, Precision("bfloat16", mxfp4=True), Execution())
    assert found == pytest.approx(np.linalg.norm(rounded - whole) / np.linalg.norm(whole), rel=1e-4)

    drafter = random_drafter(DrafterConfig(layers=1, taps=1), MIMO)
    # Three bits of mantissa: an error of at most 2⁻⁴, and about 0.027 for normal values.
    assert rounding_error(drafter, Precision(mxfp4=True, fp8=True), Execution()) == pytest.approx(
        0.027, abs=0.003
    )


def test_compute_weights_outlive_their_masters():
    """The update donates the masters, while the sampler may still hold the weights."""
    values = random_params(LLAMA)
    masters = jax.device_put(values, may_alias=False)
    weights = publish(masters, Precision("float32"), Execution())
    jax.tree.map(lambda master: master.delete(), masters)
    jax.tree.map(np.testing.assert_array_equal, weights, values)


@pytest.mark.parametrize(
    ("changes", "sizes", "message"),
    [
        (
            {"width": 36},
            {"fsdp": 4, "tensor": 2},
            "mesh.tensor=2 × mesh.fsdp=4 does not divide .* width of 36",
        ),
        ({}, {"tensor": 8}, "mesh.tensor=8 does not divide the model's number of heads of 4"),
        ({"global_attention": AttentionConfig(6, 3, 8, 8, 4)}, {"tensor": 2}, "number of KV heads of 3"),
        ({"global_attention": AttentionConfig(4, 1, 8, 6, 4)}, {"tensor": 4}, "values' width of 6"),
        ({"ffn_width": 63}, {"tensor": 2}, "ffn_width of 63"),
        ({"moe": MoEConfig(6, 2, 32)}, {"expert": 4}, "mesh.expert=4 does not divide .* experts of 6"),
        ({"layers": ("global_dense",)}, {}, "this model has none"),
        ({"moe": MoEConfig(8, 2, 48)}, {}, "multiples of 32"),
    ],
)
def test_shapes_that_rule_out_a_mesh_or_mxfp4_are_refused(changes, sizes, message):
    with pytest.raises(UserError, match=message):
        check_fits(
            dataclasses.replace(MIMO, **changes), Precision(mxfp4=True), make_mesh(MeshConfig(**sizes))
        )
