"""Qwen3.5's folders, without transformers. tests/model/test_qwen3_5_parity.py checks what they compute."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from support.models import LLAMA, QWEN3_5, random_params

from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.checkpoint.huggingface.config_export import to_hf_config
from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.errors import UserError

UNUSED = {"model.visual.pos_embed.weight": np.float32([[1, 2]]), "mtp.fc.weight": np.float16([3])}


def multimodal(**changes):
    text = to_hf_config(QWEN3_5) | {"eos_token_id": 5, "dtype": "bfloat16"} | changes
    return {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}


def test_vision_and_mtp_tensors_are_reported_and_copied_through(tmp_path, caplog):
    hf.export(hf.ModelCard(QWEN3_5), random_params(QWEN3_5), folder := tmp_path / "in")
    plain = safetensors.numpy.load_file(folder / "model.safetensors")
    stored = {name.replace("model.", "model.language_model."): x for name, x in plain.items()} | UNUSED
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(multimodal()))

    card = hf.read_card(folder)
    params = hf.read_params(folder, card.config)
    assert (card.config, card.stop_tokens) == (QWEN3_5, (5,))
    assert "model.visual." in caplog.text

    hf.export(card, params, tmp_path / "out")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "out/model.safetensors"), stored)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["vision_config"] == {"depth": 1}
    assert written["dtype"] == "float32" and "dtype" not in written["text_config"]

    hf.export(card, params, bare := tmp_path / "bare", carry="none")
    np.testing.assert_equal(safetensors.numpy.load_file(bare / "model.safetensors"), plain)
    text = hf.read_card(bare)
    assert (text.config, text.stop_tokens, text.hf_config["model_type"]) == (QWEN3_5, (5,), "qwen3_5_text")
    assert "vision_config" not in text.hf_config


@pytest.mark.parametrize(
    "original", [multimodal(), to_hf_config(LLAMA) | {"model_type": "qwen2"}], ids=["9b", "qwen2"]
)
def test_a_longer_context_keeps_the_rest_of_the_config(original):
    config = from_hf_config(original := original | {"pad_token_id": 7})
    heads = dataclasses.replace(config.global_attention, rope_theta=2e7)
    config = dataclasses.replace(config, global_attention=heads, max_positions=1 << 20)
    fields = to_hf_config(config, original)
    assert from_hf_config(fields) == config
    assert all(
        fields.get(key) == original.get(key) for key in ("model_type", "pad_token_id", "vision_config")
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (multimodal(hidden_act="gelu"), "hidden_act='gelu'"),
        (multimodal(attn_output_gate=False), "attn_output_gate=False"),
        (multimodal(rope_parameters={"rope_type": "yarn"}), "RoPE scaling 'yarn'"),
        (multimodal(layer_types=["sliding_attention"] * 4), "'sliding_attention', which is not supported"),
        (multimodal(linear_num_value_heads=3), r"value_heads \(3\) must be a multiple of key_heads"),
        (multimodal() | {"text_config": []}, "text_config must be a JSON object"),
        (multimodal() | {"model_type": "qwen3_5_moe"}, "'qwen3_5_moe' is not supported"),
        (multimodal() | {"architectures": ["Qwen3_5ForSequenceClassification"]}, "ForConditionalGeneration"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        from_hf_config(fields)


def test_a_mixture_of_families_is_refused_on_export():
    with pytest.raises(UserError, match="qwen3_5_text, needs centered_norms=True instead of False"):
        to_hf_config(dataclasses.replace(QWEN3_5, centered_norms=False))
    gated = dataclasses.replace(QWEN3_5, layers=("global_dense",), centered_norms=False)
    with pytest.raises(UserError, match="transformers has no class"):
        to_hf_config(gated)
