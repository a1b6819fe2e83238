import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.media import AUDIO, ENCODERS, OMNI, TOKENIZER, VISION, picture, sound, wav
from support.models import random_params

import mimo_jax
from mimo_jax.data.media.files import open_media
from mimo_jax.data.media.items import Encoders, items_of
from mimo_jax.data.media.rounds import Run, deal, inputs_of, rounds_of
from mimo_jax.mesh import make_mesh, sharding
from mimo_jax.model.attention import two_sided_attention
from mimo_jax.model.cache import KV
from mimo_jax.model.config import AudioConfig, VisionConfig
from mimo_jax.model.encoders.audio_tokenizer import AudioTokenizer, Frames, quantise
from mimo_jax.model.encoders.embedding import (
    encode,
    encoders_of,
    init_encoders,
    round_gradient,
    trained_encoder,
)
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.model.parameters import Precision, parameter_shardings, publish
from mimo_jax.model.visibility import Spans
from mimo_jax.rl.media import Inset, Item, Media
from mimo_jax.shapes import laid_out
from pallas_kernels.span_attention import span_attention_reference

XLA = Execution(kernels="xla")
WEIGHTS = encoders_of(random_params(OMNI))


def embeddings(media, config=OMNI, weights=WEIGHTS):
    items, found = [item for each in media for item in items_of(each, Encoders.of(config))], {}
    for dealt in deal(items, 1):
        (row,) = np.asarray(encode(config, XLA, weights, inputs_of(dealt, Encoders.of(config))))
        found |= {item: row[start : start + item.tokens] for item, (_, start) in dealt.places.items()}
    return [found[item] for item in items]


@pytest.mark.parametrize(
    ("name", "merger", "projector"), [("flash", 47_187_200, 134_217_728), ("pro", 57_672_960, 167_772_160)]
)
def test_the_released_encoders_have_their_parameters(name, merger, projector):
    model = mimo_jax.load_config(name).model.architecture
    assert (model.vision, model.audio) == (VisionConfig(), AudioConfig())
    shapes = jax.eval_shape(functools.partial(init_encoders, model), jax.random.key(0))

    def count(encoder, *starts):
        own = {key: x for key, x in shapes[encoder].items() if key.startswith(starts)}
        return sum(x.size for x in jax.tree.leaves(own))

    assert (count("vision", "patches", "layers"), count("vision", "norm", "merger")) == (681_407_232, merger)
    parts = [count("audio", *starts) for starts in (["tables"], ["layers", "norm"], ["projector"])]
    assert parts == [26_214_400, 100_695_040, projector]
    assert count("audio_tokenizer", "codebook") == 4_587_520
    assert count("audio_tokenizer", "") == 307_927_040 + 4_587_520


@pytest.mark.parametrize("kernels", ["xla", "interpret"])
@pytest.mark.parametrize("radius", [3, 20, None])
def test_two_sided_attention_matches_its_twin(kernels, radius):
    rng, own = np.random.default_rng(0), np.arange(70)[None]
    q, k, v, sinks = (np.float32(rng.normal(size=s)) for s in [(1, 70, 4, 8), *[(1, 70, 2, 8)] * 2, 4])
    first, last = (np.repeat([bounds], [45, 1, 24], 1) for bounds in ([0, 45, 46], [44, 45, 69]))
    near = {"first": np.maximum(first, own - (radius or 99)), "last": np.minimum(last, own + (radius or 99))}
    options = {"contexts": Spans(first, last), "radius": radius, "execution": Execution(kernels=kernels)}

    def both(attend):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(attend(*x)).sum()))((q, k, v, sinks))

    found = both(lambda q, k, v, sinks: two_sided_attention(q, KV(k, v), sinks, **options))
    expected = both(lambda q, k, v, sinks: span_attention_reference(q, k, v, sinks=sinks, **near))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


@pytest.mark.parametrize(
    "media",
    [
        [picture(12, 8), picture(8, 20, 1), picture(4, 4, 2), picture(16, 12, 3)],
        [sound(0.55), sound(1.595, 1), sound(0.012, 2), sound(0.315, 3)],  # Two fill their last token.
    ],
)
def test_an_embedding_does_not_depend_on_its_neighbours(media):
    for together, one in zip(embeddings(media), media, strict=True):
        np.testing.assert_allclose(together, embeddings([one])[0], atol=1e-5 * np.abs(together).max())


def test_local_layers_take_arithmetic_and_memory_linear_in_the_patches():
    def cost(layers, columns):
        config = dataclasses.replace(OMNI, vision=dataclasses.replace(VISION, layers=layers), audio=None)
        shapes = jax.eval_shape(functools.partial(init_encoders, config), jax.random.key(0))
        (dealt,) = deal(items_of(picture(), ENCODERS), 1)
        inputs = inputs_of(dealt._replace(tokens=columns), ENCODERS)
        compiled = encode.lower(config, dataclasses.replace(XLA, unroll=True), shapes, inputs).compile()
        return np.array([compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes])

    assert (cost(("rows", "columns"), 640) < 10.5 * cost(("rows", "columns"), 64)).all()


def test_mixed_sizes_are_dealt_evenly_into_a_few_shapes():
    rng, lengths = np.random.default_rng(0), set()
    for _ in range(200):
        sizes = np.exp(rng.uniform(0, rng.uniform(1, 9), rng.integers(1, 60))).astype(int).tolist()
        items = [Item(Media("image", str(n)), 0, (2, 2 * size), size) for n, size in enumerate(sizes)]
        deals = list(deal(items + items[:5], 4))
        assert sorted(item.media.digest for dealt in deals for item in dealt.places) == sorted(
            map(str, range(len(sizes)))
        )
        for dealt in deals:
            used = np.zeros((4, dealt.tokens), int)
            for item, (device, start) in dealt.places.items():
                used[device, np.arange(start, start + item.tokens)] += 1
            assert used.max() == 1 and np.ptp(used.sum(1)) <= max(item.tokens for item in dealt.places)
            lengths.add(dealt.tokens)
    assert lengths == {32, 128, 512, 1024, 2048, 4096, 8192}


@pytest.mark.parametrize("seconds", [0.16, 1, 7.3, 61])
def test_the_released_rates_are_25_and_6_25_hertz(seconds):
    items = items_of(Media("audio", "", seconds=seconds), Encoders(audio=AudioConfig()))
    assert sum(item.shape[0] for item in items) == 1 + round(100 * seconds)
    assert sum(item.tokens for item in items) == int(6.25 * seconds) + 1
    assert len(items) == 1 + (seconds > 60)


@functools.partial(jax.jit, static_argnums=1)
def tokenized(mel, config=TOKENIZER):
    frames = Frames(mel, Layout.causal(mel.shape[:2]))
    return AudioTokenizer(config, XLA).apply({"params": WEIGHTS["audio_tokenizer"]}, frames)


def test_the_tokenizer_looks_ahead_only_as_far_as_its_convolutions():
    """Code t is of the mel frames 4t to 4t + 3. It sees one more, and all before."""
    mel = np.random.default_rng(0).normal(size=(1, 64, TOKENIZER.bands)).astype(np.float32)
    features, quantised, _ = jax.device_get(tokenized(mel))
    assert quantised.codes.shape == (1, 16, 3)
    for frame in (0, 20, 21, 24, 63):
        changed = np.asarray(tokenized(np.float32(mel + 3 * (np.arange(64) == frame)[:, None]))[0])
        moved = np.abs(changed - features).max(-1)[0] > 0
        np.testing.assert_array_equal(moved, 4 * np.arange(16) + 4 >= frame)


def test_each_level_takes_the_nearest_codeword_to_what_is_left():
    rng = np.random.default_rng(0)
    features, *books = (np.float32(rng.normal(size=s)) for s in [(1, 50, 4), (9, 4), (5, 4), (7, 4)])
    found, left = jax.device_get(jax.jit(quantise)(features, books)), features[0]
    for level, book in enumerate(books):
        codes = np.linalg.norm(left[:, None] - book, axis=-1).argmin(1)
        left = left - book[codes]
        np.testing.assert_array_equal(found.codes[0, :, level], codes)
        np.testing.assert_allclose(found.sums[0, :, level], features[0] - left, atol=1e-5)


def test_a_long_sound_is_encoded_in_independent_segments():
    audio = dataclasses.replace(AUDIO, tokenizer=dataclasses.replace(TOKENIZER, segment=32))
    config = dataclasses.replace(OMNI, audio=audio)
    content = bytearray(wav(0.7))
    content[100:2100] = bytes(2000)  # An eighth of a second, in the first segment.
    parts, others = (embeddings([x], config) for x in (sound(0.7), open_media(bytes(content), "audio", "")))
    assert [len(part) for part in parts] == [2, 2, 1]
    assert [np.array_equal(*pair) for pair in zip(parts, others, strict=True)] == [False, True, True]


@pytest.mark.parametrize("media", [picture(), sound()])
def test_the_gradient_has_a_program_in_bfloat16_on_a_mesh(media):
    execution = Execution(mesh := make_mesh())
    weights = publish.eval_shape(WEIGHTS, Precision("bfloat16"), execution)
    (item,) = items_of(media, ENCODERS)
    (round,) = rounds_of([Run(0, Inset(0, item), 0, item.tokens)], (1, 8), ENCODERS, 1)
    inputs = laid_out(weights, parameter_shardings(weights, mesh)), jax.device_put(round, sharding(mesh))
    found = jax.jit(functools.partial(round_gradient, OMNI, execution)).eval_shape(
        *inputs, jnp.zeros((1, 8, 32))
    )
    assert jax.tree.structure(found) == jax.tree.structure(weights[trained_encoder(round.inputs)])
