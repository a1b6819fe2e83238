"""Small checkpoints in Xiaomi's layouts, written without the product's code, and what they should decode to.

Heads and blocks have their real sizes, so that blocks straddle K and V, and edge blocks are partial.
"""

import functools
import json

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from support import released_encoders

WIDTH, FFN, EXPERT, EXPERTS, VOCAB, HEADS, QK, V = 160, 144, 32, 2, 112, 4, 192, 128
PATTERN = [0, 1]  # Global and dense; then window, with experts.
RELEASES = {  # The KV heads of global and window layers: Pro's are equal.
    "v2-flash": (2, 4),
    "v2.5": (2, 4),
    "v2.6-flash": (2, 4),
    "v2.6-pro": (4, 4),
}
MEDIA = ("visual.", "audio_encoder.", "speech_embeddings.")
FILES = ("audio_tokenizer/README.md", "configuration_mimo_v2.py")
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def config_json(release):
    (kv, swa_kv), first = RELEASES[release], release == "v2-flash"
    quantisation = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": [f"model.layers.{depth}.self_attn.o_proj" for depth in range(len(PATTERN))],
    }
    fields = {
        "model_type": "mimo_v2_flash" if first else "mimo_v2",
        "architectures": ["MiMoV2FlashForCausalLM" if first else "MiMoV2ForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "moe_intermediate_size": EXPERT,
        "num_hidden_layers": len(PATTERN),
        "hybrid_layer_pattern": PATTERN,
        "moe_layer_freq": PATTERN,
        "num_attention_heads": HEADS,
        "swa_num_attention_heads": HEADS,
        "num_key_value_heads": kv,
        "swa_num_key_value_heads": swa_kv,
        "head_dim": QK,
        "swa_head_dim": QK,
        "v_head_dim": V,
        "swa_v_head_dim": V,
        "partial_rotary_factor": 0.334,
        "rope_theta": 10_000_000,
        "swa_rope_theta": 10_000,
        "sliding_window": 4,
        "sliding_window_size": 4,
        "attention_chunk_size": 4,
        "attention_value_scale": 0.707,
        "attention_bias": False,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "layernorm_epsilon": 1e-5,
        "max_position_embeddings": 4096,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "n_shared_experts": None,
        "routed_scaling_factor": None,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "eos_token_id": 110,
        "quantization_config": quantisation,
    }
    if not first:
        fields["attention_projection_layout"] = "fused_qkv"
    if release.startswith("v2.6"):
        quantisation |= {"store_dtype": "mxfp4", "mxfp4_block_size": 32}
        fields |= {"moe_router_dtype": "bfloat16", **released_encoders.config_fields(WIDTH)}
        fields["auto_map"] = {"AutoConfig": "configuration_mimo_v2.MiMoV2Config"}
    return fields


def dflash_json(release):
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": RELEASES[release][1],
        "head_dim": V,
        "partial_rotary_factor": 0.5,
        "rope_theta": 10_000,
        "sliding_window": 16,
        "is_causal": False,
        "block_size": 4,
        "rms_norm_eps": 1e-6,
        "dflash_config": {
            "target_layer_ids": [0],
            "mask_token_id": 111,
            "attention_value_scale": 0.612,
            "attention_sink_bias": True,
            "loss_decay_gamma": 7.0,
        },
    }


class Maker:
    """Draws stored tensors into `stored`, and their values, under plain names, into `values`."""

    def __init__(self, release, seed=0):
        self.release, self.rng, self.stored, self.values = release, np.random.default_rng(seed), {}, {}

    def floats(self, name, *shape, dtype=jnp.bfloat16):
        noise = self.rng.normal(size=shape)
        self.stored[name] = (1 + 0.2 * noise if "norm" in name else 0.2 * noise).astype(dtype)
        self.values[name] = self.stored[name].astype(np.float32)

    def blocks(self, rows, columns):
        """FP8 codes, their scales, and the values. No quantiser would choose these scales."""
        codes = self.rng.normal(0, 40, (rows, columns)).astype(jnp.float8_e4m3fn)
        scales = self.rng.uniform(5e-4, 3e-3, (-(-rows // 128), -(-columns // 128))).astype(np.float32)
        spread = np.kron(scales, np.ones((128, 128), np.float32))[:rows, :columns]
        return codes, scales, codes.astype(np.float32) * spread

    def fp8(self, name, rows, columns):
        self.stored[name], self.stored[f"{name}_scale_inv"], self.values[name] = self.blocks(rows, columns)

    def mxfp4(self, name, rows, columns):
        codes = self.rng.integers(0, 16, (rows, columns), np.uint8)
        codes[:, 5::32] |= 6  # As in the release, every block's largest element is 4 or 6.
        scales = self.rng.integers(119, 124, (rows, columns // 32), np.uint8)
        self.stored[name], self.stored[f"{name}_scale"] = codes[:, 0::2] + 16 * codes[:, 1::2], scales
        self.values[name] = np.float32(E2M1[codes] * 2.0 ** (scales.repeat(32, axis=1) - 127.0))

    def attention(self, prefix, windowed):
        shards, kv = RELEASES[self.release][0], RELEASES[self.release][windowed]
        q, k, v = (f"{prefix}self_attn.{x}_proj.weight" for x in "qkv")
        if self.release != "v2-flash":
            cuts = np.cumsum([HEADS * QK, kv * QK, kv * V]) // shards
            codes, scales, values = zip(*(self.blocks(cuts[-1], WIDTH) for _ in range(shards)), strict=True)
            self.stored[f"{prefix}self_attn.qkv_proj.weight"] = np.concatenate(codes)
            self.stored[f"{prefix}self_attn.qkv_proj.weight_scale_inv"] = np.concatenate(scales)
            for name, start, stop in zip((q, k, v), (0, *cuts), cuts, strict=False):
                self.values[name] = np.concatenate([shard[start:stop] for shard in values])
        elif windowed:
            for name, rows in {q: HEADS * QK, k: kv * QK, v: kv * V}.items():
                self.fp8(name, rows, WIDTH)
        else:  # Each head's [K; V] is three blocks: two scales go with K, and the third with V.
            self.fp8(q, HEADS * QK, WIDTH)
            codes, scales, values = map(
                np.stack, zip(*(self.blocks(QK + V, WIDTH) for _ in range(kv)), strict=True)
            )
            for name, rows, blocks in ((k, slice(QK), slice(2)), (v, slice(QK, None), slice(2, None))):
                self.stored[name], self.values[name] = (
                    np.concatenate(codes[:, rows]),
                    np.concatenate(values[:, rows]),
                )
                self.stored[f"{name}_scale_inv"] = np.concatenate(scales[:, blocks])
        self.floats(f"{prefix}self_attn.o_proj.weight", WIDTH, HEADS * V)
        if windowed:
            self.floats(f"{prefix}self_attn.attention_sink_bias", HEADS)

    def swiglu(self, draw, prefix, hidden):
        for name, shape in {"gate": (hidden, WIDTH), "up": (hidden, WIDTH), "down": (WIDTH, hidden)}.items():
            draw(f"{prefix}{name}_proj.weight", *shape)

    def norms(self, prefix, *names):
        for name in names:
            self.floats(f"{prefix}{name}.weight", WIDTH)

    def backbone(self):
        newest = self.release.startswith("v2.6")
        self.floats("model.embed_tokens.weight", VOCAB, WIDTH)
        for depth, later in enumerate(PATTERN):
            self.attention(prefix := f"model.layers.{depth}.", later)
            self.norms(prefix, "input_layernorm", "post_attention_layernorm")
            if not later:
                self.swiglu(self.fp8, f"{prefix}mlp.", FFN)
                continue
            self.floats(
                f"{prefix}mlp.gate.weight", EXPERTS, WIDTH, dtype=jnp.bfloat16 if newest else np.float32
            )
            self.floats(f"{prefix}mlp.gate.e_score_correction_bias", EXPERTS, dtype=np.float32)
            for expert in range(EXPERTS):
                self.swiglu(self.mxfp4 if newest else self.fp8, f"{prefix}mlp.experts.{expert}.", EXPERT)
        self.norms("model.", "norm")
        self.floats("lm_head.weight", VOCAB, WIDTH)
        return self

    def mtp(self, depths=2):
        for depth in range(depths):
            self.attention(prefix := f"model.mtp.layers.{depth}.", windowed=True)
            self.norms(prefix, "enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm")
            self.floats(f"{prefix}eh_proj.weight", WIDTH, 2 * WIDTH)
            self.swiglu(self.fp8, f"{prefix}mlp.", FFN)
        return self

    def dflash(self):
        kv = RELEASES[self.release][1]
        self.floats("fc.weight", WIDTH, WIDTH)
        self.norms("", "hidden_norm", "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
        self.swiglu(self.floats, "layers.0.mlp.", FFN)
        shapes = {"q_proj": (HEADS * V, WIDTH), "k_proj": (kv * V, WIDTH), "v_proj": (kv * V, WIDTH)}
        for name, shape in (shapes | {"o_proj": (WIDTH, HEADS * V), "q_norm": (V,), "k_norm": (V,)}).items():
            self.floats(f"layers.0.self_attn.{name}.weight", *shape)
        self.floats("layers.0.self_attn.attention_sink_bias", HEADS)
        return self


MASK = np.linspace(-1, 1, WIDTH).astype(jnp.bfloat16)


@functools.cache
def _drawn(release):
    return Maker(release).backbone(), Maker(release, 1).mtp(), Maker(release, 2).dflash()


def write_release(folder, release):
    """Returns the values of the backbone, the MTP layers and DFlash, by name."""
    from mimo_jax.checkpoint.huggingface.mask_file import write_mask  # PyTorch checks it, in an oracle test.

    folder.mkdir(parents=True)
    backbone, mtp, dflash = _drawn(release)
    metadata, stored = {}, dict(backbone.stored)
    if release.startswith("v2.6"):
        metadata["tp_size"] = RELEASES[release][0]
        stored |= released_encoders.write(folder, WIDTH)
        for name in (*FILES, "dflash/config.json"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(f"{name}\n")
        safetensors.numpy.save_file(dflash.stored, folder / "dflash/dflash_draft_model.safetensors")
        write_mask(folder / "dflash/mask_embedding.pt", MASK, 111)
        text = json.dumps(dflash_json(release), indent=2)
        (folder / "dflash/config.json").write_text(text[:-2] + ",\n}" if release == "v2.6-flash" else text)
    items = list(stored.items())  # Some scales lie in another file than their codes.
    files = {f"model_pp0_ep{n}_shard0.safetensors": dict(items[n::3]) for n in range(3)}
    files["model_mtp.safetensors"] = mtp.stored
    for name, tensors in files.items():
        safetensors.numpy.save_file(tensors, folder / name, {"format": "pt"})
    weight_map = {tensor: name for name, tensors in files.items() for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": metadata, "weight_map": weight_map})
    )
    (folder / "config.json").write_text(json.dumps(config_json(release)))
    return backbone.values | mtp.values | dflash.values


def raw_tensors(folder):
    """Each tensor of a folder's files as the safetensors library parses it: its type, shape and bytes."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for path in files for name, tensor in safetensors.deserialize(path.read_bytes())}


def rewrite(folder, changes):
    """Replaces, adds or, for None, removes tensors."""
    types = {"BF16": jnp.bfloat16, "F32": np.float32, "U8": np.uint8, "F8_E4M3": jnp.float8_e4m3fn}
    found = {
        n: np.frombuffer(t["data"], types[t["dtype"]]).reshape(t["shape"])
        for n, t in raw_tensors(folder).items()
    }
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    kept = {name: value for name, value in (found | changes).items() if value is not None}
    safetensors.numpy.save_file(kept, folder / "model.safetensors")
