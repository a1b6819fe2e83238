import dataclasses
import errno
import json
import os
import shutil

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

from mimo_jax import storage
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint.huggingface import tensor_names
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig, RopeScaling

CONFIG = ModelConfig(
    vocab_size=12,
    width=16,
    ffn_width=24,
    layers=("global_dense", "window_moe", "global_moe", "window_moe"),
    global_attention=AttentionConfig(4, 1, 12, 8, 4),
    window_attention=AttentionConfig(4, 2, 12, 8, 4, window=5, sinks=True),
    moe=MoEConfig(4, 2, 10),
)
CARD = hf.ModelCard(CONFIG, Tokenizer.characters("abc"), stop_tokens=(1, 3))
NORM = "model.norm.weight"


def random_params(config):
    rng = np.random.default_rng(0)
    shapes = {tensor.path: tensor.leaf_shape for tensor in tensor_names.tensors(config)}
    leaves = {path: rng.standard_normal(shape, np.float32) for path, shape in shapes.items()}
    return traverse_util.unflatten_dict(leaves, sep="/")


PARAMS = random_params(CONFIG)


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def read(folder):
    return hf.read_params(folder, hf.read_card(folder).config)


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def update_weights(folder, changes):
    weights = safetensors.numpy.load((folder / "model.safetensors").read_bytes()) | changes
    kept = {name: value for name, value in weights.items() if value is not None}
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(kept))


@pytest.fixture
def folder(tmp_path):
    hf.export(CARD, PARAMS, tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def sharded(tmp_path):
    hf.export(CARD, PARAMS, tmp_path / "sharded", shard_bytes=20_000)
    return tmp_path / "sharded"


def test_an_export_reads_back_exactly(folder):
    card = hf.read_card(hf.locate(folder))
    assert (card.config, card.tokenizer, card.stop_tokens) == (CONFIG, CARD.tokenizer, (1, 3))
    assert_same(read(folder), PARAMS)


def test_shards_keep_their_limit_and_read_back(sharded):
    sizes = [
        sum(value.nbytes for value in safetensors.numpy.load_file(path).values())
        for path in sharded.glob("*.safetensors")
    ]
    assert len(sizes) > 2 and max(sizes) <= 20_000
    assert_same(read(sharded), PARAMS)


def test_bfloat16_rounds_everything_but_the_router(folder, tmp_path):
    def rounded(path, leaf):
        return leaf if "router" in str(path) else leaf.astype(jnp.bfloat16)

    expected = jax.tree.map_with_path(rounded, PARAMS)
    hf.export(hf.read_card(folder), PARAMS, tmp_path / "half", "bfloat16")
    assert hf.read_card(tmp_path / "half").hf_config["dtype"] == "bfloat16"
    assert_same(read(tmp_path / "half"), jax.tree.map(np.float32, expected))
    assert_same(hf.read_params(folder, CONFIG, jnp.bfloat16), expected)


def test_float16_weights_are_read(folder):
    update_weights(folder, {NORM: np.full(16, 0.5, np.float16)})
    assert_same(read(folder)["final_norm"]["scale"], np.full(16, 0.5, np.float32))


def test_weights_without_a_local_path_are_copied_before_reading(folder, monkeypatch):
    monkeypatch.setattr(storage, "is_local", lambda path: False)
    assert_same(read(folder), PARAMS)


def test_cards_read_back_equal(folder, tmp_path):
    scaled = AttentionConfig(4, 2, 8, 8, 8, rope_scaling=RopeScaling(8.0, 1.0, 4.0, 64), sinks=True)
    beyond_transformers = hf.ModelCard(ModelConfig(12, 16, 24, ("global_dense",), scaled))
    for number, card in enumerate([CARD, hf.read_card(folder), beyond_transformers]):
        hf.write_card(card, tmp_path / str(number))
        assert hf.read_card(tmp_path / str(number)) == card


def test_a_card_from_a_newer_version_is_refused(tmp_path):
    hf.write_card(CARD, tmp_path)
    update_json(tmp_path / "config.json", format_version=2)
    with pytest.raises(UserError, match="format_version 2"):
        hf.read_card(tmp_path)


def test_stop_tokens_join_all_three_sources_and_reach_the_export(folder, tmp_path):
    update_json(folder / "generation_config.json", eos_token_id=[4, 5, 99], temperature=0.6)
    update_json(folder / "config.json", eos_token_id=6)
    card = hf.read_card(folder)
    assert card.stop_tokens == (4, 5, 6, 1)
    hf.export(card, PARAMS, tmp_path / "again")
    assert hf.read_card(tmp_path / "again").generation_config == {
        "eos_token_id": [4, 5, 6, 1],
        "temperature": 0.6,
    }


def test_a_tied_model_may_store_either_copy_but_not_two_different_ones(folder):
    update_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(UserError, match="set tie_word_embeddings to false"):
        read(folder)
    tied = {name: value for name, value in PARAMS.items() if name != "head"}
    update_weights(folder, {"lm_head.weight": PARAMS["embedding"]})
    assert_same(read(folder), tied)
    update_weights(folder, {"model.embed_tokens.weight": None})
    assert_same(read(folder), tied)


def test_harmless_tensors_are_skipped_with_a_notice(folder, caplog):
    names = ["mtp.fc.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    update_weights(folder, dict.fromkeys(names, np.ones(2, np.float32)))
    assert_same(read(folder), PARAMS)
    assert "rotary_emb.inv_freq and 1 more" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lack {NORM}"),
        ({"score.weight": np.ones(2, np.float32)}, "no place for score.weight"),
        ({NORM: np.ones(1, np.float32)}, rf"{NORM} has shape \(1,\), not \(16,\)"),
        ({NORM: np.ones(16, np.int8)}, "stored as I8, and quantised"),
    ],
)
def test_wrong_tensors_are_named(folder, changes, message):
    update_weights(folder, changes)
    with pytest.raises(UserError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda old: old[:-1], "model.safetensors is cut off"),
        ("model.safetensors", lambda old: b"", "model.safetensors is cut off"),
        ("model.safetensors", lambda old: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", lambda old: old[:-5], "config.json is not valid JSON"),
        ("config.json", lambda old: b"[]", "config.json must hold a JSON object"),
        ("config.json", lambda old: old.replace(b"silu", b"relu"), "config.json: hidden_act='relu'"),
        ("config.json", lambda old: old.replace(b'"vocab_size": 12', b'"vocab_size": 7'), "has 8 ids"),
        ("generation_config.json", lambda old: b'{"eos_token_id": "</s>"}', "eos_token_id must be"),
    ],
)
def test_damaged_files_are_named(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("name", "new_name", "message"),
    [
        ("model.safetensors", "pytorch_model.bin", r"\.bin, \.pt and GGUF files are not read"),
        ("model.safetensors", "model-00001-of-00002.safetensors", "neither model.safetensors nor"),
        ("config.json", "adapter_config.json", "LoRA adapter"),
        ("config.json", "params.json", "has no config.json"),
    ],
)
def test_other_kinds_of_folder_are_named(folder, name, new_name, message):
    (folder / name).rename(folder / new_name)
    with pytest.raises(UserError, match=message):
        read(folder)


def test_an_index_must_list_files_of_its_folder(sharded):
    next(sharded.glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match="lacks model-00002-of-"):
        read(sharded)
    update_json(sharded / "model.safetensors.index.json", weight_map={NORM: "../model.safetensors"})
    with pytest.raises(UserError, match="a file in its folder"):
        read(sharded)


def test_export_overwrites_nothing(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for out in (folder, folder / "config.json"):
        with pytest.raises(UserError, match="not an empty folder"):
            hf.export(CARD, PARAMS, out, "bfloat16")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_export_checks_its_arguments_before_writing(tmp_path):
    with pytest.raises(UserError, match="did you mean 'bfloat16'"):
        hf.export(CARD, PARAMS, tmp_path / "out", "bf16")
    with pytest.raises(ValueError, match="head"):
        hf.export(hf.ModelCard(dataclasses.replace(CONFIG, tie_embeddings=True)), PARAMS, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_export_never_looks_whole_and_is_removed(tmp_path, monkeypatch):
    def fill_the_disk(self, folder):
        assert os.listdir(folder) == ["model.safetensors"]
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Tokenizer, "save", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        hf.export(CARD, PARAMS, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """Returns a function that puts a folder into an empty hub cache. The client stays offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def add(folder):
        repo, commit = tmp_path / "cache" / "models--owner--name", "a" * 40
        shutil.copytree(folder, repo / "snapshots" / commit)
        (repo / "refs").mkdir()
        (repo / "refs" / "main").write_text(commit)

    return add


def test_a_cached_hub_model_is_found_offline(sharded, offline_cache):
    offline_cache(sharded)
    assert_same(read(hf.locate("owner/name")), PARAMS)


def test_an_unsupported_hub_model_is_refused_before_its_weights_are_asked_for(folder, monkeypatch):
    asked = []

    def snapshot_download(repo, revision, allow_patterns):
        asked.extend(allow_patterns)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    update_json(folder / "config.json", model_type="gemma")
    with pytest.raises(UserError, match=r"^owner/name.config\.json: model_type 'gemma'"):
        hf.locate("owner/name")
    assert "config.json" in asked and not any(name.endswith(".safetensors") for name in asked)


@pytest.mark.parametrize("source", ["./modle", "modle", "runs/modle", "runs/one/modle", "~/no such modle"])
def test_a_mistyped_path_says_no_such_folder(source, offline_cache):
    with pytest.raises(UserError, match="modle: no such folder"):
        hf.locate(source)


def test_a_file_is_not_a_model(folder):
    with pytest.raises(UserError, match="is a file: name the model's folder"):
        hf.locate(folder / "model.safetensors")
