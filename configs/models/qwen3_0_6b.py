"""Qwen3-0.6B, after the `config.json` of Qwen/Qwen3-0.6B: 596,049,920 parameters."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    heads = {"heads": 16, "kv_heads": 8, "qk_dim": 128, "v_dim": 128, "rope_dim": 128}
    return ml_collections.ConfigDict(
        {
            "vocab_size": 151_936,
            "width": 1024,
            "ffn_width": 3072,
            "layers": ("global_dense",) * 28,
            "global_attention": {**heads, "rope_theta": 1e6, "qk_norm": True},
            "tie_embeddings": True,
            "max_positions": 40_960,
        }
    )
