"""The real TPU compiler compiles whole training and sampling programs. Nothing runs them."""

import functools
import math

import jax
import numpy as np
import pytest
from support import tpu
from support.kernel_cases import LOSS, MEGABLOX, SPAN, WINDOW
from support.programs import rl_programs, traced_accumulate

from mimo_jax.config.files import load_config
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.parameters import publish
from mimo_jax.sampling.replica import Replica
from mimo_jax.training.planning import hlo
from pallas_kernels.splash import splash_attention

pytestmark = pytest.mark.tpu

# Flash's two kinds of attention, with their real keys and values. All else is small, to compile sooner.
SHORT_FLASH = {
    "model.architecture.width": 2048,
    "model.architecture.global_attention.heads": 4,
    "model.architecture.window_attention.heads": 8,
    "model.architecture.moe.width": 128,
    "model.architecture.layers": ("global_dense", "window_moe"),
    "model.architecture.moe.experts": 8,
    "model.architecture.moe.top_k": 2,
    "model.architecture.ffn_width": 128,
    "model.architecture.vocab_size": 2048,
    "model.architecture.vision": None,
    "model.architecture.audio": None,
    "memory.offload_optimizer": False,
}


@functools.cache
def step_over_64_shards(tokens):
    changes = {"mesh.expert": 1, "micro_batch.tokens": tokens, "rollout.max_new_tokens": tokens - 4096}
    programs = rl_programs(load_config("flash:1m", SHORT_FLASH | changes), tpu.tpu_devices("v5p:4x4x4"))
    return traced_accumulate(programs).lower().compile().as_text()


def sent(text, *scopes):
    return [c for c in hlo.collectives(text) if set(scopes) <= set(c.scopes)]


def test_a_step_over_split_rows_has_the_kernels():
    assert hlo.kernels(step_over_64_shards(1 << 20)) == WINDOW | SPAN | LOSS | MEGABLOX


def test_a_window_layer_sends_the_same_bytes_at_32k_and_1m_tokens():
    short, long = (step_over_64_shards(tokens) for tokens in (1 << 15, 1 << 20))
    totals = [sum(c.bytes_sent for c in sent(text, "window_moe")) for text in (short, long)]
    assert totals[0] == totals[1]
    halo = sent(long, "window_moe", "attention")
    assert {c.kind for c in halo} == {"collective-permute"}
    # Forward, recomputed and backward: 128 keys and values of 8 heads. The tokens' reach needs no gradient.
    assert 0 <= sum(c.bytes_sent for c in halo) - 3 * 128 * 8 * (192 + 128) * 2 <= 2 * 128 * 4


def test_only_a_global_layers_keys_and_values_are_gathered_over_the_sequence():
    """A gather over the sequence is one that grows with it. The compiler may spell one as an all-reduce."""

    def gathered(tokens):
        found = hlo.collectives(step_over_64_shards(tokens))
        return {shape.dims for c in found if c.kind in ("all-gather", "all-reduce") for shape in c.results}

    short, long = gathered(1 << 15), gathered(1 << 20)
    assert {math.prod(dims) for dims in long - short} == {(1 << 20) * 4 * dim for dim in (192, 128)}


def test_splash_attention_is_found_among_a_programs_kernels():
    q = jax.ShapeDtypeStruct((1, 256, 1, 128), "bfloat16")
    attend = functools.partial(splash_attention, segment_ids=np.zeros((1, 256), np.int32), sinks=None)
    (name,) = hlo.kernels(tpu.compile_for_tpu(attend, q, q, q).as_text())
    assert name.startswith("splash_mha_fwd")


def test_nano_trains_on_every_axis():
    """Its heads, rows and experts are all smaller than a tile."""
    config = load_config("nano", {f"mesh.{axis}": 2 for axis in ("fsdp", "expert", "context", "tensor")})
    compiled = traced_accumulate(rl_programs(config, tpu.tpu_devices("v5e:4x4"))).lower().compile()
    assert hlo.kernels(compiled.as_text()) == WINDOW | SPAN | LOSS | MEGABLOX


@pytest.fixture(scope="module")
def programs():
    layouts = {"mesh.fsdp": 2, "mesh.expert": 2, "rollout.mesh.expert": 2, "rollout.mesh.tensor": 2}
    config = load_config("flash", SHORT_FLASH | layouts | {"rollout.slots": 8})
    return rl_programs(config, tpu.tpu_devices("v6e:2x2"), DrafterConfig(layers=1, taps=2))


def bytes_on_a_chip(shapes):
    return sum(np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def test_publish_rounds_each_shard_of_the_experts_where_it_lies(programs):
    masters, precision = programs.masters.backbone, programs.config.model.precision
    text = publish.lower(masters, precision, programs.execution).compile().as_text()
    assert hlo.kernels(text) == {"mxfp4_qdq"} and not hlo.collectives(text)


@pytest.fixture(scope="module")
def replica(programs):
    return Replica(programs.spec, programs.capacity)


@pytest.fixture(scope="module")
def sampler(programs, replica):
    return replica.lower(programs.published)


def test_weights_reach_the_samplers_layout_without_being_replicated(programs, replica, sampler):
    text = sampler["for_sampler"].compile().as_text()
    held = bytes_on_a_chip(replica.abstract_weights(programs.published))
    assert 0 < sum(c.bytes_sent * c.count for c in hlo.collectives(text)) <= 1.5 * held


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("prefill", {"window_attention_forward_kernel", "paged_attention", "mxfp4_matmul"}),
        ("fork", set()),
        ("decode", {"ring_attention", "paged_attention", "mxfp4_matmul"}),
    ],
)
def test_the_sampler_has_the_kernels_and_updates_its_caches_in_place(replica, sampler, name, kernels):
    compiled, pages = sampler[name].compile(), bytes_on_a_chip(replica.abstract_state[0].pages)
    assert hlo.kernels(compiled.as_text()) == kernels
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= pages > memory.temp_size_in_bytes
