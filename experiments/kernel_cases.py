"""What `experiments.kernels` times: for each kernel, seeded inputs and the arms that compute one result.

The arms are named "kernel" (ours), "splash" and "megablox" (JAX's), "xla" (the model's plain path),
"tiles" (its attention on a GPU), "twin" (plain `jax.numpy`) and "cudnn" (one call for the whole row).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as jax_splash

from mimo_jax.losses.logprobs import token_logprobs
from mimo_jax.model import cache, grouped, softmax
from mimo_jax.model.attention import causal_attention
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from pallas_kernels import decode_attention, fused_loss, mxfp4, mxfp4_matmul, splash
from pallas_kernels.span_attention import span_attention, span_attention_reference
from pallas_kernels.window_attention import window_attention, window_attention_reference

QK_DIM, V_DIM, WINDOW, EXPONENT_SPAN = 192, 128, 129, 11


@dataclasses.dataclass(frozen=True)
class Sizes:
    """By default Flash's, with the experts of one of 16 chips."""

    tokens: int = 4096
    heads: int = 64
    global_kv_heads: int = 4
    window_kv_heads: int = 8
    width: int = 4096
    vocabulary: int = 152_576
    experts: int = 16
    expert_width: int = 2048
    slots: int = 64


SMALL = Sizes(128, 2, 2, 2, width=128, vocabulary=300, experts=2, expert_width=128, slots=2)


class Arm(NamedTuple):
    function: Callable[..., jax.Array]
    prepare: Callable[..., tuple] | None = None  # Turns the inputs into its arguments. Not timed.


class Case(NamedTuple):
    inputs: Callable[[], tuple]
    arms: dict[str, Arm]
    differentiable: int = 0  # How many of the leading inputs get gradients.


def _normal(*shapes: tuple[int, ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True)]


def _row(sizes: Sizes, kv_heads: int, contexts: int) -> tuple:
    """q, k, v, sinks, and the layout of one row of equal contexts."""
    heads = [(sizes.heads, QK_DIM), (kv_heads, QK_DIM), (kv_heads, V_DIM)]
    index, length = jnp.arange(sizes.tokens)[None], sizes.tokens // contexts
    layout = Layout(index % length, (index // length + 1) * length)
    return *_normal(*((1, sizes.tokens, *head) for head in heads), (sizes.heads,)), layout


def window(sizes: Sizes, pallas: Execution, xla: Execution) -> Case:
    def ours(function: Callable[..., jax.Array], q: Any, k: Any, v: Any, sinks: Any, layout: Layout) -> Any:
        return function(q, k, v, window=WINDOW, segment_ids=layout.reach, sinks=sinks)

    def model(execution: Execution, q: Any, k: Any, v: Any, sinks: Any, layout: Layout) -> Any:
        return causal_attention(q, cache.KV(k, v), sinks, layout=layout, window=WINDOW, execution=execution)

    def local_splash(block: int, q: Any, k: Any, v: Any, sinks: Any, layout: Layout) -> Any:
        mask = jax_splash.LocalMask((sizes.tokens, sizes.tokens), (WINDOW - 1, 0), 0)
        kernel = jax_splash.make_splash_mha_single_device(
            jax_splash.MultiHeadMask([mask] * sizes.heads),
            block_sizes=splash.block_sizes(block),
            interpret=pallas.kernels == "interpret",
        )
        q, k, v = (x[0].swapaxes(0, 1) for x in (q * QK_DIM**-0.5, k, v))
        ids = jax_splash.SegmentIds(layout.reach[0], layout.reach[0])
        return kernel(q, k, v, ids, sinks=sinks).swapaxes(0, 1)[None]

    kernel = functools.partial(window_attention, interpret=pallas.kernels == "interpret")
    arms = {"xla": Arm(functools.partial(model, xla)), "kernel": Arm(functools.partial(ours, kernel))}
    arms["tiles"] = Arm(functools.partial(model, pallas))
    for block in (128, 512):  # One wastes less of a tile, and the other takes fewer steps.
        if sizes.tokens % block == 0:
            arms[f"splash {block}"] = Arm(functools.partial(local_splash, block))
    arms["twin"] = Arm(functools.partial(ours, window_attention_reference))
    return Case(lambda: _row(sizes, sizes.window_kv_heads, 1), arms, 4)


def span(sizes: Sizes, pallas: Execution, xla: Execution, contexts: int = 1) -> Case:
    def ours(function: Callable[..., jax.Array], q: Any, k: Any, v: Any, _: Any, layout: Layout) -> Any:
        last = jnp.arange(sizes.tokens)[None]
        return function(q, k, v, first=last - layout.positions, last=last)

    def model(execution: Execution, q: Any, k: Any, v: Any, _: Any, layout: Layout) -> Any:
        return causal_attention(q, cache.KV(k, v), None, layout=layout, window=None, execution=execution)

    def causal_splash(q: Any, k: Any, v: Any, _: Any, layout: Layout) -> Any:
        return splash.splash_attention(
            q, k, v, segment_ids=layout.reach, interpret=pallas.kernels == "interpret"
        )

    def cudnn(q: Any, k: Any, v: Any, *_: Any) -> Any:
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, QK_DIM - V_DIM)])  # JAX wants keys and values of one width.
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")[..., :V_DIM]

    kernel = functools.partial(span_attention, interpret=pallas.kernels == "interpret")
    arms = {"xla": Arm(functools.partial(model, xla)), "kernel": Arm(functools.partial(ours, kernel))}
    arms["tiles"] = Arm(functools.partial(model, pallas))
    if sizes.tokens <= splash.MAX_LENGTH:
        arms["splash"] = Arm(causal_splash)
    arms["twin"] = Arm(functools.partial(ours, span_attention_reference))
    if contexts == 1:
        arms["cudnn"] = Arm(cudnn)
    return Case(lambda: _row(sizes, sizes.global_kv_heads, contexts), arms, 3)


def loss(sizes: Sizes, pallas: Execution, xla: Execution) -> Case:
    def inputs() -> tuple:
        hidden, head = _normal((sizes.tokens, sizes.width), (sizes.vocabulary, sizes.width))
        targets = jax.random.randint(jax.random.key(1), (sizes.tokens, 1), 0, sizes.vocabulary)
        return hidden, head * sizes.width**-0.5, targets

    def model(execution: Execution, hidden: Any, head: Any, targets: Any) -> Any:
        return token_logprobs(hidden[None], head, targets[None], execution=execution)[0]

    arms = {"xla": Arm(functools.partial(model, xla)), "kernel": Arm(functools.partial(model, pallas))}
    return Case(inputs, arms | {"twin": Arm(lambda *x: fused_loss.fused_loss_reference(*x).logprobs)}, 2)


def experts(sizes: Sizes, pallas: Execution, xla: Execution) -> Case:
    """A decode step's rows, spread evenly: then every arm takes them in the same order."""
    rows = 32 * sizes.experts

    def inputs() -> tuple:
        x, w = _normal((rows, sizes.width), (sizes.experts, sizes.width, sizes.expert_width))
        return x, mxfp4.mxfp4_pack(w), jnp.full(sizes.experts, rows // sizes.experts)

    def model(execution: Execution, x: Any, w: Any, group_sizes: Any) -> Any:
        stack = grouped.Stack(w, jnp.int32(0), sizes.experts, x.dtype)
        tile, _ = grouped.arrangement(rows, stack, execution)
        return grouped.grouped_matmul(x, stack, group_sizes, tile, execution)

    def unpacked(x: Any, w: Any, group_sizes: Any) -> tuple:
        return x, mxfp4.mxfp4_unpack(w, x.dtype), group_sizes

    arms = {"xla": Arm(functools.partial(model, xla)), "kernel": Arm(functools.partial(model, pallas))}
    arms["megablox bfloat16"] = Arm(functools.partial(model, pallas), unpacked)
    return Case(inputs, arms | {"twin": Arm(mxfp4_matmul.mxfp4_matmul_reference)})


def decode(sizes: Sizes, pallas: Execution, xla: Execution, ring: bool = False) -> Case:
    """One new token for each slot, against a full ring or against `tokens` in pages."""
    heads, window = (sizes.window_kv_heads, WINDOW) if ring else (sizes.global_kv_heads, None)
    config = AttentionConfig(sizes.heads, heads, QK_DIM, V_DIM, rope_dim=64, window=window)
    slots, length = sizes.slots, WINDOW - 1 if ring else sizes.tokens

    def inputs() -> tuple:
        cached = [(1, slots, length, heads, dim) for dim in (QK_DIM, V_DIM)]
        q, *kv = _normal((slots, heads, sizes.heads // heads, 1, QK_DIM), *cached)
        return q, cache.KV(*kv), jnp.full(slots, length)

    def filled(execution: Execution, q: Any, kv: cache.KV, lengths: Any) -> tuple:
        pages = jnp.arange(slots * length // cache.page_size(execution))
        start = cache.Cursor(0 * lengths, pages.reshape(slots, -1))
        if ring:
            store = cache.Ring.empty(config, 1, slots, WINDOW, q.dtype, execution).commit(kv, start, lengths)
        else:
            store = cache.Pages.empty(config, 1, len(pages), q.dtype, execution)
            store = store.commit(kv, start, lengths, execution)
        return q, store, start._replace(lengths=lengths)

    def model(execution: Execution, q: Any, store: Any, cursor: cache.Cursor) -> Any:
        rows = q.shape[:-1]
        no_keys = softmax.Piece(jnp.full(rows, -1e30), jnp.zeros(rows), jnp.zeros((*rows, V_DIM)))
        return softmax.normalize(store.attend(q, no_keys, jnp.int32(0), cursor, window, execution), None)

    def twin(q: Any, kv: cache.KV, lengths: Any) -> Any:
        cached = (q, *(x.reshape(*x.shape[:3], -1) for x in kv), 0, lengths)  # A slot is one page.
        if ring:
            piece = decode_attention.ring_attention_reference(*cached, window=WINDOW, v_dim=V_DIM)
        else:
            piece = decode_attention.paged_attention_reference(
                *cached, jnp.arange(slots)[:, None], v_dim=V_DIM
            )
        return softmax.normalize(softmax.Piece(*piece), None)

    arms = {
        name: Arm(functools.partial(model, execution), functools.partial(filled, execution))
        for name, execution in (("xla", xla), ("kernel", pallas))
    }
    return Case(inputs, arms | {"twin": Arm(twin)})


def qdq(sizes: Sizes, pallas: Execution, xla: Execution) -> Case:
    """XLA's path is the twin, and the gradient is the identity."""
    plain = functools.partial(mxfp4.mxfp4_qdq_reference, max_exponent_span=EXPONENT_SPAN)
    kernel = functools.partial(
        mxfp4.mxfp4_qdq, max_exponent_span=EXPONENT_SPAN, interpret=pallas.kernels == "interpret"
    )
    shape = (sizes.experts, sizes.width, sizes.expert_width)
    return Case(
        lambda: (jax.random.normal(jax.random.key(0), shape),), {"xla": Arm(plain), "kernel": Arm(kernel)}
    )


CASES: dict[str, Callable[[Sizes, Execution, Execution], Case]] = {
    "window": window,
    "span": span,
    "span_packed": functools.partial(span, contexts=8),
    "loss": loss,
    "mxfp4_matmul": experts,
    "decode_pages": decode,
    "decode_ring": functools.partial(decode, ring=True),
    "qdq": qdq,
}
