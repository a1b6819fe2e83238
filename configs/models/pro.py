"""MiMo-V2.6-Pro's backbone: 1,021,248,126,336 parameters, 41.9 billion of them active (report, section 2)."""

import ml_collections

LAYERS = 70
GLOBAL_LAYERS = (7, 15, 23, 31, 39, 47, 55, 62, 69)  # And the first, which is dense. As in MiMo-V2.5-Pro.


def get_config() -> ml_collections.ConfigDict:
    heads = {"heads": 128, "kv_heads": 8, "qk_dim": 192, "v_dim": 128, "rope_dim": 64, "value_scale": 0.612}
    sparse = ("global_moe" if depth in GLOBAL_LAYERS else "window_moe" for depth in range(1, LAYERS))
    return ml_collections.ConfigDict(
        {
            "vocab_size": 152_576,
            "width": 6144,
            "ffn_width": 16_384,
            "layers": ("global_dense", *sparse),
            "global_attention": {**heads, "rope_theta": 1e7},
            # A query sees itself and the 128 keys before it.
            "window_attention": {**heads, "rope_theta": 1e4, "window": 129, "sinks": True},
            "moe": {"experts": 384, "top_k": 8, "width": 2048},
            "norm_eps": 1e-5,
            "max_positions": 1_048_576,
            "init_std": 0.006,  # That of MiMo-V2-Flash (arXiv 2601.02780).
            "vision": {},  # Their defaults are the released encoders.
            "audio": {},
        }
    )
