"""The TPU compiler accepts the fused loss, and says how much memory it needs. Nothing here runs it."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from support import tpu

from mimo_jax.data.candidates import CandidateShape
from mimo_jax.losses.logprobs import token_logprobs
from mimo_jax.model.execution import Execution
from pallas_kernels.fused_loss import fused_loss, fused_loss_reference

pytestmark = pytest.mark.tpu

TOKENS, VOCABULARY, WIDTH = 32_768, 152_576, 4096
V5P = "v5p:2x2x1"
KERNELS = {"fused_loss_forward_kernel", "fused_loss_backward_kernel"}


def kernels(compiled):
    calls = [line for line in compiled.as_text().splitlines() if '"tpu_custom_call"' in line]
    return {name for name in KERNELS if any(name in line for line in calls)}


def compile_with_gradients(logprobs, hidden, head, *others, topology):
    def run(hidden, head, cotangent, *others):
        values, pullback = jax.vjp(lambda *x: logprobs(*x, *others), hidden, head)
        return values, pullback(cotangent)

    cotangent = jax.eval_shape(logprobs, hidden, head, *others)
    return tpu.compile_for_tpu(run, hidden, head, cotangent, *others, topology=topology)


def compile_loss(function, topology, tokens, vocabulary, width, dtype="bfloat16", labels=1, sets=False):
    arrays = (
        Shape((tokens, width), dtype),
        Shape((vocabulary, width), dtype),
        Shape((tokens, labels), "int32"),
    )
    members = Shape((tokens, -(-vocabulary // 32)), jnp.uint32) if sets else None
    return compile_with_gradients(lambda *x: function(*x).logprobs, *arrays, members, topology=topology)


@pytest.mark.parametrize("topology", ["v5e:2x2", "v6e:2x2", "tpu7x:2x2x1"])
def test_it_compiles_for_other_chips_at_flash_widths(topology):
    compiled = compile_loss(fused_loss, topology, 2048, VOCABULARY, WIDTH, sets=True)
    assert kernels(compiled) == KERNELS
    assert compiled.memory_analysis().temp_size_in_bytes < VOCABULARY * WIDTH, "it holds no copy of the head"


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((96, 16, 64, "float32"), id="nano"),
        pytest.param((333, 1187, 72, "bfloat16", 20, True), id="odd, with a teacher's top 20"),
    ],
)
def test_it_compiles_at_other_sizes(sizes):
    assert kernels(compile_loss(fused_loss, V5P, *sizes)) == KERNELS


@functools.cache
def plain_bytes():
    compiled = compile_loss(fused_loss_reference, V5P, TOKENS, VOCABULARY, WIDTH)
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("path", "sets"), [("auto", False), ("auto", True), ("xla", False)])
def test_it_needs_under_a_tenth_of_the_memory_of_plain_logits(path, sets):
    execution = Execution(jax.sharding.Mesh(tpu.tpu_devices(V5P)[:1], ("chip",)), path)
    shape = CandidateShape(1, 1, TOKENS, VOCABULARY)
    compiled = compile_with_gradients(
        lambda hidden, head, ids, candidates: token_logprobs(hidden, head, ids, 0.8, candidates, execution),
        Shape((1, TOKENS, WIDTH), jnp.bfloat16),
        Shape((VOCABULARY, WIDTH), jnp.bfloat16),
        Shape((1, TOKENS), jnp.int32),
        shape.abstract(shape.capacities[-1]) if sets else None,
        topology=V5P,
    )
    assert kernels(compiled) == (KERNELS if path == "auto" else set())
    assert compiled.memory_analysis().temp_size_in_bytes < plain_bytes() / 10
