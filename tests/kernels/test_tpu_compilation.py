"""Mosaic and XLA compile the cases that `test_tpu_lowering.py` lowers. Nothing here runs them."""

import jax
import pytest
from support import kernel_cases, mosaic, tpu
from support.kernel_cases import FLASH, FLASH_SHARD, attention

from pallas_kernels import splash

pytestmark = pytest.mark.tpu


def compiled_with_its_kernels(case, chip):
    lowered = tpu.lower_for(tpu.tpu_devices(tpu.CHIPS[chip])[0], case.function, *case.arguments)
    names, compiled = [kernel.name for kernel in mosaic.kernels(lowered)], lowered.compile()
    assert set(names) == case.kernels
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == len(names)
    return compiled


@kernel_cases.each_case_and_chip
def test_the_kernel_compiles(case, chip):
    compiled_with_its_kernels(case, chip)


@pytest.mark.parametrize("kind", kernel_cases.ATTENTIONS)
def test_attention_compiles_when_the_default_precision_is_highest(kind):
    with jax.default_matmul_precision("highest"):
        compiled_with_its_kernels(attention(kind, **kernel_cases.NANO), "v5e")


@pytest.mark.parametrize("length", [2**15, 2**20])
def test_the_window_kernels_memory_grows_linearly_up_to_a_million_tokens(length):
    compiled = compiled_with_its_kernels(attention("window", **FLASH_SHARD | {"length": length}), "v5p")
    query_bytes = 16 * 192 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * query_bytes * length


def test_span_attention_compiles_for_a_million_keys():
    case = attention("span", **FLASH | {"length": 2**15, "keys": 2**20})
    memory = compiled_with_its_kernels(case, "v5p").memory_analysis()
    assert memory.temp_size_in_bytes < 2 * memory.argument_size_in_bytes


def test_splash_compiles_at_its_limit():
    sizes = FLASH_SHARD | {"length": splash.MAX_LENGTH, "heads": 1}  # All heads share the tables.
    compiled_with_its_kernels(attention("splash", **sizes), "v5p")
