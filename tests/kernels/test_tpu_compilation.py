"""Mosaic and XLA compile the kernels for real TPUs. Nothing here runs them."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from support import tpu

from pallas_kernels.mxfp4 import mxfp4_qdq
from pallas_kernels.window_attention import window_attention

pytestmark = pytest.mark.oracle

dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
OTHER_CHIPS = ["v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"]

FLASH = {"heads": 64, "kv_heads": 8, "widths": (192, 128), "window": 129, "length": 4096, "prefix": 512}
TINY = {"heads": 4, "kv_heads": 2, "widths": (24, 16), "window": 8, "length": 48, "prefix": 3}
ODD = {"heads": 9, "kv_heads": 1, "widths": (64, 20), "window": 300, "length": 333, "prefix": 0}


def kernel_count(compiled):
    return compiled.as_text().count('custom_call_target="tpu_custom_call"')


def compile_attention(dtype, topology="v5e:2x2", *, heads, kv_heads, widths, window, length, prefix):
    def output_and_gradients(arrays, ids, prefix_ids):
        def attend(q, sinks, k, v, *prefix_kv):
            prefix = (*prefix_kv, prefix_ids)
            return window_attention(q, k, v, window=window, segment_ids=ids, sinks=sinks, prefix=prefix)

        out, pullback = jax.vjp(attend, *arrays)
        return out, pullback(out)

    arrays = [Shape((2, length, heads, widths[0]), dtype), Shape((heads,), jnp.float32)]
    arrays += [Shape((2, n, kv_heads, width), dtype) for n in (length, prefix) for width in widths]
    ids = [Shape((2, n), jnp.int32) for n in (length, prefix)]
    return tpu.compile_for_tpu(output_and_gradients, arrays, *ids, topology=topology)


@dtypes
@pytest.mark.parametrize("sizes", [FLASH, TINY, ODD], ids=["flash", "tiny", "odd"])
def test_attention_compiles_forward_and_backward(sizes, dtype):
    assert kernel_count(compile_attention(dtype, **sizes)) == 3


def test_attention_compiles_when_the_default_precision_is_highest():
    with jax.default_matmul_precision("highest"):
        assert kernel_count(compile_attention("bfloat16", **TINY)) == 3


@dtypes
@pytest.mark.parametrize(
    ("shape", "span"),
    [
        ((8, 4096, 2048), 11),
        ((8, 2048, 4096), None),
        ((3, 4, 64, 32), 11),
        ((2, 96, 16), None),
        ((288, 1030), 3),
    ],
)
def test_mxfp4_compiles(shape, span, dtype):
    qdq = functools.partial(mxfp4_qdq, max_exponent_span=span)
    assert kernel_count(tpu.compile_for_tpu(qdq, Shape(shape, dtype))) == 1


@pytest.mark.parametrize("topology", OTHER_CHIPS)
def test_both_compile_for_other_chips(topology):
    assert kernel_count(compile_attention("bfloat16", topology, **FLASH)) == 3
    qdq = functools.partial(mxfp4_qdq, max_exponent_span=11)
    assert kernel_count(tpu.compile_for_tpu(qdq, Shape((8, 4096, 2048), "float32"), topology=topology)) == 1
