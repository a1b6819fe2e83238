"""Xiaomi's layouts, in and out. The checkpoints, and the values that they hold, come from `support`."""

import dataclasses
import fnmatch
import json
import os
import pickle
import runpy
import shutil
import zipfile

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from flax import traverse_util
from support import released as xiaomi
from support.drafters import random_drafter
from support.models import MIMO, random_params
from support.released import raw_tensors, rewrite

import mimo_jax
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint.huggingface import (
    bundles,
    drafters,
    mask_file,
    placement,
    quantisation,
    released,
    tensor_names,
)
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.errors import UserError
from mimo_jax.mesh import make_mesh
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.drafter import DrafterConfig, make_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import ENCODERS, Precision, publish
from pallas_kernels.mxfp4 import mxfp4_qdq_reference

QKV, EXPERT = "model.layers.0.self_attn.qkv_proj.weight", "model.layers.1.mlp.experts.1.up_proj.weight"
SHARD = "model_pp0_ep1_shard0.safetensors"
rounded = jax.jit(mxfp4_qdq_reference, static_argnames="max_exponent_span")


@pytest.fixture
def make(tmp_path):
    def make(release="v2.6-flash"):
        return tmp_path / release, xiaomi.write_release(tmp_path / release, release)

    return make


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def read(folder):
    return hf.read_params(folder, hf.read_card(folder).config)


def assert_holds(weights, values):
    for tensor in (tensor for tensor in weights.tensors if not tensor.path.startswith(ENCODERS)):
        np.testing.assert_array_equal(np.float32(weights(tensor)), values[tensor.name], tensor.name)


@pytest.mark.parametrize("release", xiaomi.RELEASES)
def test_a_release_decodes_to_its_values(make, release, monkeypatch):
    monkeypatch.setattr(bundles, "_SLAB_ELEMENTS", 100 * xiaomi.WIDTH)  # Slabs that cut blocks and shards.
    folder, values = make(release)
    config, params = hf.read_card(folder).config, read(folder)
    assert_holds(hf.open_backbone(folder, config), values)
    assert_holds(hf.open_drafter(folder, drafters.find_mtp(epath.Path(folder), config), config), values)
    for depth, kind in enumerate(("global_dense", "window_moe")):
        for name in "qkv":
            kernel = params["layers"][kind]["attention"][name]["kernel"][0]
            assert_same(kernel, values[f"model.layers.{depth}.self_attn.{name}_proj.weight"].T)
    assert_same(params["layers"]["window_moe"]["ffn"]["experts"]["up"][0, 1], values[EXPERT].T)
    assert config.window_attention == AttentionConfig(
        4, 4, 192, 128, 64, window=5, sinks=True, value_scale=0.707
    )


@pytest.mark.parametrize(
    ("name", "parameters", "global_qkv", "global_scales", "window_scales"),
    [
        ("flash", 308_778_780_864, (13568, 4096), (108, 32), (116, 32)),
        ("pro", 1_021_248_126_336, (27136, 6144), (216, 48), (216, 48)),
    ],
)
def test_the_real_sizes_give_the_released_shapes(name, parameters, global_qkv, global_scales, window_scales):
    fields = runpy.run_path(f"{os.path.dirname(__file__)}/../../configs/models/{name}.py")[
        "get_config"
    ]().to_dict()
    fields |= {key: AttentionConfig(**fields[key]) for key in ("global_attention", "window_attention")}
    fields |= {"vision": None, "audio": None}
    config, layout = ModelConfig(**fields | {"moe": MoEConfig(**fields["moe"])}), released.LAYOUTS["v2.6"]
    tensors = tensor_names.tensors(config)
    assert sum(np.prod(tensor.shape) for tensor in tensors) == parameters
    attention = [tensor for tensor in tensors if ".self_attn." in tensor.name]
    fused = {b.names[0]: b for b in released.bundles_in(layout, attention, config, bool)}
    headers = [
        [h.shape for h in dataclasses.replace(fused[name], dtype=bundles.FP8).headers().values()]
        for name in (QKV, QKV.replace(".0.", ".1."))
    ]
    assert headers[0] == [global_qkv, global_scales] and headers[1][1] == window_scales
    sizes = {"mtp": DrafterConfig("mtp", block=2), "dflash": DrafterConfig()}
    counts = [
        sum(np.prod(t.shape) for t in drafters.tensors(d, config) if t.path != "mask") for d in sizes.values()
    ]
    assert counts == ([329_273_408, 1_468_057_152] if name == "flash" else [644_905_088, 2_768_316_288])


def test_the_quantisers_give_the_known_bytes():
    codes, scales = quantisation.encode_fp8(np.float32([[3.5, -1, 0.3, 0.01, 1e-5, 0, 0]]), (128, 5))
    assert codes.view(np.uint8).tolist() == [[126, 240, 98, 58, 1, 0, 0]] and scales.tolist() == [[2**-7, 1]]
    values = np.pad(np.float32([[6.5, -3.2, 2.5, 1.3, 0.75, -0.3, 0.2]]), ((0, 0), (0, 25)))
    codes, scales = quantisation.encode_mxfp4(values, None)
    assert np.asarray(codes).tobytes()[:4].hex() == "d7349200" and scales.tolist() == [[127]]


@pytest.mark.parametrize("release", xiaomi.RELEASES)
def test_an_export_repeats_every_byte_of_a_release(make, release, tmp_path, caplog):
    folder, _ = make(release)
    mimo_jax.export(folder, out := tmp_path / "out")
    assert raw_tensors(out) == raw_tensors(folder)
    assert hf.read_card(out).hf_config.items() >= xiaomi.config_json(release).items()
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == raw_tensors(folder).keys()
    assert index["metadata"].get("tp_size") == (
        None if release == "v2-flash" else xiaomi.RELEASES[release][0]
    )
    if release.startswith("v2.6"):
        assert "Skipping audio_tokenizer/decoder.dconv1.conv.weight and" in caplog.text
        assert raw_tensors(out / "audio_tokenizer") == raw_tensors(folder / "audio_tokenizer")
        for name in ("audio_tokenizer/config.json", "preprocessor_config.json"):
            assert json.loads((out / name).read_text()) == json.loads((folder / name).read_text())
        assert raw_tensors(out / "dflash") == raw_tensors(folder / "dflash")
        assert json.loads((out / "dflash/config.json").read_text()) == xiaomi.dflash_json(release)
        for name in (*xiaomi.FILES, "dflash/mask_embedding.pt"):
            assert (out / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize("release", ["v2-flash", "v2.6-pro"])
def test_loaded_weights_are_encoded_again_in_the_same_layout(make, release, tmp_path):
    folder, _ = make(release)
    hf.export(hf.read_card(folder), params := read(folder), out := tmp_path / "out", shard_bytes=10**5)
    before, after = raw_tensors(folder), raw_tensors(out)
    for name, tensor in after.items():
        assert (tensor["dtype"], tensor["shape"]) == (before[name]["dtype"], before[name]["shape"])
        if tensor["dtype"] in ("U8", "BF16"):
            assert tensor["data"] == before[name]["data"], name
    assert {name for name in before if "mtp" not in name} <= after.keys()
    # E4M3 has three bits of mantissa, and its smallest step is 2^−9 of a scale.
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2**-4, atol=2e-6), read(out), params)


def test_compute_weights_are_read_without_masters_and_equal_published_ones(make, monkeypatch):
    source, execution = open_model(make()[0]), Execution(make_mesh())
    precision = source.precision("bfloat16")
    assert precision.mxfp4 and not open_model(make("v2.5")[0]).precision("bfloat16").mxfp4
    published = publish(source.masters(execution.mesh), precision, execution)
    monkeypatch.setattr(placement, "_HOST_BYTES", 30_000)  # So that some leaves take each way to a device.
    assert_same(source.weights(precision, execution), published)


def test_a_plain_re_export_is_read_once_its_order_is_named(make):
    folder, values = make("v2.5")
    config, plain = hf.read_card(folder).config, {}
    for name in (name for name in raw_tensors(folder) if name.endswith("qkv_proj.weight")):
        parts = [values[name.replace("qkv", part)] for part in "qkv"]
        plain |= {name: np.concatenate(parts), f"{name}_scale_inv": None}
    rewrite(folder, plain)
    with pytest.raises(UserError, match=rf'{QKV} is not in FP8.*"qkv_shards" to 1 .* or to 2'):
        read(folder)
    update_json(folder / "config.json", qkv_shards=1)
    assert_holds(hf.open_backbone(folder, config), values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QKV}_scale_inv": None}, f"lack {QKV}_scale_inv"),
        ({f"{EXPERT}_scale": None}, f"lack {EXPERT}_scale"),
        ({"lm_head.weight_scale_inv": np.ones((1, 2), np.float32)}, "no place for lm_head.weight_scale_inv"),
        ({"video.weight": np.ones(2, np.float32)}, "no place for video.weight"),
        (
            {f"{QKV}_scale_inv": np.ones((11, 2), np.float32)},
            r"_inv has shape \(11, 2\), not \(12, 2\).*qkv_shards",
        ),
        ({EXPERT: np.ones((32, 160), np.uint8)}, rf"{EXPERT} has shape \(32, 160\), not \(32, 80\)"),
        (
            {EXPERT: np.ones((32, 20), np.int32)},
            f"{EXPERT} is stored as I32, which is an unknown quantisation",
        ),
        (
            {f"{EXPERT}_scale": np.ones((32, 5), jnp.float8_e4m3fn)},
            f"{EXPERT}_scale is stored as F8_E4M3, not U8",
        ),
        ({"model.mtp.layers.1.hnorm.weight": None}, "lack model.mtp.layers.1.hnorm.weight"),
        ({"model.mtp.layers.7.hnorm.weight": np.ones(2, np.float32)}, "has 8 MTP layers"),
    ],
)
def test_a_wrong_tensor_is_named(make, changes, message):
    folder, _ = make()
    shutil.rmtree(folder / "dflash")
    rewrite(folder, changes)
    with pytest.raises(UserError, match=message):
        hf.check_params(folder, hf.read_card(folder).config)


def replacing(old, new):
    return lambda content: content.replace(old.encode(), new.encode())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD, lambda old: old[:-1], f"{SHARD} is cut off or damaged .*ends after the file does"),
        (SHARD, lambda old: old[:100], f"{SHARD} is cut off"),
        (SHARD, None, f"lacks {SHARD}"),
        ("config.json", replacing('"fp8"', '"awq"'), "config.json: the quantisation with quant_method='awq'"),
        ("config.json", replacing('"mxfp4"', '"nvfp4"'), "store_dtype='nvfp4' is not supported"),
        ("config.json", replacing("e4m3", "e5m2"), "fmt='e5m2' is not supported"),
        ("config.json", replacing("[128, 128]", "null"), "weight_block_size=None is not supported"),
        ("config.json", replacing("fused_qkv", "packed"), "attention_projection_layout='packed'"),
        (
            "config.json",
            replacing('"fused_qkv"', '"split"'),
            f"lack .*k_proj.weight and 5 more, and hold {QKV}",
        ),
        (
            "model.safetensors.index.json",
            replacing('"tp_size": 2', '"tp_size": 4'),
            "4 shards cannot hold 2 KV",
        ),
        ("model.safetensors.index.json", replacing('"tp_size": 2', '"tp_size": 1'), "scale_inv has shape"),
        ("dflash/config.json", lambda old: old[:-9], "dflash/config.json is not valid JSON"),
        (
            "dflash/config.json",
            replacing('"head_dim": 128', '"head_dim": 64'),
            "head_dim is 64, which does not",
        ),
        ("dflash/config.json", replacing('"is_causal": false', '"is_causal": true'), "is_causal is True"),
        ("dflash/config.json", replacing("      0\n", "      2\n"), "taps layer 2, and the model has 2"),
        ("dflash/config.json", replacing("0.5", "NaN"), "partial_rotary_factor must be a number.* not nan"),
        ("dflash/config.json", replacing("block_size", "size"), "block_size is missing"),
        ("dflash/dflash_draft_model.safetensors", lambda old: old[:-2], "draft_model.safetensors is cut off"),
        ("dflash/mask_embedding.pt", lambda old: old[:-30], "mask_embedding.pt is not one vector of 160"),
        ("dflash/mask_embedding.pt", None, "mask vector, is missing"),
    ],
)
def test_a_damaged_file_is_named(make, name, change, message):
    folder, _ = make()
    (folder / name).write_bytes(change((folder / name).read_bytes())) if change else (folder / name).unlink()
    with pytest.raises(UserError, match=message):
        hf.check_params(folder, hf.read_card(folder).config)


def test_a_mask_file_that_holds_an_object_is_refused_and_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(tmp_path / "mask.pt", "w") as archive:
        archive.writestr("mask/data.pkl", pickle.dumps({"embedding": Maker()}, 2))
    with pytest.raises(UserError, match=r"holds an object of '\w+ mkdir'"):
        mask_file.read_mask(epath.Path(tmp_path / "mask.pt"), 4)
    assert not (tmp_path / "made").exists()


def test_the_drafter_is_dflash_or_else_mtp(make):
    folder, values = make()
    source = open_model(folder)
    settings = {"taps": 1, "tap_layers": (0,), "value_scale": 0.612, "norm_eps": 1e-6}
    assert source.drafter == DrafterConfig(layers=1, block=4, window=16, **settings)
    module = make_drafter(source.drafter, source.card.config, Execution())
    heads = AttentionConfig(4, 4, 128, 128, 64, window=16, sinks=True, value_scale=0.612, qk_norm=True)
    assert (module.config.attention(module.backbone), module.backbone.norm_eps) == (heads, 1e-6)
    assert source.drafter.tapped(source.card.config) == (0,)
    params = jax.device_get(source.drafter_masters(make_mesh()))
    assert_same(params["mask"], np.float32(xiaomi.MASK))
    assert_same(params["fuse"]["kernel"], values["fc.weight"].T)
    assert_same(params["context_norm"]["scale"], values["hidden_norm.weight"])
    assert_same(
        params["blocks_0"]["attention"]["k_norm"]["scale"], values["layers.0.self_attn.k_norm.weight"]
    )

    shutil.rmtree(folder / "dflash")
    source = open_model(folder)
    assert source.drafter == DrafterConfig("mtp", block=3, window=5)
    depth = jax.device_get(source.drafter_masters(make_mesh()))["depths_1"]
    assert_same(depth["embedding_norm"]["scale"], values["model.mtp.layers.1.enorm.weight"])
    assert_same(depth["block"]["ffn_norm"]["scale"], values["model.mtp.layers.1.pre_mlp_layernorm.weight"])
    assert_same(
        depth["block"]["attention"]["v"]["kernel"], values["model.mtp.layers.1.self_attn.v_proj.weight"].T
    )


@pytest.mark.parametrize(
    "drafter",
    [
        DrafterConfig(layers=2, block=3, window=8, taps=9, vocabulary=7, temperature=0.0),
        DrafterConfig("mtp", block=3, window=8, vocabulary=7),
    ],
    ids=lambda drafter: drafter.kind,
)
def test_a_model_of_ours_goes_out_with_its_drafter(tmp_path, drafter):
    params, own = random_params(MIMO), random_drafter(drafter, MIMO)
    hf.export(hf.ModelCard(MIMO), params, tmp_path / "out", layout="unquantised", drafter=(drafter, own))
    source = open_model(tmp_path / "out")
    assert (source.card.config, source.drafter) == (MIMO, drafter)
    assert_same(read(source.folder), params)
    assert_same(hf.on_host(hf.open_drafter(source.folder, drafter, MIMO)), own)


def test_a_pointer_is_left_out_with_a_warning(tmp_path, caplog):
    pointer = (DrafterConfig("pointer", vocabulary=7), {})
    hf.export(
        hf.ModelCard(MIMO), random_params(MIMO), tmp_path / "out", layout="unquantised", drafter=pointer
    )
    assert "no layout holds a pointer" in caplog.text and open_model(tmp_path / "out").drafter is None


@pytest.mark.parametrize("layout", ["plain", "v2.6"])
def test_experts_go_out_rounded_as_they_were_trained(tmp_path, layout):
    params = random_params(MIMO)
    up = params["layers"]["window_moe"]["ffn"]["experts"]["up"]
    up[..., 0] *= 2**-6  # So that the span matters.
    job = hf.prepare_export(hf.ModelCard(MIMO), tmp_path / "out", layout=layout)
    hf.write_export(job, params, trained=Precision(mxfp4=True, mxfp4_exponent_span=3))
    found = read(tmp_path / "out")["layers"]["window_moe"]["ffn"]["experts"]["up"]
    assert_same(found, np.asarray(rounded(up, max_exponent_span=3)))
    assert not np.array_equal(found, rounded(up))


@pytest.mark.parametrize(
    ("changes", "layout", "message"),
    [
        ({}, "v2.7", "layout is 'v2.7'"),
        (
            {"moe": MoEConfig(8, 2, 24)},
            "v2.6",
            "down_proj.weight has 24 inputs; MXFP4 needs a multiple of 32",
        ),
        (
            {"global_attention": AttentionConfig(4, 1, 12, 8, 4, qk_norm=True)},
            "v2.5",
            "qk_norm=False instead",
        ),
    ],
)
def test_a_model_that_a_layout_cannot_hold_is_refused(tmp_path, changes, layout, message):
    config = dataclasses.replace(MIMO, **changes)
    leaves = {tensor.path: np.ones(tensor.leaf_shape, np.float32) for tensor in tensor_names.tensors(config)}
    params = traverse_util.unflatten_dict(leaves, sep="/")
    with pytest.raises(UserError, match=message):
        hf.export(hf.ModelCard(config), params, tmp_path / "out", layout=layout)
    assert not (tmp_path / "out").exists()


def test_a_longer_context_reaches_the_exported_config(make, tmp_path):
    folder, _ = make()
    card = hf.read_card(folder)
    heads = dataclasses.replace(card.config.global_attention, rope_theta=2e7)
    config = dataclasses.replace(card.config, global_attention=heads, max_positions=8192)
    job = hf.prepare_export(dataclasses.replace(card, config=config), tmp_path / "out")
    changed = {"rope_theta": 2e7, "max_position_embeddings": 8192}
    assert job.hf_config.items() >= changed.items() and job.hf_config["partial_rotary_factor"] == 0.334
    job = hf.prepare_export(dataclasses.replace(card, config=config), tmp_path / "out", layout="plain")
    assert job.hf_config.items() >= (changed | {"attention_chunk_size": 4}).items()


def test_a_source_that_has_gone_can_be_named_again_or_done_without(make, tmp_path):
    folder, _ = make()
    hf.write_card(hf.read_card(folder), tmp_path / "card")  # As a workdir keeps it.
    card, params = hf.read_card(tmp_path / "card"), read(folder)
    moved, other = folder.rename(tmp_path / "moved"), make("v2.5")[0]
    with pytest.raises(
        UserError, match=r"cannot copy audio_tokenizer/README.md and 3 more .*no such folder.*--carry=none"
    ):
        hf.export(card, params, tmp_path / "out")
    with pytest.raises(UserError, match="lacks audio_tokenizer/README"):
        hf.export(card, params, tmp_path / "out", carry=str(other))
    hf.export(card, params, tmp_path / "whole", carry=str(moved))
    assert raw_tensors(tmp_path / "whole").keys() == raw_tensors(moved).keys()
    hf.export(card, params, bare := tmp_path / "bare", carry="none")
    assert raw_tensors(bare).keys() == {name for name in raw_tensors(moved) if "mtp" not in name}
    assert hf.read_card(bare).config == card.config and "auto_map" not in hf.read_card(bare).hf_config
    assert not any("decoder" in name for name in raw_tensors(bare / "audio_tokenizer"))


@pytest.mark.parametrize("link", ["audio_tokenizer/README.md", "audio_tokenizer", "model_mtp.safetensors"])
def test_a_link_is_followed_only_within_the_model(make, tmp_path, link):
    folder, _ = make()
    repo = tmp_path / "cache/models--owner--name"  # As the hub's client lays it out.
    (repo / "blobs").mkdir(parents=True)
    for number, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        (cached := repo / "snapshots/commit" / path.relative_to(folder)).parent.mkdir(
            parents=True, exist_ok=True
        )
        cached.symlink_to(os.path.relpath(shutil.copy(path, repo / f"blobs/{number}"), cached.parent))
    mimo_jax.export(repo / "snapshots/commit", tmp_path / "whole")
    assert raw_tensors(tmp_path / "whole") == raw_tensors(folder)

    (folder / link).symlink_to((folder / link).rename(tmp_path / "private"))
    with pytest.raises(UserError, match=f"{link}.* is a link that leads out of the model"):
        mimo_jax.export(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("release", ["v2-flash", "v2.5"])
def test_mtp_layers_go_out_beside_a_new_dflash(make, release, tmp_path):
    folder, _ = make(release)
    card, params, dflash = hf.read_card(folder), read(folder), DrafterConfig(layers=1, taps=1)
    hf.export(card, params, out := tmp_path / "out", drafter=(dflash, random_drafter(dflash, card.config)))
    assert open_model(out).drafter == dflash
    assert (mtp := {n: t for n, t in raw_tensors(folder).items() if "mtp" in n}) and all(
        raw_tensors(out)[name] == tensor for name, tensor in mtp.items()
    )
    own = open_model(folder).drafter
    shutil.rmtree(folder)  # A model that still has them needs no source.
    assert hf.prepare_export(card, tmp_path / "other", drafter=own).source is None


@pytest.mark.parametrize(("release", "kept"), [("v2.6-flash", True), ("v2-flash", False)])
def test_xiaomis_code_goes_only_with_a_layout_that_it_reads(make, tmp_path, caplog, release, kept):
    folder, _ = make(release)
    (folder / "modeling_mimo_v2.py").write_text("")
    job = hf.prepare_export(hf.read_card(folder), tmp_path / "out", layout="unquantised")
    assert ("modeling_mimo_v2.py" in job.carries.files) == kept != ("Leaving out modeling" in caplog.text)


def test_a_release_keeps_its_other_fields_on_the_way_through_the_plain_layout(make, tmp_path):
    folder, _ = make()
    mimo_jax.export(folder, tmp_path / "plain", layout="plain")
    mimo_jax.export(tmp_path / "plain", tmp_path / "back", layout="unquantised")
    before, after = hf.read_card(folder), hf.read_card(tmp_path / "back")
    assert after.config == before.config and "layer_types" not in after.hf_config
    for key in ("vision_config", "audio_config", "processor_config", "attention_chunk_size"):
        assert after.hf_config[key] == before.hf_config[key]
    assert_same(read(tmp_path / "back"), read(folder))


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"block": 2.5}, "block is 2.5; give a whole number"),
        ({"tap_layers": [0.5]}, "tap_layers is 0.5"),
        ({"rope_theta": float("inf")}, "rope_theta must be finite"),
        ({"kind": "mtp"}, "these are the files of dflash"),
        ({"kind": "eagle"}, "kind is 'eagle'; choose from"),
        ({"blok": 3}, "did you mean 'block'"),
        ([3], "must be a JSON object"),
    ],
)
def test_a_drafters_own_settings_are_checked(make, own, message):
    folder, _ = make("v2.6-pro")
    update_json(folder / "dflash/config.json", mimo_jax_drafter=own)
    with pytest.raises(UserError, match=f"dflash/config.json: mimo_jax_drafter.*{message}"):
        _ = open_model(folder).drafter


@pytest.mark.parametrize(
    "changes",
    [
        {"stop_tokens": None},
        {"stop_tokens": ["a"]},
        {"hf_config": 3},
        {"origin": [1]},
        {"origin": {"files": []}},
    ],
    ids=str,
)
def test_a_damaged_card_is_named(tmp_path, changes):
    hf.write_card(hf.ModelCard(MIMO), tmp_path)
    update_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=r"config\.json: it is not as mimo-jax wrote it"):
        hf.read_card(tmp_path)


def test_a_card_with_an_infinite_number_is_refused(tmp_path):
    hf.write_card(hf.ModelCard(MIMO), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["config"]
    config["global_attention"]["rope_theta"] = float("inf")
    update_json(tmp_path / "config.json", config=config)
    with pytest.raises(UserError, match=r"config\.global_attention\.rope_theta must be finite"):
        hf.read_card(tmp_path)
    assert mimo_jax.load_config({"ppo": {"high": float("inf")}, "loss": "ppo"}).ppo.high == float("inf")


def test_a_hub_model_comes_with_its_subfolders(make, tmp_path, monkeypatch):
    folder, snapshot = make()[0], tmp_path / ("a" * 40)

    def snapshot_download(repo, revision, allow_patterns):
        for name in files(folder):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / name, snapshot / name)
        return str(snapshot)

    def files(folder):
        return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert open_model("owner/name", weights=False).drafter.kind == "dflash"
    assert not any(name.endswith(".safetensors") for name in files(snapshot))
    origin = open_model("owner/name").card.origin
    assert files(snapshot) == files(folder) and (origin.location, origin.revision) == ("owner/name", "a" * 40)

    card, params = open_model("owner/name").card, read(snapshot)
    shutil.rmtree(snapshot)  # An export fetches only what it copies.
    hf.export(card, params, tmp_path / "out")
    assert raw_tensors(tmp_path / "out").keys() == raw_tensors(folder).keys()
    large = {name for name in files(snapshot) if name.endswith(".safetensors")}
    assert large == {"model_mtp.safetensors", "audio_tokenizer/model.safetensors"}


@pytest.mark.parametrize(
    ("changes", "need"),
    [
        ({"centered_norms": True}, "centered_norms=False instead of True"),
        (
            {"global_attention": dataclasses.replace(MIMO.global_attention, qk_norm=True)},
            "global_attention.qk_norm=False instead of True",
        ),
    ],
)
def test_a_model_that_would_be_read_back_as_another_is_refused(tmp_path, changes, need):
    card = hf.ModelCard(dataclasses.replace(MIMO, **changes))
    with pytest.raises(UserError, match=f"cannot describe this model: they need {need}"):
        hf.prepare_export(card, tmp_path, layout="unquantised")
