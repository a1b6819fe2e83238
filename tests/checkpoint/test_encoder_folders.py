"""The encoders in MiMo's folders. test_encoder_parity.py checks what they compute."""

import dataclasses
import functools
import json
import math
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from support import released as xiaomi
from support import released_encoders
from support.media import OMNI, VISION, omni_card
from support.models import LLAMA, random_params
from support.released import raw_tensors, rewrite

import mimo_jax
from mimo_jax import mesh, progress
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint import lazy, store
from mimo_jax.checkpoint.huggingface import (
    bundles,
    drafters,
    encoder_configs,
    encoder_names,
    placement,
    released,
    shards,
    tensor_names,
)
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.errors import UserError
from mimo_jax.model.config import AudioConfig, VisionConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.encoders.embedding import encoders_of
from mimo_jax.model.parameters import parameter_shardings
from mimo_jax.training.models import check_shapes

TOKENIZER = "audio_tokenizer/model.safetensors"
OURS = dataclasses.replace(
    OMNI, vision=dataclasses.replace(VISION, sinks="first_patch", fps=0.5, init_std=0.1)
)
params_of = functools.cache(random_params)


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


@pytest.fixture
def release(tmp_path):
    xiaomi.write_release(tmp_path / "release", "v2.6-flash")
    return tmp_path / "release"


def test_the_real_sizes_give_the_published_count_of_v2_5():
    """That of a list of its tensors, which counts the MTP layers and FP8's scales, and not the tokenizer."""
    flash = mimo_jax.load_config("flash").model.architecture
    quantised = [*tensor_names.tensors(flash), *drafters.tensors(DrafterConfig("mtp", block=4), flash)]
    stored = shards.Encoder(flash, released.LAYOUTS["v2.5"], "BF16").bundles(quantised)
    stored += bundles.bundled(encoder_names.tensors(flash))
    shapes = {name: header.shape for bundle in stored for name, header in bundle.headers().items()}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (73_081, 310_775_040_000)
    assert shapes["visual.patch_embed.proj.weight"] == (1280, 3, 2, 16, 16)
    assert shapes["visual.blocks.27.attn.qkv.bias"] == (3072,)


def test_a_releases_three_files_give_its_settings(release):
    config = hf.read_card(release).config
    layers = ("global", "rows", "columns", "columns", "rows", "global")
    prepared = {
        "min_pixels": 256,
        "max_pixels": 4096,
        "fps": 2,
        "mean": (0.5, 0.4, 0.3),
        "std": (0.2, 0.3, 0.25),
    }
    assert config.vision == VisionConfig(16, 24, layers, 4, 2, 64, window=6, patch=4, **prepared)
    own = config.audio.tokenizer
    assert config.audio == AudioConfig(own, 16, 24, layers=2, heads=2, vocab_size=14)
    assert (own.window, own.skip_layer, own.codebooks, own.segment, own.hop) == (4, 2, (12, 8, 8), 600, 80)


@pytest.mark.parametrize("layout", released.LAYOUTS)
def test_encoders_of_ours_survive_every_layout_exactly(tmp_path, layout):
    hf.export(
        hf.ModelCard(OURS), params := params_of(OURS), first := tmp_path / "a", "float32", layout=layout
    )
    card = hf.read_card(first)
    found = hf.read_params(first, card.config)
    assert card.config == OURS and "decoder_up" in found["audio_tokenizer"]
    assert_same(encoders_of(found), encoders_of(params))
    shutil.rmtree(first)  # Nothing has to be copied from it.
    hf.export(card, found, tmp_path / "b")
    assert hf.read_card(tmp_path / "b").config == OURS
    assert_same(hf.read_params(tmp_path / "b", OURS)["audio_tokenizer"], params["audio_tokenizer"])


def test_the_omni_config_comes_back_with_its_weights_and_its_placeholders(tmp_path):
    card = omni_card(mimo_jax.load_config("omni:speech").model.architecture)
    hf.export(card, params := random_params(card.config), tmp_path / "out")
    found = hf.read_card(tmp_path / "out")
    assert (found.config, found.tokenizer.encoders) == (card.config, card.tokenizer.encoders)
    assert found.tokenizer.differs_from(card.tokenizer) is None
    assert_same(hf.read_params(tmp_path / "out", found.config), params)


def test_any_settings_survive_in_any_family():
    rng, omni = np.random.default_rng(0), mimo_jax.load_config("omni").model.architecture
    for _ in range(50):
        layers = tuple(rng.choice(["global", "rows", "columns"], rng.integers(1, 6)).tolist())
        sinks, mean = str(rng.choice(["logit", "first_patch", "none"])), tuple(rng.random(3).tolist())
        vision = dataclasses.replace(omni.vision, layers=layers, sinks=sinks, mean=mean, fps=rng.random())
        parts = {"vision": [vision, None][rng.integers(2)], "audio": [omni.audio, None][rng.integers(2)]}
        config = dataclasses.replace([omni, LLAMA][rng.integers(2)], **parts)
        job = hf.prepare_export(hf.ModelCard(config), "never written")
        documents = json.loads(json.dumps({"config.json": job.hf_config, **job.documents}))
        assert encoder_configs.with_encoders(config.text_only, documents) == config


def test_a_run_streams_its_encoders_out_and_a_mesh_streams_them_in(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bundles, "_SLAB_ELEMENTS", 400)  # Slabs that cut a convolution's rows.
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    devices, params = mesh.make_mesh(mesh.MeshConfig(fsdp=2)), params_of(OURS)
    checkpoint = store.Checkpoint(epath.Path(tmp_path / "run"), "rl", 1)
    policy = jax.device_put(params, parameter_shardings(params, devices))
    checkpoint.save(lambda checkpoint: checkpoint.write({"policy": policy}), {})
    hf.export(hf.ModelCard(OURS), lazy.lazy_params(checkpoint, "policy"), out := tmp_path / "out")
    count = len(raw_tensors(out)) + len(raw_tensors(out / "audio_tokenizer"))
    assert f"export {count}/{count}" in capsys.readouterr().err
    monkeypatch.setattr(placement, "_HOST_BYTES", 3000)
    assert_same(jax.device_get(open_model(out).masters(devices)), params)


def test_a_tokenizer_that_has_moved_is_not_rounded_to_its_sources_type(release, tmp_path):
    card = hf.read_card(release)
    params = hf.read_params(release, card.config)
    params["audio_tokenizer"]["conv1"]["kernel"] += 1e-5
    hf.export(card, params, tmp_path / "out")
    before, after = (raw_tensors(folder / "audio_tokenizer") for folder in (release, tmp_path / "out"))
    assert {name for name in before if before[name] != after[name]} == {"encoder.conv1.weight"}
    assert_same(hf.read_params(tmp_path / "out", card.config)["audio_tokenizer"], params["audio_tokenizer"])


def test_without_its_tokenizer_a_release_sees_and_carries_its_patch_encoder(release, tmp_path, caplog):
    shutil.rmtree(release / "audio_tokenizer")
    mimo_jax.export(release, tmp_path / "out")
    card = hf.read_card(tmp_path / "out")
    assert card.config.vision and not card.config.audio and "Skipping audio_encoder." in caplog.text
    assert raw_tensors(tmp_path / "out") == raw_tensors(release)
    mimo_jax.export(release, tmp_path / "bare", carry="none")
    assert "audio_config" not in hf.read_card(tmp_path / "bare").hf_config


def test_a_config_that_links_out_of_the_model_is_not_published(release, tmp_path):
    (tmp_path / "private.json").write_text('{"password": "x"}')
    (release / "preprocessor_config.json").unlink()
    (release / "preprocessor_config.json").symlink_to(tmp_path / "private.json")
    mimo_jax.export(release, tmp_path / "out")
    assert not any("password" in path.read_text() for path in (tmp_path / "out").rglob("*.json"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("visual.blocks.1.attn.sinks", None, "lack"),
        ("visual.blocks.0.attn.sinks", np.ones(4, np.float32), "no place for"),
        ("speech_embeddings.2.weight", None, "lack"),
        ("visual.patch_embed.proj.weight", np.ones((16, 96), np.float32), r"not \(16, 3, 2, 4, 4\)"),
        ("visual.merger.mlp.0.weight", np.ones((64, 64), np.uint8), "stored as U8"),
        ("encoder.conv2.bias", None, "audio_tokenizer: the weights lack"),
        ("encoder.layers.0.self_attn.k_proj.bias", np.ones(16, np.float32), "no place for"),
        ("encoder.conv1.weight", np.ones((16, 3, 8), np.float32), r"not \(16, 8, 3\)"),
    ],
)
def test_a_wrong_tensor_is_named(release, name, value, message):
    rewrite(release / "audio_tokenizer" if name.startswith("encoder.") else release, {name: value})
    with pytest.raises(UserError, match=message) as refusal:
        hf.check_params(release, hf.read_card(release).config)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("place", "key", "value"),
    [
        ("vision_config", "hidden_act", "gelu"),
        ("vision_config", "out_hidden_size", 8),
        ("vision_config", "num_heads", "4"),
        ("vision_config", "vit_window_attn_types", [0, 2] * 3),
        ("vision_config", "fullatt_block_indexes", None),
        ("processor_config", "fps", "1"),
        ("audio_config", "speech_vocab_size", "14-9-9"),
        ("audio_config", "input_full_attention", False),
        ("audio_config", "audio_channels", 8),
        ("audio_tokenizer/config.json", "encoder_causal", False),
        ("audio_tokenizer/config.json", "encoder_attn_window_size", [3, 3]),
        ("audio_tokenizer/config.json", "codebook_size", 12),
        ("preprocessor_config.json", "image_mean", 0.5),
        ("mimo_jax_encoders", "format_version", 2),
        ("mimo_jax_encoders", "vision", []),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, place, key, value):
    released_encoders.write(tmp_path, xiaomi.WIDTH)
    (tmp_path / "config.json").write_text(json.dumps(xiaomi.config_json("v2.6-flash")))
    path = tmp_path / (place if place.endswith(".json") else "config.json")
    fields = json.loads(path.read_text())
    (fields if place.endswith(".json") else fields.setdefault(place, {}))[key] = value
    path.write_text(json.dumps(fields))
    with pytest.raises(UserError, match=f"{place}: .*{key}"):
        hf.read_card(tmp_path)


def test_a_missing_tokenizer_file_is_named(release):
    (release / TOKENIZER).unlink()
    with pytest.raises(UserError, match=f"lacks {TOKENIZER}"):
        hf.check_params(release, hf.read_card(release).config)


def test_an_architecture_takes_a_source_without_encoders_and_none_with_others():
    check_shapes("source", OMNI.text_only, OMNI)
    check_shapes("source", OMNI, OMNI.text_only)
    wider = dataclasses.replace(OMNI, vision=dataclasses.replace(VISION, ffn_width=48))
    with pytest.raises(UserError, match=r"its visual\.blocks\.0\.mlp\.gate_proj\.weight is \(48, 16\)"):
        check_shapes("source", wider, OMNI)
