"""MiMo-V2.6-Flash's backbone: 308,778,780,864 parameters, 15.4 billion of them active (report, section 2)."""

import ml_collections

LAYERS = 48
GLOBAL_LAYERS = (5, 11, 17, 23, 29, 35, 41, 47)  # And the first, which is dense.


def get_config() -> ml_collections.ConfigDict:
    heads = {"heads": 64, "qk_dim": 192, "v_dim": 128, "rope_dim": 64, "value_scale": 0.707}
    sparse = ("global_moe" if depth in GLOBAL_LAYERS else "window_moe" for depth in range(1, LAYERS))
    return ml_collections.ConfigDict(
        {
            "vocab_size": 152_576,
            "width": 4096,
            "ffn_width": 16_384,
            "layers": ("global_dense", *sparse),
            "global_attention": {**heads, "kv_heads": 4, "rope_theta": 1e7},
            # A query sees itself and the 128 keys before it.
            "window_attention": {**heads, "kv_heads": 8, "rope_theta": 1e4, "window": 129, "sinks": True},
            "moe": {"experts": 256, "top_k": 8, "width": 2048},
            "norm_eps": 1e-6,
            "max_positions": 1_048_576,
            "init_std": 0.006,  # That of MiMo-V2-Flash (arXiv 2601.02780).
            "vision": {},  # Their defaults are the released encoders.
            "audio": {},
        }
    )
