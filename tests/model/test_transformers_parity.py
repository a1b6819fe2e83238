"""The backbone and the checkpoint code together, against transformers, in float32."""

import dataclasses

import jax
import numpy as np
import pytest
from support.chats import chat_ids

from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.model.backbone import Backbone, head_matrix, init_params
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.layout import Layout

pytestmark = pytest.mark.oracle

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,  # Large enough to matter.
}
MIMO = {
    "model_type": "mimo_v2_flash",
    "num_key_value_heads": 1,
    "head_dim": 24,
    "v_head_dim": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CASES = {
    "mimo": MIMO
    | {
        "num_hidden_layers": 7,
        "layer_types": [FULL, SLIDING, SLIDING, FULL, SLIDING, FULL, SLIDING],
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse", "dense", "sparse", "sparse"],
        "sliding_window_size": 4,
    },
    "mimo_tied_biased_unnormalised": MIMO
    | {
        "sliding_window": 7,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "attention_value_scale": None,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.5,
        "n_group": 2,
        "topk_group": 2,
    },
    "llama_tied": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3_biased": {
        "model_type": "llama",
        "attention_bias": True,
        "head_dim": 16,
        "rope_parameters": LLAMA3_ROPE,
    },
    "qwen2_windowed": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3_tied": {"model_type": "qwen3", "head_dim": 12, "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3_windowed_biased": {
        "model_type": "qwen3",
        "head_dim": 12,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 6,
        "layer_types": [SLIDING, FULL, SLIDING],
    },
}
TOKENS = np.random.default_rng(0).integers(61, size=(2, 40))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers")


def our_logprobs(config, params, tokens):
    @jax.jit
    def logprobs(params, tokens):
        out = Backbone(config).apply({"params": params}, tokens, Layout.causal(tokens.shape))
        return jax.nn.log_softmax(out.hidden @ head_matrix(params).T)

    return np.asarray(logprobs(params, tokens))


def their_logprobs(torch, model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.log_softmax(-1).numpy()


def load(transformers, folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def random_model(torch, transformers, fields):
    """Norms, sinks, biases and the router's bias all far from their initial values."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**(SIZES | fields))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, value in model.state_dict().items():
        if "norm" in name:
            value.uniform_(0.5, 1.5)
        else:
            value.normal_(std=2.0 if name.endswith("sinks") else 0.25)
    return model


def assert_close(actual, expected, tolerance=1e-4):
    difference = np.abs(actual - expected).max()
    print(f"largest difference: {difference:.1e}")
    assert difference < tolerance


@pytest.mark.parametrize("case", CASES)
def test_import_and_export(torch, transformers, tmp_path, case):
    model = random_model(torch, transformers, CASES[case])
    expected = their_logprobs(torch, model, TOKENS)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="40KB")

    card = hf.read_card(tmp_path / "theirs")
    params = hf.read_params(tmp_path / "theirs", card.config)
    assert jax.tree.map(np.shape, params) == jax.tree.map(
        np.shape, jax.eval_shape(lambda: init_params(card.config, jax.random.key(0)))
    )
    assert_close(our_logprobs(card.config, params, TOKENS), expected)

    for name, exported in [("imported", card), ("bare", dataclasses.replace(card, hf_config=None))]:
        hf.export(exported, params, tmp_path / name, shard_bytes=50_000)
        reloaded = load(transformers, tmp_path / name)
        assert type(reloaded) is type(model)
        assert_close(their_logprobs(torch, reloaded, TOKENS), expected, 1e-6)


def test_transformers_in_memory_layout_is_read_too(torch, transformers, tmp_path):
    model = random_model(torch, transformers, CASES["mimo"]).bfloat16()
    model.save_pretrained(tmp_path / "split")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert b"gate_up_proj" in (tmp_path / "fused" / "model.safetensors").read_bytes()
    config = hf.read_card(tmp_path / "fused").config
    trees = [hf.read_params(tmp_path / name, config) for name in ("split", "fused")]
    jax.tree.map(np.testing.assert_array_equal, *trees)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_from_scratch_runs_in_transformers(torch, transformers, tmp_path, dtype):
    tokenizer = Tokenizer.characters("0123456789 ")
    attention = AttentionConfig(4, 1, 12, 8, 4, rope_theta=300.0, value_scale=0.8)
    config = ModelConfig(
        vocab_size=tokenizer.vocab_size,
        width=32,
        ffn_width=40,
        layers=("global_dense", "window_moe", "global_moe"),
        global_attention=attention,
        window_attention=dataclasses.replace(attention, kv_heads=2, window=4, sinks=True, rope_theta=50.0),
        moe=MoEConfig(4, 2, 16),
    )
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: leaf + 0.2 * rng.standard_normal(leaf.shape, np.float32),
        init_params(config, jax.random.key(0)),
    )
    hf.export(hf.ModelCard(config, tokenizer, (tokenizer.eos_id,)), params, tmp_path, dtype)
    if dtype == "bfloat16":
        params = hf.read_params(tmp_path, config)

    chat = [{"role": "user", "content": "3 1 4 1 5 9 2 6"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokens = np.array([theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
    assert tokens[0].tolist() == chat_ids(tokenizer, chat)
    model = load(transformers, tmp_path)
    assert model.generation_config.eos_token_id == tokenizer.eos_id
    assert_close(our_logprobs(config, params, tokens), their_logprobs(torch, model, tokens))


def test_smollm2(torch, transformers, tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = hf.locate(source)
    card = hf.read_card(folder)
    params = hf.read_params(folder, card.config)
    question = "A baker fills 12 trays with 8 rolls each, and sells all but 5. How many rolls were sold?"
    tokens = np.array([chat_ids(card.tokenizer, [{"role": "user", "content": question}])])
    expected = their_logprobs(torch, load(transformers, source), tokens)
    assert card.stop_tokens == (2,)
    assert_close(our_logprobs(card.config, params, tokens), expected, 1e-3)

    hf.export(card, params, tmp_path, "bfloat16")  # Exact: the published weights are bfloat16.
    assert_close(their_logprobs(torch, load(transformers, tmp_path), tokens), expected, 1e-6)
