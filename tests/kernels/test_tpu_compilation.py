"""Mosaic and XLA compile the kernels for real TPUs. Nothing here runs them."""

import base64
import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.mosaic.python import tpu as tpu_dialect
from support import tpu

from pallas_kernels import splash
from pallas_kernels.mxfp4 import mxfp4_qdq
from pallas_kernels.span_attention import span_attention
from pallas_kernels.window_attention import window_attention

pytestmark = pytest.mark.tpu

dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
chips = pytest.mark.parametrize("topology", ["v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"])
attentions = pytest.mark.parametrize("kind", ["window", "span", "splash"])

FLASH = {"heads": 64, "kv_heads": 4, "widths": (192, 128), "length": 512}
FLASH_WINDOW = FLASH | {"kv_heads": 8}
FLASH_SHARD = FLASH | {"heads": 16, "kv_heads": 1}  # Under tensor parallelism.
QWEN3 = {"heads": 16, "kv_heads": 8, "widths": (128, 128), "length": 512}
NANO = {"heads": 4, "kv_heads": 2, "widths": (24, 16), "length": 12, "window": 8, "prefix": 3}
ODD = {"heads": 9, "kv_heads": 1, "widths": (64, 20), "length": 333, "window": 300, "prefix": 0, "rows": 2}


def kernel_count(compiled):
    return compiled.as_text().count('custom_call_target="tpu_custom_call"')


def grids(compiled):
    """The grid of each Mosaic kernel in a compiled program, by the kernel's name."""
    found = {}
    for body in re.findall(r'"body":\s*"([^"]+)"', compiled.as_text()):
        context = mlir.make_ir_context()
        tpu_dialect.register_dialect(context)
        context.allow_unregistered_dialects = True
        text = str(ir.Module.parse(base64.b64decode(body), context))
        bounds = re.search(r"iteration_bounds = array<i64: ([^>]+)>", text)[1]
        found[re.search(r"\w+_kernel", text)[0]] = tuple(map(int, bounds.split(",")))
    return found


def compile_attention(
    kind,
    dtype,
    topology="v5e:2x2",
    *,
    heads,
    kv_heads,
    widths,
    length,
    window=129,
    prefix=128,
    keys=None,
    rows=1,
):
    """Forward and backward. With `keys`, span attention is that of a context-parallel shard."""

    def attend(integers, q, k, v, sinks, prefix_k=None, prefix_v=None):
        ids, prefix_ids = integers
        if kind == "window":
            halo = (prefix_k, prefix_v, prefix_ids)
            return window_attention(q, k, v, window=window, segment_ids=ids, sinks=sinks, prefix=halo)
        if kind == "span":
            return span_attention(
                q, k, v, first=ids, last=2 * ids, key_reach=None if keys else ids, sinks=sinks
            )
        return splash.splash_attention(q, k, v, segment_ids=ids, sinks=sinks)

    def output_and_gradients(integers, arrays):
        out, pullback = jax.vjp(functools.partial(attend, integers), *arrays)
        return out, pullback(out)

    def keys_and_values(length):
        return [Shape((rows, length, kv_heads, width), dtype) for width in widths]

    arrays = [Shape((rows, length, heads, widths[0]), dtype), *keys_and_values(keys or length)]
    arrays += [Shape((heads,), jnp.float32), *(keys_and_values(prefix) if kind == "window" else [])]
    integers = [Shape((rows, n), jnp.int32) for n in (length, prefix)]
    return tpu.compile_for_tpu(output_and_gradients, integers, arrays, topology=topology)


@chips
@attentions
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "tensor shard"])
def test_attention_compiles_at_flash_widths(kind, topology, sharded):
    sizes = FLASH_SHARD if sharded else FLASH_WINDOW if kind == "window" else FLASH
    assert kernel_count(compile_attention(kind, "bfloat16", topology, **sizes)) == 3


@attentions
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [(FLASH_SHARD, "float32"), (QWEN3, "bfloat16"), (NANO, "float32"), (NANO, "bfloat16"), (ODD, "bfloat16")],
    ids=["flash in float32", "qwen3", "nano in float32", "nano", "odd"],
)
def test_attention_compiles_at_other_sizes(kind, sizes, dtype):
    assert kernel_count(compile_attention(kind, dtype, **sizes)) == 3


@attentions
def test_attention_compiles_when_the_default_precision_is_highest(kind):
    with jax.default_matmul_precision("highest"):
        assert kernel_count(compile_attention(kind, "bfloat16", **NANO)) == 3


def test_the_window_kernels_work_grows_linearly_up_to_a_million_tokens():
    temporaries = []
    for length in (2**15, 2**20):
        compiled = compile_attention(
            "window", "bfloat16", "v5p:2x2x1", **FLASH_SHARD | {"length": length}, rows=1
        )
        # Two chunks of eight heads; each block of 128 queries meets two blocks of keys.
        assert {name: math.prod(grid) for name, grid in grids(compiled).items()} == {
            "window_attention_forward_kernel": 2 * (length // 128) * 2,
            "window_attention_dq_kernel": 2 * (length // 128) * 2,
            "window_attention_dkv_kernel": 2 * (length // 128 + 1) * 2,  # The halo is one more block.
        }
        temporaries.append(compiled.memory_analysis().temp_size_in_bytes / length)
    query_bytes = 16 * 192 * 2
    assert max(temporaries) < 4 * query_bytes


def test_span_attention_compiles_for_a_million_keys():
    sizes = FLASH | {"length": 2**15, "keys": 2**20}
    compiled = compile_attention("span", "bfloat16", "v5p:2x2x1", **sizes)
    assert kernel_count(compiled) == 3
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 2 * memory.argument_size_in_bytes


def test_splash_compiles_at_its_limit():
    sizes = FLASH_SHARD | {"length": splash.MAX_LENGTH, "heads": 1}  # All heads share the tables.
    assert kernel_count(compile_attention("splash", "bfloat16", "v5p:2x2x1", **sizes)) == 3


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


@chips
def test_mxfp4_and_its_gradient_compile_for_every_chip(topology):
    def output_and_gradient(w):
        out, pullback = jax.vjp(functools.partial(mxfp4_qdq, max_exponent_span=11), w)
        return out, pullback(w)

    compiled = tpu.compile_for_tpu(output_and_gradient, Shape((8, 4096, 2048), "float32"), topology=topology)
    assert kernel_count(compiled) == 1
