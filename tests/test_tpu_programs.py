"""The real TPU compiler compiles whole training and sampling programs for four chips. Nothing runs them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import tpu

from mimo_jax import mesh as mesh_lib
from mimo_jax import optim
from mimo_jax.data import packing
from mimo_jax.model.backbone import Backbone, init_params
from mimo_jax.model.cache import Cursor
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, parameter_shardings, publish
from mimo_jax.rl.entropy_control import ClipConfig, clip_bounds
from mimo_jax.rl.objectives import LOSSES
from mimo_jax.rl.types import CandidateSets, Context, Sample, Segment, Sequence
from mimo_jax.sampling import programs
from mimo_jax.sampling.filters import Filters
from mimo_jax.training.config_files import load_config
from mimo_jax.training.losses import PolicyLoss, policy_examples
from mimo_jax.training.step import Trainer

pytestmark = pytest.mark.oracle

CHIPS, SLOTS, PAGES, TABLE_WIDTH = 4, 8, 64, 16
HEADS = {"heads": 2, "qk_dim": 192, "v_dim": 128, "rope_dim": 64, "value_scale": 0.707}
MODEL = ModelConfig(
    vocab_size=2000,
    width=128,
    ffn_width=128,
    layers=("global_dense", "window_moe", "window_moe", "global_dense", "window_moe"),
    global_attention=AttentionConfig(kv_heads=1, rope_theta=1e7, **HEADS),
    window_attention=AttentionConfig(kv_heads=1, window=129, sinks=True, **HEADS),
    moe=MoEConfig(experts=8, top_k=2, width=128),
)
DRAFTER = DrafterConfig(layers=1, block=4, window=64, taps=2)
PRECISION = Precision("bfloat16", mxfp4=True, mxfp4_exponent_span=11)
WINDOW_KERNELS = {f"window_attention_{name}_kernel" for name in ("forward", "dq", "dkv")}


@pytest.fixture(scope="module")
def execution():
    return Execution(mesh_lib.make_mesh(mesh_lib.MeshConfig(fsdp=CHIPS), tpu.tpu_devices("v5e:2x2")))


def placed(tree, execution, *logical):
    layout = mesh_lib.sharding(execution.mesh, *logical)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x), sharding=layout), tree
    )


def as_parameters(shapes, execution):
    layouts = parameter_shardings(shapes, execution.mesh)
    return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, layouts)


def masters_of(model, execution):
    return as_parameters(init_params.eval_shape(model, jax.random.key(0)), execution)


def published(masters, precision, execution):
    return as_parameters(publish.eval_shape(masters, precision, execution), execution)


def kernels(compiled):
    """The names of the Pallas kernels that a compiled program calls."""
    calls = [line for line in compiled.as_text().splitlines() if '"tpu_custom_call"' in line]
    return {name for line in calls for name in re.findall(r"(\w+)/pallas_call", line)}


def assert_split_four_ways(layouts, shapes):
    """All but the routers and the vectors, which are small."""
    whole = sum(x.size for x in jax.tree.leaves(shapes))
    pieces = jax.tree.map(lambda layout, x: np.prod(layout.shard_shape(x.shape)), layouts, shapes)
    assert sum(jax.tree.leaves(pieces)) < 1.05 * whole / CHIPS


def rl_trainer(model, execution):
    objective = PolicyLoss(Backbone(model, execution), LOSSES["grpo"], temperature=0.8)
    masters, muown = masters_of(model, execution), optim.OPTIMIZERS["muown"]
    return Trainer(objective, masters, muown, optim.OptimizerConfig(), 10, execution.mesh, freeze_router=True)


def compile_accumulate(model, precision, execution, length):
    tokens = np.zeros(2, np.int32)
    routes = np.zeros((4, model.moe_layers, model.moe.top_k), np.int16)
    sets = CandidateSets.from_sizes(tokens, np.ones(2, int))
    completion = Segment(tokens, True, np.zeros(2, np.float32), versions=tokens, candidates=sets)
    rollout = Sequence((Context((Segment(tokens), completion), routes),), "")
    examples = policy_examples([Sample(0, None, "", (rollout,))], np.ones(1), version=0)
    shape = packing.BatchShape(CHIPS, length, length, model.vocab_size, share_prefixes=False)
    batch = next(packing.pack(examples, shape))
    assert batch.routes is not None and batch.candidates is not None

    trainer = rl_trainer(model, execution)
    masters = trainer.abstract_state.masters
    weights, bounds = published(masters, precision, execution), clip_bounds(0, ClipConfig())
    compiled = trainer.accumulate.lower(weights, masters, bounds, placed(batch, execution, "batch")).compile()
    assert kernels(compiled) == WINDOW_KERNELS
    return compiled, masters


def test_publish_rounds_experts_with_the_kernel(execution):
    masters = masters_of(MODEL, execution)
    compiled = publish.lower(masters, PRECISION, execution).compile()
    assert kernels(compiled) == {"mxfp4_qdq"}
    assert_split_four_ways(compiled.output_shardings, masters)


def test_accumulate_with_routes_and_candidate_sets(execution):
    compiled, masters = compile_accumulate(MODEL, PRECISION, execution, 256)
    assert_split_four_ways(compiled.output_shardings[0], masters)
    # The compiler's own count for one chip: a quarter of the weights (2 bytes) and gradients (4 bytes).
    whole = 6 * sum(x.size for x in jax.tree.leaves(masters))
    assert compiled.memory_analysis().argument_size_in_bytes < 1.1 * whole / CHIPS


def test_accumulate_for_the_nano_config(execution):
    config = load_config("nano")
    compile_accumulate(
        config.model.architecture, config.model.precision, execution, config.micro_batch.tokens
    )


def test_apply_with_muown(execution):
    trainer = rl_trainer(MODEL, execution)
    state = trainer.abstract_state
    compiled = trainer.apply.lower(state, state.masters).compile()
    assert_split_four_ways(compiled.output_shardings[0], state)


@pytest.fixture(scope="module")
def spec(execution):
    return programs.Spec(MODEL, execution, stop_tokens=(1, 2), drafter=DRAFTER, block=4)


@pytest.fixture(scope="module")
def weights(execution):
    drafter = as_parameters(init_drafter.eval_shape(DRAFTER, MODEL, jax.random.key(0)), execution)
    masters = (masters_of(MODEL, execution), drafter)
    return programs.Weights(*(published(tree, PRECISION, execution) for tree in masters))


def empty_state(spec, rows):
    pages = jax.eval_shape(lambda: programs.empty_pages(spec, PAGES, jnp.bfloat16))
    rings = jax.eval_shape(lambda: programs.empty_rings(spec, rows, 256, jnp.bfloat16))
    return programs.State(placed(pages, spec.execution), placed(rings, spec.execution, None, "batch"))


integers = functools.partial(np.zeros, dtype=np.int32)


def assert_updates_in_place(compiled, state):
    """The caches come back in the layout, and in the buffers, in which they went in."""
    layouts = jax.tree.leaves(compiled.output_shardings)
    for layout, x in zip(layouts, jax.tree.leaves(state), strict=False):
        assert layout.is_equivalent_to(x.sharding, x.ndim)
    per_chip = sum(np.prod(x.sharding.shard_shape(x.shape)) * 2 for x in jax.tree.leaves(state))
    assert compiled.memory_analysis().alias_size_in_bytes >= per_chip


def test_prefill(spec, weights):
    state, cursor = empty_state(spec, CHIPS), Cursor(integers(CHIPS), integers((CHIPS, TABLE_WIDTH)))
    lowered = programs.prefill.lower(spec, weights, state, integers((CHIPS, 128)), cursor, integers(CHIPS))
    compiled = lowered.compile()
    assert kernels(compiled) == {"window_attention_forward_kernel"}
    assert_updates_in_place(compiled, state)


def test_fork(spec):
    state, prompts = empty_state(spec, SLOTS), empty_state(spec, CHIPS).rings
    compiled = programs.fork.lower(spec, state, prompts, *[integers(SLOTS)] * 3).compile()
    assert_updates_in_place(compiled, state)


def test_decode_with_speculation(spec, weights):
    state, ones = empty_state(spec, SLOTS), np.ones(SLOTS, np.float32)
    slots = programs.Slots(
        anchors=integers(SLOTS),
        cursor=Cursor(integers(SLOTS), integers((SLOTS, TABLE_WIDTH))),
        budgets=integers(SLOTS),
        keys=np.zeros((SLOTS, 2), np.uint32),
        filters=Filters(ones, integers(SLOTS), ones),
    )
    compiled = programs.decode.lower(spec, weights, state, slots, np.int32(1)).compile()
    assert_updates_in_place(compiled, state)
