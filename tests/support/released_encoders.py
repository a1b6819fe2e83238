"""Small encoders under Xiaomi's names and config fields, written without the product's code."""

import json

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

WIDTH, FFN, BANDS, CODEBOOKS, TABLE = 16, 24, 8, [12, 8, 8], 14
ORDERS = [-1, 0, 1, 1, 0, -1]
HEADS, KV_HEADS, HEAD = 4, 2, 64  # The ViT's. A release's config does not give the width of a head.
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]
TOKENIZER = {
    "d_model": WIDTH,
    "encoder_ffn_dim": FFN,
    "encoder_layers": 3,
    "encoder_attention_heads": 2,
    "encoder_skip_layer_id": 2,
    "encoder_attn_window_size": [3, 0],
    "encoder_causal": True,
    "hybrid_attention": True,
    "swa_per_block": 2,
    "avg_pooler": 2,
    "rope_theta": 10_000,
    "num_quantizers": len(CODEBOOKS),
    "codebook_size": CODEBOOKS,
    "n_mels": BANDS,
    "sampling_rate": 8000,
    "nfft": 320,
    "window_size": 320,
    "hop_length": 80,
    "fmin": 0,
    "fmax": None,
    "vocoder_dim": 256,
}


def config_fields(out):
    return {
        "vision_config": {
            "depth": len(ORDERS),
            "fullatt_block_indexes": [0, 5],
            "vit_window_attn_types": ORDERS,
            "hidden_act": "silu",
            "hidden_size": WIDTH,
            "intermediate_size": FFN,
            "in_chans": 3,
            "num_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "out_hidden_size": out,
            "patch_size": 4,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
            "use_sink": True,
            "visual_token_window_size": 6,
            "window_size": 128,
        },
        "audio_config": {
            "add_post_norm": True,
            "audio_channels": len(CODEBOOKS),
            "audio_segment_size": 600,
            "group_size": 4,
            "input_full_attention": True,
            "input_local_attn_heads": 2,
            "input_local_dim": WIDTH,
            "input_local_head_dim": WIDTH // 2,
            "input_local_intermediate_size": FFN,
            "input_local_layers": 2,
            "out_hidden_size": out,
            "partial_rotary_factor": 1.0,
            "projection_layers": 2,
            "rope_theta": 640_000,
            "speech_vocab_size": str(TABLE),
            "speech_zeroemb_idx": "12",
        },
        "processor_config": {
            "fps": 2.0,
            "image_min_pixels": 256,
            "image_max_pixels": 4096,
            "min_frames": None,
        },
    }


def _linear(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _shapes(out):
    found = {
        "visual.patch_embed.proj.weight": (WIDTH, 3, 2, 4, 4),
        "visual.merger.ln_q.weight": (WIDTH,),
        "visual.merger.mlp.0.weight": (4 * WIDTH, 4 * WIDTH),
        "visual.merger.mlp.2.weight": (out, 4 * WIDTH),
        "audio_encoder.input_local_transformer.norm.weight": (WIDTH,),
        "audio_encoder.projection.mlp.0.weight": (16 * WIDTH, 4 * WIDTH),
        "audio_encoder.projection.mlp.2.weight": (out, 16 * WIDTH),
        **{f"speech_embeddings.{level}.weight": (TABLE, WIDTH) for level in range(len(CODEBOOKS))},
    }
    mlp = {"gate_proj": (FFN, WIDTH), "up_proj": (FFN, WIDTH), "down_proj": (WIDTH, FFN)}
    for depth, order in enumerate(ORDERS):
        block = f"visual.blocks.{depth}"
        found |= {f"{block}.norm{n}.weight": (WIDTH,) for n in (1, 2)}
        found |= _linear(f"{block}.attn.qkv", (HEADS + 2 * KV_HEADS) * HEAD, WIDTH)
        found |= _linear(f"{block}.attn.proj", WIDTH, HEADS * HEAD)
        found |= {} if order < 0 else {f"{block}.attn.sinks": (HEADS,)}
        for name, shape in mlp.items():
            found |= _linear(f"{block}.mlp.{name}", *shape)
    for layer in (f"audio_encoder.input_local_transformer.layers.{depth}" for depth in range(2)):
        found |= {f"{layer}.{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
        found |= {f"{layer}.mlp.{name}.weight": shape for name, shape in mlp.items()}
        for name in "qkvo":
            found |= _linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH)
        del found[f"{layer}.self_attn.o_proj.bias"]
    return found


def _tokenizer_shapes():
    found = _linear("conv1", WIDTH, BANDS, 3) | _linear("conv2", WIDTH, WIDTH, 3)
    found |= _linear("layer_norm", WIDTH) | _linear("down_sample_norm", WIDTH)
    found["down_sample_layer.0.weight"] = (WIDTH, WIDTH, 2)
    for layer in (f"layers.{depth}" for depth in range(3)):
        found |= _linear(f"{layer}.self_attn_layer_norm", WIDTH) | _linear(f"{layer}.final_layer_norm", WIDTH)
        found |= _linear(f"{layer}.fc1", FFN, WIDTH) | _linear(f"{layer}.fc2", WIDTH, FFN)
        for name in ("q", "k", "v", "out"):
            found |= _linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH)
        del found[f"{layer}.self_attn.k_proj.bias"]
    for level, size in enumerate(CODEBOOKS):
        buffers = {
            "embed": (size, WIDTH),
            "embed_avg": (size, WIDTH),
            "cluster_size": (size,),
            "inited": (1,),
        }
        found |= {f"quantizer.vq.layers.{level}._codebook.{name}": shape for name, shape in buffers.items()}
    others = {"decoder.dconv1.conv.weight": (WIDTH, WIDTH, 2), "decoder.vocoder.head.out.bias": (5,)}
    return {f"encoder.{name}": shape for name, shape in found.items()} | others


def _drawn(shapes):
    rng, found = np.random.default_rng(3), {}
    for name, shape in shapes.items():
        noise = rng.normal(size=shape)
        if len(shape) > 1 and "codebook" not in name:
            noise /= np.sqrt(np.prod(shape[1:]))
        elif len(shape) == 1 and "sinks" not in name:
            noise = 0.3 * noise + name.endswith("weight")
        found[name] = noise.astype(np.float32 if "codebook" in name else jnp.bfloat16)
    return found


def write(folder, out):
    """Writes the encoders' own files, and returns the tensors that lie with the backbone's."""
    (folder / "audio_tokenizer").mkdir()
    (folder / "audio_tokenizer/config.json").write_text(json.dumps(TOKENIZER))
    safetensors.numpy.save_file(_drawn(_tokenizer_shapes()), folder / "audio_tokenizer/model.safetensors")
    fields = {"image_processor_type": "Qwen2VLImageProcessor", "image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(fields))
    return _drawn(_shapes(out))
