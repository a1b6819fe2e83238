"""Calls of every Pallas kernel that we ship or use. CI lowers each one for TPUs, and `make tpu` compiles it.

No case sets a block size, so each gets the one that the kernel or the model chooses.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import pytest
from jax import ShapeDtypeStruct as Shape
from support import tpu

from mimo_jax.mesh import make_mesh
from mimo_jax.model import grouped
from mimo_jax.model.execution import Execution
from pallas_kernels import splash
from pallas_kernels.decode_attention import paged_attention, ring_attention
from pallas_kernels.fused_loss import fused_loss
from pallas_kernels.mxfp4 import PackedMxfp4, mxfp4_qdq
from pallas_kernels.mxfp4_matmul import mxfp4_matmul
from pallas_kernels.span_attention import span_attention
from pallas_kernels.window_attention import window_attention

WINDOW = {f"window_attention_{name}_kernel" for name in ("forward", "dq", "dkv")}
SPAN = {f"span_attention_{name}_kernel" for name in ("forward", "dq", "dkv")}
SPLASH = {f"splash_mha_{name}_residuals" for name in ("fwd_segmented", "dq_segmented_no", "dkv_segmented_no")}
LOSS = {"fused_loss_forward_kernel", "fused_loss_backward_kernel"}
MEGABLOX = {"gmm", "tgmm"}


class Case(NamedTuple):
    function: Callable
    arguments: tuple  # Shapes and dtypes.
    kernels: set[str]


def with_gradients(function, arrays, others, kernels):
    """`function(*arrays, *others)`, and its gradients with respect to `arrays`."""

    def both_passes(arrays, others):
        out, pullback = jax.vjp(lambda *arrays: function(*arrays, *others), *arrays)
        return out, pullback(out)

    return Case(both_passes, (arrays, others), kernels)


def attention(
    kind, dtype="bfloat16", *, heads, kv_heads, widths, length, window=129, prefix=128, keys=None, rows=1
):
    """With `keys`, span attention is that of a context-parallel shard."""

    def in_window(q, k, v, sinks, prefix_k, prefix_v, ids, prefix_ids):
        halo = (prefix_k, prefix_v, prefix_ids)
        return window_attention(q, k, v, window=window, segment_ids=ids, sinks=sinks, prefix=halo)

    def in_spans(q, k, v, sinks, ids):
        return span_attention(q, k, v, first=ids, last=2 * ids, key_reach=None if keys else ids, sinks=sinks)

    def causal(q, k, v, sinks, ids):
        return splash.splash_attention(q, k, v, segment_ids=ids, sinks=sinks)

    def keys_and_values(length):
        return [Shape((rows, length, kv_heads, width), dtype) for width in widths]

    q, ids = Shape((rows, length, heads, widths[0]), dtype), Shape((rows, length), "int32")
    arrays = [q, *keys_and_values(keys or length), Shape((heads,), "float32")]
    if kind == "window":
        prefix_ids = Shape((rows, prefix), "int32")
        return with_gradients(in_window, arrays + keys_and_values(prefix), [ids, prefix_ids], WINDOW)
    function, kernels = {"span": (in_spans, SPAN), "splash": (causal, SPLASH)}[kind]
    return with_gradients(function, arrays, [ids], kernels)


def loss(tokens, vocabulary, width, dtype="bfloat16", labels=1, sets=False):
    arrays = [Shape((tokens, width), dtype), Shape((vocabulary, width), dtype)]
    members = Shape((tokens, -(-vocabulary // 32)), "uint32") if sets else None
    others = [Shape((tokens, labels), "int32"), members]
    return with_gradients(lambda *x: fused_loss(*x).logprobs, arrays, others, LOSS)


def experts(rows, inputs, outputs, dtype="bfloat16"):
    """The trainer's product, in which the model chooses megablox's tiles."""

    def product(x, w, sizes):
        on_tpu = Execution(make_mesh(devices=tpu.stand_in_devices("v5e:1x1")))
        return grouped.grouped_matmul(x, w, sizes, 1, on_tpu)

    arrays = [Shape((rows, inputs), dtype), Shape((8, inputs, outputs), dtype)]
    return with_gradients(product, arrays, [Shape((8,), "int32")], MEGABLOX)


def packed_experts(rows, inputs, outputs, dtype="bfloat16", layers=2):
    packed = PackedMxfp4(*(Shape((layers * 16, inputs // n, outputs), "uint8") for n in (2, 32)))
    arguments = Shape((rows, inputs), dtype), packed, Shape((16,), "int32"), Shape((), "int32")
    return Case(mxfp4_matmul, arguments, {"mxfp4_matmul"})


def qdq(shape, span, dtype):
    rounded = functools.partial(mxfp4_qdq, max_exponent_span=span)
    return with_gradients(rounded, [Shape(shape, dtype)], [], {"mxfp4_qdq"})


def decode(q_shape, v_dim, dtype="bfloat16", *, table_width=256, ring=None):
    rows, heads, _, _, qk_dim = q_shape
    shape = (2, 512, 128) if ring is None else (2, rows, ring)
    k, v = (Shape((*shape, -(-heads * dim // 128) * 128), dtype) for dim in (qk_dim, v_dim))
    arguments = Shape(q_shape, dtype), k, v, Shape((), "int32"), Shape((rows,), "int32")
    if ring is None:
        arguments += (Shape((rows, table_width), "int32"),)
        return Case(functools.partial(paged_attention, v_dim=v_dim), arguments, {"paged_attention"})
    return Case(
        functools.partial(ring_attention, v_dim=v_dim, window=ring + 1), arguments, {"ring_attention"}
    )


ATTENTIONS = ("window", "span", "splash")
# Two blocks of 512, so that no kernel shrinks its block to suit the row.
FLASH = {"heads": 64, "kv_heads": 4, "widths": (192, 128), "length": 1024}
FLASH_SHARD = FLASH | {"heads": 16, "kv_heads": 1}  # Under tensor parallelism.
QWEN3 = {"heads": 16, "kv_heads": 8, "widths": (128, 128), "length": 512}
NANO = {"heads": 4, "kv_heads": 2, "widths": (24, 16), "length": 12, "window": 8, "prefix": 3}
ODD = {"heads": 9, "kv_heads": 1, "widths": (64, 20), "length": 333, "window": 300, "prefix": 0, "rows": 2}

# Flash's widths, and a few of the smallest.
FOR_EVERY_CHIP = {
    "window": attention("window", **FLASH | {"kv_heads": 8}),
    "span": attention("span", **FLASH),
    "splash": attention("splash", **FLASH),
    **{f"{kind}, tensor shard": attention(kind, **FLASH_SHARD) for kind in ATTENTIONS},
    "loss": loss(2048, 152_576, 4096, sets=True),
    "experts up": experts(4096, 4096, 2048),
    "experts down": experts(4096, 2048, 4096),
    "packed experts, decoding": packed_experts(512, 4096, 2048),
    "packed experts, prefill": packed_experts(4096, 2048, 4096),
    "qdq": qdq((8, 4096, 2048), 11, "float32"),
    "pages, decoding": decode((64, 4, 16, 1, 192), 128),
    "pages, prefill": decode((1, 4, 16, 512, 192), 128),
    "ring": decode((64, 8, 8, 7, 192), 128, ring=128),
    "packed experts, nano": packed_experts(6, 64, 64, "float32"),
    "pages, qwen3": decode((32, 8, 2, 1, 128), 128),
    "pages, nano": decode((8, 2, 2, 1, 24), 16, "float32"),
    "ring, nano": decode((8, 2, 2, 4, 24), 16, "float32", ring=16),
}

FOR_ONE_CHIP = {
    **{
        f"{kind}, {name}": attention(kind, dtype, **sizes)
        for kind in ATTENTIONS
        for name, (dtype, sizes) in {
            "tensor shard in float32": ("float32", FLASH_SHARD),
            "qwen3": ("bfloat16", QWEN3),
            "nano": ("bfloat16", NANO),
            "nano in float32": ("float32", NANO),
            "odd": ("bfloat16", ODD),
        }.items()
    },
    "loss, flash in float32": loss(2048, 152_576, 4096, "float32"),
    "loss, pro": loss(2048, 152_576, 6144, sets=True),
    "loss, pro in float32": loss(2048, 152_576, 6144, "float32"),
    "loss, nano": loss(96, 16, 64, "float32"),
    "loss, odd with a teacher's top 20": loss(333, 1187, 72, labels=20, sets=True),
    "experts, flash in float32": experts(4096, 4096, 2048, "float32"),
    "experts, nano": experts(16, 64, 64, "float32"),
    "packed experts, pro in float32": packed_experts(4096, 6144, 2048, "float32"),
    "packed experts, one block": packed_experts(70, 32, 32),
    "packed experts, odd": packed_experts(70, 96, 800),
    **{
        f"qdq, {shape} in {dtype}": qdq(shape, span, dtype)
        for dtype in ("bfloat16", "float32")
        for shape, span in {
            (8, 4096, 2048): 11,
            (8, 2048, 4096): None,
            (3, 4, 64, 32): 11,
            (2, 96, 16): None,
            (288, 1030): 3,
        }.items()
    },
    "pages, one head and a million tokens": decode((64, 1, 16, 7, 192), 128, table_width=8192),
    "ring, drafter": decode((64, 8, 8, 7, 192), 128, ring=1024),
    "ring, odd": decode((3, 3, 3, 1, 64), 20, ring=48),
}


def _parameters(cases, chips):
    return [pytest.param(case, chip, id=f"{name}-{chip}") for name, case in cases.items() for chip in chips]


each_case_and_chip = pytest.mark.parametrize(
    ("case", "chip"), _parameters(FOR_EVERY_CHIP, tpu.CHIPS) + _parameters(FOR_ONE_CHIP, ["v5e"])
)
