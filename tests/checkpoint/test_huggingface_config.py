import dataclasses
import json
import math
import random

import pytest

from mimo_jax.checkpoint.huggingface import tensor_names
from mimo_jax.checkpoint.huggingface.config_export import to_hf_config
from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.checkpoint.huggingface.released import LAYOUTS, released_fields
from mimo_jax.errors import UserError
from mimo_jax.model.config import DELTA, LAYER_KINDS, AttentionConfig, ModelConfig, MoEConfig, RopeScaling

LLAMA = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN2 = LLAMA | {"model_type": "qwen2"}
QWEN3_MOE = LLAMA | {"model_type": "qwen3_moe"}
MIMO = LLAMA | {"model_type": "mimo_v2_flash"}
# The sizes of MiMo-V2.6-Flash under Xiaomi's field names.
FLASH = {
    "model_type": "mimo_v2_flash",
    "vocab_size": 152_576,
    "hidden_size": 4096,
    "intermediate_size": 16_384,
    "num_hidden_layers": 48,
    "hybrid_layer_pattern": [int(depth not in (0, 5, 11, 17, 23, 29, 35, 41, 47)) for depth in range(48)],
    "moe_layer_freq": [0] + [1] * 47,
    "num_attention_heads": 64,
    "swa_num_attention_heads": 64,
    "num_key_value_heads": 4,
    "swa_num_key_value_heads": 8,
    "head_dim": 192,
    "swa_head_dim": 192,
    "v_head_dim": 128,
    "swa_v_head_dim": 128,
    "partial_rotary_factor": 0.334,
    "rope_theta": 10_000_000,
    "swa_rope_theta": 10_000,
    "sliding_window": 128,
    "sliding_window_size": 128,
    "attention_chunk_size": 128,
    "attention_value_scale": 0.707,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "layernorm_epsilon": 1e-6,
    "n_routed_experts": 256,
    "n_shared_experts": None,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": None,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
}


def test_xiaomis_field_names():
    config = from_hf_config(FLASH)
    assert config.global_attention == AttentionConfig(64, 4, 192, 128, 64, 1e7, value_scale=0.707)
    assert config.window_attention == AttentionConfig(
        64, 8, 192, 128, 64, 1e4, window=129, sinks=True, value_scale=0.707
    )
    assert (config.moe, config.norm_eps) == (MoEConfig(256, 8, 2048), 1e-6)
    assert config.depths("global_dense") + config.depths("global_moe") == (0, 5, 11, 17, 23, 29, 35, 41, 47)
    assert sum(math.prod(tensor.shape) for tensor in tensor_names.tensors(config)) == 308_778_780_864


def test_xiaomis_fields_can_say_what_transformers_cannot():
    fields = MIMO | {"hybrid_layer_pattern": [1, 0, 1], "moe_layer_freq": [1, 0, 0]}
    config = from_hf_config(fields | {"swa_num_key_value_heads": 2, "add_full_attention_sink_bias": True})
    assert config.layers == ("window_moe", "global_dense", "window_dense")
    assert (config.window_attention.kv_heads, config.global_attention.sinks) == (2, True)


def test_qwens_window_counts_only_when_switched_on():
    fields = QWEN2 | {"sliding_window": 8, "max_window_layers": 1}
    assert from_hf_config(fields).window_attention is None
    config = from_hf_config(fields | {"use_sliding_window": True})
    assert (config.depths("window_dense"), config.window_attention.window) == ((1, 2), 8)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (LLAMA | {"model_type": "gpt2"}, "model_type 'gpt2' is not supported: use one of llama"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "use a LlamaForCausalLM"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        (LLAMA | {"mlp_bias": True}, "mlp_bias=True"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 2}}, "RoPE scaling 'linear'"),
        (QWEN2 | {"rope_parameters": {"rope_type": "yarn"}}, "RoPE scaling 'yarn'"),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "factor is missing"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "quantised"),
        (LLAMA | {"hidden_size": None}, "hidden_size is missing"),
        (LLAMA | {"hidden_size": "16"}, "hidden_size must be a whole number from 1, not '16'"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads must be"),
        (LLAMA | {"tie_word_embeddings": "false"}, "true or false"),
        (QWEN2 | {"layer_types": ["full_attention"]}, "each of the 3 layers"),
        (QWEN2 | {"layer_types": ["linear_attention"] * 3}, "'linear_attention', which is not supported"),
        (QWEN2 | {"layer_types": ["sliding_attention"] * 3}, "set use_sliding_window"),
        (QWEN3_MOE | {"scoring_func": "sigmoid"}, "scoring_func='sigmoid'"),
        (QWEN3_MOE | {"decoder_sparse_step": 0}, "decoder_sparse_step must be a whole number from 1"),
        (QWEN3_MOE | {"mlp_only_layers": "0"}, "mlp_only_layers must be a list"),
        (QWEN3_MOE | {"num_experts": 4}, r"top_k \(8\) must be between 1 and experts \(4\)"),
        (QWEN3_MOE | {"use_sliding_window": True, "layer_types": ["full_attention"] * 3}, "covers all"),
        (MIMO | {"n_group": 4, "topk_group": 2}, "expert groups"),
        (MIMO | {"n_shared_experts": 1}, "n_shared_experts=1"),
        (MIMO | {"scoring_func": "softmax"}, "scoring_func"),
        (MIMO | {"attention_projection_layout": "fused_qkv"}, "fused_qkv"),
        (MIMO | {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "RoPE scaling 'yarn'"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        from_hf_config(fields)


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({}, "llama"),
        ({"rope_scaling": RopeScaling(8.0, 1.0, 4.0, 64), "qkv_bias": True, "output_bias": True}, "llama"),
        ({"qkv_bias": True}, "qwen2"),
        ({"qk_norm": True}, "qwen3"),
        ({"rope_dim": 2, "v_dim": 6}, "mimo_v2_flash"),
    ],
)
def test_a_new_model_exports_as_the_family_that_can_express_it(changes, family):
    attention = dataclasses.replace(AttentionConfig(4, 2, 8, 8, 8), **changes)
    config = ModelConfig(32, 16, 24, ("global_dense",) * 2, attention)
    fields = to_hf_config(config)
    assert (fields["model_type"], from_hf_config(fields)) == (family, config)


def test_random_mimo_configs_survive_export():
    rng = random.Random(0)
    for _ in range(300):
        qk_dim = rng.randrange(2, 200)
        attention = AttentionConfig(
            8, 2, qk_dim, 6, 2 * rng.randint(1, qk_dim // 2), value_scale=rng.random()
        )
        window = dataclasses.replace(
            attention, kv_heads=4, window=rng.randint(1, 9), sinks=True, rope_theta=7.0
        )
        kinds = [kind for kind in LAYER_KINDS if kind != DELTA]
        layers = tuple(rng.sample([*kinds, *rng.choices(kinds, k=3)], 7))
        moe = MoEConfig(8, rng.randint(1, 8), 12, rng.random() < 0.5, rng.random())
        config = ModelConfig(32, 16, 24, layers, attention, window, moe)
        assert from_hf_config(json.loads(json.dumps(to_hf_config(config)))) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_heads": 2}, "window_attention.kv_heads=4 instead of 2 .*twice the KV heads"),
        ({"sinks": False}, "window_attention.sinks=True instead of False"),
        ({"qk_norm": True}, "window_attention.qk_norm=False instead of True"),
    ],
)
def test_a_model_that_transformers_cannot_express_is_refused_with_the_reason(changes, message):
    config = from_hf_config(MIMO)
    config = dataclasses.replace(
        config, window_attention=dataclasses.replace(config.window_attention, **changes)
    )
    with pytest.raises(UserError, match=message):
        to_hf_config(config)


def test_random_qwen3_moe_configs_survive_export():
    rng = random.Random(0)
    for _ in range(100):
        fields = QWEN3_MOE | {
            "num_hidden_layers": 6,
            rng.choice(["num_experts", "num_local_experts"]): rng.choice([0, 8, 9]),
            "decoder_sparse_step": rng.randint(1, 3),
            "mlp_only_layers": rng.sample(range(6), rng.randrange(4)),
            **{key: rng.random() < 0.5 for key in ("norm_topk_prob", "use_sliding_window", "attention_bias")},
        }
        config = from_hf_config(fields)
        kept, bare = to_hf_config(config, fields), to_hf_config(config)
        assert kept["model_type"] == "qwen3_moe" and from_hf_config(kept) == config == from_hf_config(bare)
        # Version 4 of transformers reads only this name.
        assert not config.moe or kept["num_experts"] == bare["num_experts"] == config.moe.experts


def test_no_export_changes_a_routers_function():
    qwen, mimo = from_hf_config(QWEN3_MOE), from_hf_config(MIMO)
    with pytest.raises(UserError, match=r"qwen3_moe, needs moe\.scale=1\.0 instead of 2\.5"):
        to_hf_config(dataclasses.replace(qwen, moe=dataclasses.replace(qwen.moe, scale=2.5)))
    with pytest.raises(UserError, match=r"they need moe\.scoring=sigmoid instead of softmax"):
        released_fields(dataclasses.replace(mimo, moe=qwen.moe), LAYOUTS["v2.6"], None)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "fields", [LLAMA, QWEN2, QWEN2 | {"model_type": "qwen3"}, QWEN3_MOE, MIMO | {"num_hidden_layers": 13}]
)
def test_absent_fields_take_transformers_defaults(fields):
    filled = pytest.importorskip("transformers").AutoConfig.for_model(**fields).to_dict()
    assert from_hf_config(fields) == from_hf_config(filled)


@pytest.mark.oracle
def test_an_export_of_xiaomis_config_means_the_same_to_transformers():
    fields = FLASH | {"rope_scaling": None}
    config = from_hf_config(fields)
    theirs = pytest.importorskip("transformers").AutoConfig.for_model(**to_hf_config(config, fields))
    assert (theirs.sliding_window, theirs.rms_norm_eps) == (129, 1e-6)
    assert theirs.rope_parameters["full_attention"]["rope_theta"] == 1e7
    assert theirs.hybrid_layer_pattern == FLASH["hybrid_layer_pattern"]
