"""The encoders against PyTorch models that load the same files. `pytest -s` prints the differences."""

import dataclasses
import importlib.util
import io
import json
import pathlib
import runpy

import jax
import numpy as np
import pytest
from support import released as xiaomi
from support.media import OMNI, VISION, noise, png
from support.models import random_params

from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.data.media.files import open_media
from mimo_jax.data.media.items import Encoders, items_of
from mimo_jax.data.media.rounds import deal, inputs_of
from mimo_jax.model.encoders.audio import AudioPatches
from mimo_jax.model.encoders.audio_tokenizer import AudioTokenizer, Frames
from mimo_jax.model.encoders.embedding import encode, encoders_of
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout

pytestmark = pytest.mark.oracle
XLA = Execution(kernels="xla")


@pytest.fixture(scope="module")
def torch():
    with (torch := pytest.importorskip("torch")).no_grad():
        yield torch


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    xiaomi.write_release(folder := tmp_path_factory.mktemp("encoders") / "release", "v2.6-flash")
    fields = json.loads((folder / "config.json").read_text())
    fields["mimo_jax_encoders"] = {"vision": {"sinks": "first_patch"}}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def opened(folder):
    config = hf.read_card(folder).config
    return config, hf.read_params(folder, config), json.loads((folder / "config.json").read_text())


def state(folder, prefix):
    from safetensors.torch import load_file

    stored = {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}
    return {name.removeprefix(prefix): x.float() for name, x in stored.items() if name.startswith(prefix)}


def assert_close(what, ours, theirs):
    ours, theirs = np.asarray(ours), theirs.numpy()
    print(f"{what}: {np.abs(ours - theirs).max():.1e}, of values up to {np.abs(theirs).max():.1f}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True)


def lossless_video(frames, rate):
    import av

    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        stream = container.add_stream("libx264rgb", rate, options={"crf": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        for frame in (*(av.VideoFrame.from_ndarray(x, "rgb24") for x in frames), None):
            container.mux(stream.encode(frame))
    return file.getvalue()


def prepared(torch, frames, folder, least, most):
    """Qwen2-VL's sizes and order of patches, and PyTorch's bilinear resizing."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    fields = json.loads((folder / "preprocessor_config.json").read_text())
    patch = json.loads((folder / "config.json").read_text())["vision_config"]["patch_size"]
    size = smart_resize(*frames.shape[1:3], 2 * patch, least, most)
    x = torch.tensor(frames).permute(0, 3, 1, 2).double()  # In float32 its sample points are off by 1e-5.
    x = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=False) / 255
    x = (x - torch.tensor(fields["image_mean"])[:, None, None]) / torch.tensor(fields["image_std"])[
        :, None, None
    ]
    t, h, w = len(x) // 2, size[0] // patch, size[1] // patch
    x = x.reshape(t, 2, 3, h // 2, 2, patch, w // 2, 2, patch).permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
    return x.reshape(t * h * w, -1), (t, h, w)


@pytest.mark.parametrize("way", ["imported", "exported"])
def test_the_vit_computes_what_nemos_does(torch, release, tmp_path, way):
    if not (nemo := importlib.util.find_spec("nemo_automodel")):
        pytest.skip("nemo-automodel is not installed")
    # Importing the package would patch transformers.
    code = runpy.run_path(str(pathlib.Path(nemo.origin).parent / "components/models/mimo_v2_flash/vision.py"))
    folder = release
    if way == "exported":
        vision = dataclasses.replace(VISION, layers=(*VISION.layers, "rows"), sinks="first_patch", fps=2.0)
        config = dataclasses.replace(OMNI, vision=dataclasses.replace(vision, max_pixels=1024), audio=None)
        hf.export(
            hf.ModelCard(config), random_params(config), folder := tmp_path / "out", layout="unquantised"
        )
    config, params, fields = opened(folder)
    theirs = code["MiMoVisionTransformer"](fields["vision_config"], dtype=torch.float32)
    theirs.load_state_dict(state(folder, "visual."))

    # One is scaled down to the limit, one to the nearest size, and one up.
    pictures = [noise(131, 83), noise(19, 37, 1), noise(3, 5, 2)]
    frames = np.stack([noise(26, 18, seed) for seed in range(3, 7)])
    media = [open_media(png(x), "image", "a picture") for x in pictures]
    media.append(open_media(lossless_video(frames, 2), "video", "a video"))
    limits = [fields["processor_config"][f"image_{end}_pixels"] for end in ("min", "max")]
    pixels, grids = zip(
        *(prepared(torch, x, folder, *limits) for x in (*(np.stack([x, x]) for x in pictures), frames)),
        strict=True,
    )
    items = [item for each in media for item in items_of(each, Encoders.of(config))]
    (dealt,) = deal(items, 1)
    (row,) = encode(config, XLA, encoders_of(params), inputs_of(dealt, Encoders.of(config)))
    ours = np.concatenate([row[dealt.places[item][1] :][: item.tokens] for item in items])
    assert len(items) == 5 and 4 * items[1].tokens > 2 * config.vision.window + 1
    assert_close(f"ViT, {way}", ours, theirs(torch.cat(pixels), torch.tensor(grids)))


def test_the_patch_encoder_computes_what_qwen2_does_without_its_causal_mask(torch, release):
    transformers, functional = pytest.importorskip("transformers"), torch.nn.functional
    config, params, fields = opened(release)
    own, stored = fields["audio_config"], state(release, "")
    qwen2 = transformers.Qwen2Config(
        vocab_size=1,
        hidden_size=own["input_local_dim"],
        intermediate_size=own["input_local_intermediate_size"],
        num_hidden_layers=own["input_local_layers"],
        num_attention_heads=own["input_local_attn_heads"],
        num_key_value_heads=own["input_local_attn_heads"],
        rope_theta=own["rope_theta"],
        attn_implementation="eager",
    )
    stack = transformers.Qwen2Model(qwen2).eval()
    stack.embed_tokens = None
    stack.load_state_dict(state(release, "audio_encoder.input_local_transformer."))

    codes = np.random.default_rng(0).integers(8, size=(20, 3))
    whole = np.concatenate([codes[:18], codes[[17, 17]]])  # A clip of 18 frames repeats its last.
    x = sum(stored[f"speech_embeddings.{level}.weight"][whole[:, level]] for level in range(3))
    x = stack(inputs_embeds=x.view(5, 4, -1), attention_mask=torch.zeros(5, 1, 4, 4)).last_hidden_state
    up, down = (stored[f"audio_encoder.projection.mlp.{n}.weight"] for n in (0, 2))
    expected = functional.linear(functional.gelu(functional.linear(x.flatten(1), up)), down)
    run = jax.jit(AudioPatches(config.audio, config.width, XLA).apply)
    (ours,) = run({"params": params["audio"]}, codes[None], np.arange(20)[None] < 18)
    assert_close("Patch encoder", ours, expected)


def tokenizer_features(torch, weights, mel):
    """From PyTorch's convolutions, norms and attention. Only their order is this project's reading."""
    functional = torch.nn.functional

    def apply(function, name, x, **options):
        return function(x, weight=weights[f"{name}.weight"], bias=weights.get(f"{name}.bias"), **options)

    def norm(name, x):
        return apply(functional.layer_norm, name, x, normalized_shape=x.shape[-1:])

    x = functional.gelu(apply(functional.conv1d, "conv1", mel.T, padding=1))
    x = functional.gelu(apply(functional.conv1d, "conv2", x, padding=1, stride=2)).T
    places, outputs = torch.arange(len(x)), []
    turns = torch.polar(torch.ones(1), places[:, None] * 1e4 ** -(torch.arange(4) / 4))
    for depth, window in enumerate((3, len(x), 3)):
        layer, behind = f"layers.{depth}", places[:, None] - places
        y = norm(f"{layer}.self_attn_layer_norm", x)
        q, k, v = (
            apply(functional.linear, f"{layer}.self_attn.{n}_proj", y).view(-1, 2, 8).transpose(0, 1)
            for n in "qkv"
        )
        q, k = (torch.view_as_real(torch.complex(*z.chunk(2, -1)) * turns).flatten(2) for z in (q, k))
        y = functional.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind <= window))
        x = x + apply(functional.linear, f"{layer}.self_attn.out_proj", y.transpose(0, 1).flatten(1))
        y = functional.gelu(apply(functional.linear, f"{layer}.fc1", norm(f"{layer}.final_layer_norm", x)))
        outputs.append(x := x + apply(functional.linear, f"{layer}.fc2", y))
    x = functional.pad(norm("layer_norm", x + outputs[1]).T, (0, len(x) % 2))
    return norm(
        "down_sample_norm", functional.gelu(apply(functional.conv1d, "down_sample_layer.0", x, stride=2)).T
    )


def test_the_tokenizers_convolutions_and_pooling_are_pytorchs_at_every_length(torch, release):
    (config, params, _), weights = opened(release), state(release / "audio_tokenizer", "encoder.")
    run = jax.jit(AudioTokenizer(config.audio.tokenizer, XLA).apply)
    mel = np.random.default_rng(0).normal(size=(48, 8)).astype(np.float32)
    for length in (1, 2, 41, 42, 43, 44, 48):
        positions = np.where(np.arange(48) < length, np.arange(48), -1)[None]
        frames = Frames(mel[None] * (positions[..., None] >= 0), Layout(positions, np.full((1, 48), 48)))
        features, quantised, _ = run({"params": params["audio_tokenizer"]}, frames)
        left, count = tokenizer_features(torch, weights, torch.tensor(mel[:length])), -(-length // 4)
        assert_close(f"Tokenizer, {length} frames", features[0, :count], left)
        for level in range(3):
            book = weights[f"quantizer.vq.layers.{level}._codebook.embed"]
            left = left - book[codes := torch.cdist(left, book).argmin(1)]
            np.testing.assert_array_equal(quantised.codes[0, :count, level], codes)
