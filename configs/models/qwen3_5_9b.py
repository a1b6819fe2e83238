"""The text model of Qwen3.5-9B, the base of MiMo-V2.6-Distill-Qwen-9B: 8,953,803,264 parameters."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    heads = {"heads": 16, "kv_heads": 4, "qk_dim": 256, "v_dim": 256, "rope_dim": 64}
    return ml_collections.ConfigDict(
        {
            "vocab_size": 248_320,
            "width": 4096,
            "ffn_width": 12_288,
            "layers": ("delta_dense", "delta_dense", "delta_dense", "global_dense") * 8,
            "global_attention": {**heads, "rope_theta": 1e7, "qk_norm": True, "gated": True},
            "delta": {"key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128},
            "centered_norms": True,
            "max_positions": 262_144,
        }
    )
