"""The GPU's attention against float64 NumPy. On a GPU this runs cuDNN, and elsewhere its stand-in."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cudnn
from support.models import MIMO, random_params
from support.programs import OnGpu

from mimo_jax import mesh as mesh_lib
from mimo_jax.data.packing import BatchShape, Example, pack
from mimo_jax.model import attention, flash, self_check, softmax, visibility
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.backends import gpu
from mimo_jax.model.cache import KV, Cursor, Pages, Ring
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.layout import Layout
from mimo_jax.model.parameters import Precision, publish

SMALL, QWEN3, FLASH = (4, 2, 12, 8), (4, 2, 128, 128), (8, 1, 192, 128)  # Heads, KV heads, and their widths.


@pytest.fixture(autouse=True)
def unchecked_cudnn(monkeypatch):
    """The self-check would hide a fault by running the twin."""
    monkeypatch.setattr(self_check, "passes", lambda trial, mesh: True)
    if not cudnn.REAL:
        cudnn.stand_in(monkeypatch)


def random_layout(rng, rows, tokens, share):
    """Families of contexts, which branch off each other at random places, as the packer lays them out."""
    contexts = []
    while sum(map(len, contexts)) < 2 * rows * tokens:
        parent = contexts[-1] if contexts and rng.random() < 0.7 else np.zeros(0, int)
        own = rng.integers(99, size=rng.choice([1, 2, tokens // 16, tokens // 5, tokens // 2]))
        contexts.append(np.append(parent[: rng.integers(len(parent) + 1)], own)[: tokens - 3])
    examples = [Example(x, np.zeros(1, int), {}) for x in contexts]
    return next(pack(examples, BatchShape(rows, tokens, tokens, 99, share))).layout


def mask_of(layout, window):
    index, positions = np.arange(layout.reach.shape[1]), layout.positions
    seen = (index <= index[:, None]) & (index[:, None] < layout.reach[:, None])
    return seen & (positions[..., None] - positions[:, None] < (window or np.inf))


def random_inputs(rng, rows, tokens, heads):
    """q, k, v, sinks and a cotangent."""
    count, kv_count, qk_dim, v_dim = heads
    shapes = [(count, qk_dim), (kv_count, qk_dim), (kv_count, v_dim), (count, v_dim)]
    q, k, v, cotangent = (rng.normal(size=(rows, tokens, *x)).astype(jnp.bfloat16) for x in shapes)
    return q, k, v, np.float32(rng.uniform(0, 3, count)), cotangent


def by_hand(q, k, v, sinks, cotangent, mask):
    """The output, and the gradients of q, k, v and the sinks, through the softmax's Jacobian."""
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5
    q, k, v, cotangent = (np.float64(x).swapaxes(1, 2) for x in (q, k, v, cotangent))
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    weights, sink = (
        np.exp(scale * q @ k.mT) * mask[:, None],
        0 if sinks is None else np.exp(sinks)[:, None, None],
    )
    total = weights.sum(-1, keepdims=True) + sink
    weights, pulled = weights / total, cotangent @ v.mT
    mean = (weights * pulled).sum(-1, keepdims=True)
    grad_logits = scale * weights * (pulled - mean)
    grad_kv = (grad_logits.mT @ q, weights.mT @ cotangent)
    arrays = [
        weights @ v,
        grad_logits @ k,
        *(x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in grad_kv),
    ]
    return [*(x.swapaxes(1, 2) for x in arrays), (-sink / total * mean).sum((0, 2, 3))]


def both_passes(mix, q, k, v, sinks, cotangent):
    out, pullback = jax.vjp(lambda q, k, v, sinks: mix(q, KV(k, v), sinks), q, k, v, sinks)
    return out, *pullback(cotangent.astype(out.dtype))


def assert_right(run, inputs, mask, real):
    """`real` marks the tokens whose outputs the model uses. Each token's error is held, not only the mean."""
    inputs = (*inputs[:4], inputs[4] * real[..., None, None])
    found, expected = jax.device_get(run(*inputs)), by_hand(*inputs, mask)
    assert np.isfinite(np.float32(found[0])).all()
    for ours, theirs in zip(found[:4], expected, strict=False):
        error, size = (np.linalg.norm(x, axis=(2, 3))[real] for x in (np.float64(ours) - theirs, theirs))
        np.testing.assert_array_less(error, 0.02 * (size + size.mean()))
    if inputs[3] is not None:
        np.testing.assert_allclose(found[4], expected[4], atol=0.1, rtol=0.02)


def causal(layout, *inputs, window=None, execution=OnGpu()):  # noqa: B008
    mix = functools.partial(attention.causal_attention, layout=layout, window=window, execution=execution)
    return both_passes(mix, *inputs)


# (tokens, the tile, window, shared prefixes, sinks, heads)
ROWS = {
    "one_tile": (100, 2048, 33, True, True, SMALL),
    "tiles": (200, 64, None, True, False, SMALL),
    "band": (300, 2048, 129, False, True, SMALL),
}
if cudnn.REAL:  # The real tile, at the widths of real models.
    for name, heads in (("qwen3", QWEN3), ("flash", FLASH)):
        ROWS[f"{name}_one_tile"] = (1024, 2048, None, True, False, heads)
        ROWS[f"{name}_tiles"] = (4500, 2048, None, True, True, heads)
        ROWS[f"{name}_band"] = (4096, 2048, 129, False, True, heads)


@pytest.mark.parametrize("case", ROWS)
def test_random_packings_get_the_right_outputs_and_gradients(case, monkeypatch):
    tokens, tile, window, share, has_sinks, heads = ROWS[case]
    monkeypatch.setattr(attention, "_SHORT_ROW", tile)
    cudnn.change_tiles(monkeypatch, queries=tile, keys=tile)
    monkeypatch.setattr(softmax, "normalize", None)  # Only XLA's paths call it.
    monkeypatch.setattr(flash, "PLAIN", None)
    if heads[2] > gpu.BACKEND.attention_tiles.widest(jax.devices()[0]):
        pytest.skip("cuDNN takes no such heads on this GPU")
    rng, run = np.random.default_rng(0), jax.jit(functools.partial(causal, window=window))
    rows = 2 if tokens < 1000 else 1
    whole = jax.device_get(Layout.causal((rows, tokens))).replace(shared=share)
    for layout in (whole, *(random_layout(rng, rows, tokens, share) for _ in range(rows + 1))):
        q, k, v, sinks, cotangent = random_inputs(rng, rows, tokens, heads)
        inputs = (q, k, v, sinks if has_sinks else None, cotangent)
        assert_right(functools.partial(run, layout), inputs, mask_of(layout, window), layout.real)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 40])
def test_rows_that_are_split_over_devices(window, monkeypatch):
    cudnn.change_tiles(monkeypatch, queries=64, keys=64)
    rng, execution = np.random.default_rng(0), OnGpu(mesh_lib.make_mesh(mesh_lib.MeshConfig(context=2)))
    layout, split = random_layout(rng, 1, 256, False), mesh_lib.partition_spec(None, "sequence")

    def mix(layout, q, kv, sinks):
        return attention.causal_attention(q, kv, sinks, layout=layout, window=window, execution=execution)

    mix = execution.per_device(mix, (split, split, split, mesh_lib.partition_spec()), split)
    run = jax.jit(functools.partial(both_passes, functools.partial(mix, layout)))
    assert_right(run, random_inputs(rng, 1, 256, SMALL), mask_of(layout, window), layout.real)


@pytest.mark.slow
@pytest.mark.parametrize("radius", [None, 5])
def test_an_encoders_two_sided_attention(radius):
    index, ends = np.arange(90), np.repeat([7, 70, 90], [7, 63, 20])
    contexts = visibility.Spans(np.repeat([0, 7, 70], [7, 63, 20])[None], ends[None] - 1)
    mix = functools.partial(
        attention.two_sided_attention, contexts=contexts, radius=radius, execution=OnGpu()
    )
    mask = (ends == ends[:, None]) & (abs(index - index[:, None]) <= (radius or 90))
    inputs = random_inputs(np.random.default_rng(0), 1, 90, SMALL)
    assert_right(jax.jit(functools.partial(both_passes, mix)), inputs, mask[None], np.ones((1, 90), bool))


@pytest.mark.parametrize("window", [None, 50], ids=["pages", "ring"])
def test_a_prefills_chunk_reads_the_cache_through_the_kernel(window, monkeypatch):
    """One row has 64 cached tokens, and the other none."""
    monkeypatch.setattr(softmax, "attend", None)
    execution, config = OnGpu(), AttentionConfig(*SMALL, rope_dim=0, window=window)
    inputs = random_inputs(np.random.default_rng(0), 2, 128, SMALL)
    layout = jax.device_get(Layout.causal((2, 128)))
    start, lengths = Cursor(np.zeros(2, int), np.arange(16).reshape(2, 8)), np.array([64, 0])

    @jax.jit
    def second_chunk(q, k, v, sinks):
        first = KV(k[None, :, :64], v[None, :, :64])
        if window:
            cache = Ring.empty(config, 1, 2, 128, q.dtype, execution).commit(first, start, lengths)
        else:
            cache = Pages.empty(config, 1, 16, q.dtype, execution).commit(first, start, lengths, execution)
        past = (cache, jnp.int32(0), start._replace(lengths=lengths))
        options = {"layout": Layout.causal((2, 64)), "window": window, "execution": execution, "past": past}
        return attention.causal_attention(q[:, 64:], KV(k[:, 64:], v[:, 64:]), sinks, **options)

    mask = mask_of(layout, window)
    mask[1, 64:, :64] = False
    np.testing.assert_allclose(second_chunk(*inputs[:4]), by_hand(*inputs, mask)[0][:, 64:], atol=0.02)


@pytest.mark.slow
def test_a_models_gradient_is_xlas_and_needs_no_second_forward_pass():
    config, rng = dataclasses.replace(MIMO, layers=("window_dense", "global_dense")), np.random.default_rng(0)
    weights = publish(random_params(config), Precision("bfloat16"), OnGpu())
    layout, tokens = random_layout(rng, 2, 64, True), rng.integers(config.vocab_size, size=(2, 64))
    probe = rng.normal(size=(2, 64, config.width)) * layout.real[..., None]

    def gradient(**settings):
        model = Backbone(config, OnGpu(**settings))
        return jax.jit(jax.grad(lambda x: (model.apply({"params": x}, tokens, layout).hidden * probe).sum()))

    found, twin = (jax.tree.map(np.float32, gradient(kernels=name)(weights)) for name in ("auto", "xla"))
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(twin), strict=True):
        assert np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs), path
    mark = "dot_product_attention_fwd[" if cudnn.REAL else "reduce_max["
    kept, again = (str(gradient(remat=name).trace(weights).jaxpr).count(mark) for name in ("matmuls", "full"))
    assert 0 < kept < again


@pytest.mark.cpu
def test_only_tiles_that_are_seen_are_computed_and_only_ragged_ones_get_a_bias(monkeypatch):
    calls = []

    def counted(*operands, **options):
        kind = "bias" * options["variadic_args"][0] + options["mask_type"].name
        jax.debug.callback(lambda: calls.append(kind), ordered=True)
        return cudnn.forward(*operands, **options)

    cudnn.stand_in(monkeypatch, counted)
    cudnn.change_tiles(monkeypatch, queries=64, keys=64)
    # A prefix of one tile, with continuations of 64, 96 and 32 tokens. Then a tile of padding.
    reach = np.repeat([256, 128, 224, 256, 320], [64, 64, 96, 32, 64])[None]
    spans = visibility.row_spans(Layout(np.where(reach < 320, 0, -1), reach, shared=True))
    q, k, v = softmax.by_kv_head(*random_inputs(np.random.default_rng(0), 1, 320, SMALL)[:3])
    jax.jit(lambda: flash.in_spans(q, k, v, spans, None, gpu.BACKEND.attention_tiles))().block_until_ready()
    jax.effects_barrier()
    assert calls == ["CAUSAL", *["NO_MASK", "CAUSAL"] * 2, "NO_MASK", "biasNO_MASK", "biasCAUSAL"]


@pytest.mark.cpu
def test_the_stand_in_reads_its_operands_as_jaxs_own_caller_passes_them(monkeypatch):
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 91000)

    def theirs(q, kv, _):
        options = {"scale": 0.25, "mask_type": cudnn.fused.MaskType.CAUSAL, "qkv_layout": "BNTH"}
        return cudnn.fused.dot_product_attention(*(x.swapaxes(1, 2) for x in (q, *kv)), **options).swapaxes(
            1, 2
        )

    q, k, v, _, cotangent = random_inputs(np.random.default_rng(0), 1, 16, (4, 2, 16, 16))
    run = jax.jit(functools.partial(both_passes, theirs))
    assert_right(run, (q, k, v, None, cotangent), np.tri(16, dtype=bool)[None], np.ones((1, 16), bool))


@pytest.mark.parametrize(("capability", "fused"), [("8.0", False), ("9.0", True), ("10.0", True)])
def test_flashs_heads_are_too_wide_for_an_a100(capability, fused):
    device = type("Gpu", (), {"compute_capability": capability})
    assert (gpu.BACKEND.attention_tiles.widest(device) >= FLASH[2]) == fused


def test_a_long_row_lowers_to_cudnn_with_no_array_of_its_length_squared(monkeypatch):
    monkeypatch.undo()  # JAX's real primitives.
    monkeypatch.setattr(self_check, "passes", lambda trial, mesh: True)
    shapes = [(1, 65536, *x.shape[2:]) for x in random_inputs(np.random.default_rng(0), 1, 1, QWEN3)]
    q, k, v, _, cotangent = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    row = jax.ShapeDtypeStruct((1, 65536), jnp.int32)
    traced = jax.jit(causal).trace(Layout(row, row, True), q, k, v, None, cotangent)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kinds = {f"{bias}Softmax{backward}" for bias in ("", "ScaleBias") for backward in ("", "Backward")}
    assert set(re.findall(r"__cudnn\$fmha(\w+)", text)) == kinds and "dot_general" not in text
    sizes = [
        np.prod([int(x) for x in shape.split("x")]) for shape in set(re.findall(r"<([\dx]+)x[a-z]", text))
    ]
    assert max(sizes) == q.size
