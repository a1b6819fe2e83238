"""MiMo's architecture in miniature: a dense global layer, then window and global layers with experts."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    heads = {"heads": 4, "qk_dim": 24, "v_dim": 16, "rope_dim": 8, "value_scale": 0.707}
    return ml_collections.ConfigDict(
        {
            "vocab_size": 16,
            "width": 64,
            "ffn_width": 128,
            "layers": ("global_dense", "window_moe", "window_moe", "global_moe"),
            "global_attention": {**heads, "kv_heads": 1, "rope_theta": 10_000.0},
            "window_attention": {**heads, "kv_heads": 2, "rope_theta": 1_000.0, "window": 8, "sinks": True},
            "moe": {"experts": 8, "top_k": 2, "width": 64},
            "max_positions": 512,
            "init_std": 0.05,
        }
    )
