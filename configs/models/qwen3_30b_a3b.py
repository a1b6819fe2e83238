"""The shapes of Qwen/Qwen3-30B-A3B: 30,532,122,624 parameters."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    heads = {"heads": 32, "kv_heads": 4, "qk_dim": 128, "v_dim": 128, "rope_dim": 128}
    return ml_collections.ConfigDict(
        {
            "vocab_size": 151_936,
            "width": 2048,
            "ffn_width": 6144,
            "layers": ("global_moe",) * 48,
            "global_attention": {**heads, "rope_theta": 1e6, "qk_norm": True},
            "moe": {"experts": 128, "top_k": 8, "width": 768, "scoring": "softmax"},
            "max_positions": 40_960,
        }
    )
