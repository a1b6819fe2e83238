"""The TPU compiler says how much memory the fused loss needs. Nothing here runs it."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from support import kernel_cases, tpu

from mimo_jax.data.candidates import CandidateShape
from mimo_jax.losses.logprobs import token_logprobs
from mimo_jax.model.execution import Execution
from pallas_kernels.fused_loss import fused_loss_reference

pytestmark = pytest.mark.tpu

TOKENS, VOCABULARY, WIDTH = 32_768, 152_576, 4096
V5P = "v5p:2x2x1"


def kernels(compiled):
    calls = [line for line in compiled.as_text().splitlines() if '"tpu_custom_call"' in line]
    return {name for name in kernel_cases.LOSS if any(name in line for line in calls)}


def compile_with_gradients(logprobs, hidden, head, *others, topology):
    def run(hidden, head, cotangent, *others):
        values, pullback = jax.vjp(lambda *x: logprobs(*x, *others), hidden, head)
        return values, pullback(cotangent)

    cotangent = jax.eval_shape(logprobs, hidden, head, *others)
    return tpu.compile_for_tpu(run, hidden, head, cotangent, *others, topology=topology)


@pytest.mark.parametrize("chip", ["v5e", "v6e", "tpu7x"])
def test_it_holds_no_copy_of_the_head(chip):
    case = kernel_cases.FOR_EVERY_CHIP["loss"]
    compiled = tpu.compile_for_tpu(case.function, *case.arguments, topology=tpu.CHIPS[chip])
    assert compiled.memory_analysis().temp_size_in_bytes < VOCABULARY * WIDTH


@functools.cache
def plain_bytes():
    arrays = Shape((TOKENS, WIDTH), "bfloat16"), Shape((VOCABULARY, WIDTH), "bfloat16")
    compiled = compile_with_gradients(
        lambda *x: fused_loss_reference(*x).logprobs, *arrays, Shape((TOKENS, 1), "int32"), topology=V5P
    )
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
    assert kernels(compiled) == (kernel_cases.LOSS if path == "auto" else set())
    assert compiled.memory_analysis().temp_size_in_bytes < plain_bytes() / 10
