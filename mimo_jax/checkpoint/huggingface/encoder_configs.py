"""Reads and writes the encoders' settings, which MiMo spreads over three JSON files (docs/released.md)."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import released
from mimo_jax.checkpoint.huggingface.config_fields import CONFIG, Fields, changed, changes, written
from mimo_jax.checkpoint.huggingface.encoder_names import TOKENIZER
from mimo_jax.data import model_files
from mimo_jax.errors import UserError, about
from mimo_jax.model.config import AudioConfig, AudioTokenizerConfig, ModelConfig, VisionConfig

PREPROCESSOR, TOKENIZER_CONFIG = "preprocessor_config.json", f"{TOKENIZER}/{CONFIG}"
OWN_FIELD = "mimo_jax_encoders"  # Settings of ours for which Xiaomi's configs have no field.
_FORMAT_VERSION = 1

Documents = Mapping[str, Mapping[str, Any]]  # By file.

# Our name for each of their fields.
_VISION = {
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "heads": "num_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "qk_channels",
    "window": "visual_token_window_size",
    "patch": "patch_size",
    "frames": "temporal_patch_size",
    "merge": "spatial_merge_size",
}
_LIMITS = {
    "min_pixels": "image_min_pixels",
    "max_pixels": "image_max_pixels",
    "max_video_pixels": "video_max_pixels",
    "max_frames": "max_frames",
    "fps": "fps",
}
_COLOURS = {"mean": "image_mean", "std": "image_std"}
_GRID = {"patch": "patch_size", "merge": "merge_size", "frames": "temporal_patch_size"}
_AUDIO = {
    "width": "input_local_dim",
    "ffn_width": "input_local_intermediate_size",
    "layers": "input_local_layers",
    "heads": "input_local_attn_heads",
    "group": "group_size",
    "rope_theta": "rope_theta",
}
_TOKENIZER = {
    "width": "d_model",
    "ffn_width": "encoder_ffn_dim",
    "layers": "encoder_layers",
    "heads": "encoder_attention_heads",
    "skip_layer": "encoder_skip_layer_id",
    "sample_rate": "sampling_rate",
    "fft": "nfft",
    "hop": "hop_length",
    "bands": "n_mels",
    "rope_theta": "rope_theta",
    "codebooks": "codebook_size",
}
_ORDERS = {"global": -1, "rows": 0, "columns": 1}


def has_encoders(hf_config: Mapping[str, Any]) -> bool:
    """Returns whether it has MiMo's encoders. Another family's are different, unless we wrote them."""
    sections = hf_config.get("vision_config") or hf_config.get("audio_config")
    return bool(sections) and (released.is_mimo(hf_config) or OWN_FIELD in hf_config)


def read_documents(folder: epath.Path, hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the encoders' JSON files that lie beside `config.json`."""
    if not has_encoders(hf_config):
        return {}
    needed = {
        PREPROCESSOR: hf_config.get("vision_config") and (folder / PREPROCESSOR).exists(),
        TOKENIZER_CONFIG: hf_config.get("audio_config") and (folder / TOKENIZER).exists(),
    }
    return {name: model_files.read_json(folder / name) for name, wanted in needed.items() if wanted}


def with_encoders(backbone: ModelConfig, documents: Documents) -> ModelConfig:
    """Adds the encoders. Absent fields take the released values. Audio needs its tokenizer's config."""
    main, vision, audio = Fields(documents[CONFIG]), None, None
    if not has_encoders(main.values):
        return backbone
    if main.table("vision_config"):
        vision = _vision(main, Fields(documents.get(PREPROCESSOR, {})))
    if main.table("audio_config") and TOKENIZER_CONFIG in documents:
        audio = _audio(main, Fields(documents[TOKENIZER_CONFIG]))
    own = main.table(OWN_FIELD)
    with about(OWN_FIELD):
        storage.check_format_version(own.get("format_version", _FORMAT_VERSION), _FORMAT_VERSION, "it")
        vision = vision and changed(vision, Fields(own).table("vision"))
        if audio:
            tokenizer = changed(audio.tokenizer, Fields(own).table(TOKENIZER))
            audio = dataclasses.replace(changed(audio, Fields(own).table("audio")), tokenizer=tokenizer)
    config = dataclasses.replace(backbone, vision=vision, audio=audio)
    for place, implied in _implied(config).items():
        fields = Fields(documents[place] if place in documents else main.table(place))
        with about(place):
            for key, value in implied.items():
                fields.choice(key, value)
    return config


def _vision(main: Fields, preprocessor: Fields) -> VisionConfig:
    fields, processor = Fields(main.table("vision_config")), Fields(main.table("processor_config"))
    with about(PREPROCESSOR):
        settings = preprocessor.read(VisionConfig, _COLOURS)
    with about("processor_config"):
        settings |= processor.read(VisionConfig, _LIMITS)
    with about("vision_config"):
        orders, full = fields.counts("vit_window_attn_types"), fields.counts("fullatt_block_indexes")
        if len(orders) != fields.count("depth") or not set(orders) <= set(_ORDERS.values()):
            raise UserError("vit_window_attn_types must have -1, 0 or 1 for each layer of its depth")
        local = ["columns" if order == _ORDERS["columns"] else "rows" for order in orders]
        layers = tuple("global" if depth in full else kind for depth, kind in enumerate(local))
        settings["sinks"] = "logit" if fields.flag("use_sink") else "none"
        return VisionConfig(layers=layers, **fields.read(VisionConfig, _VISION), **settings)


def _audio(main: Fields, own: Fields) -> AudioConfig:
    fields, usual = Fields(main.table("audio_config")), AudioTokenizerConfig()
    with about("audio_config"):
        segment, rows = fields.count("audio_segment_size", usual.segment), fields.get("speech_vocab_size")
        sizes = set(str(AudioConfig.vocab_size if rows is None else rows).split("-"))
        if len(sizes) != 1 or not min(sizes).isdecimal() or len(min(sizes)) > 9:
            raise UserError(f"speech_vocab_size must be one number for all the codebooks, not {rows!r}")
    with about(TOKENIZER_CONFIG):
        window = own.counts("encoder_attn_window_size", (usual.window - 1, 0))
        tokenizer = AudioTokenizerConfig(
            window=window[0] + 1 if window else 0,  # Xiaomi counts the keys before the query.
            segment=segment,
            **own.read(AudioTokenizerConfig, _TOKENIZER),
        )
    with about("audio_config"):
        return AudioConfig(tokenizer, vocab_size=int(min(sizes)), **fields.read(AudioConfig, _AUDIO))


def _implied(config: ModelConfig) -> dict[str, dict[str, Any]]:
    """Returns, by section or file, the fields for which our encoders support only one value."""
    found: dict[str, dict[str, Any]] = {}
    if config.vision:
        found["vision_config"] = {"hidden_act": "silu", "in_chans": 3, "rms_norm_eps": 1e-6}
        found["vision_config"]["out_hidden_size"] = config.width
    if audio := config.audio:
        tokenizer = audio.tokenizer
        found["audio_config"] = {
            "audio_channels": len(tokenizer.codebooks),
            "input_local_head_dim": audio.width // audio.heads,
            "input_full_attention": True,
            "add_post_norm": True,
            "projection_layers": 2,
            "partial_rotary_factor": 1.0,
            "out_hidden_size": config.width,
        }
        found[TOKENIZER_CONFIG] = {
            "num_quantizers": len(tokenizer.codebooks),
            "encoder_attn_window_size": [tokenizer.window - 1, 0],
            "encoder_causal": True,
            "hybrid_attention": True,
            "swa_per_block": 2,
            "kernel_size": 3,
            "stride_size": 2,
            "avg_pooler": 2,
            "activation_function": "gelu",
            "ln_type": "LayerNorm",
            "rope_type": "default",
            "scale_embedding": False,
            "window_size": tokenizer.fft,
            "fmin": 0,
            "fmax": tokenizer.sample_rate / 2,
        }
    return found


def describe(config: ModelConfig, originals: Documents) -> dict[str, Any]:
    """Returns an export's JSON files: the `originals`, updated if they do not describe these encoders."""
    with contextlib.suppress(UserError):
        if with_encoders(config.text_only, originals) == config:
            return dict(originals)
    main = {key: value for key, value in originals[CONFIG].items() if key != OWN_FIELD}
    found: dict[str, Any] = {CONFIG: main}
    if not config.vision:
        main.pop("vision_config", None)
    if not config.audio:
        main.pop("audio_config", None)
    implied = _implied(config)
    for place, fields in _fields(config).items():
        target, before = (found, originals) if place.endswith(".json") else (main, main)
        target[place] = {**(before.get(place) or {}), **fields, **implied.get(place, {})}
    own = main[OWN_FIELD] = dict[str, Any](format_version=_FORMAT_VERSION)
    described = _parts(with_encoders(config.text_only, found))
    for name, part in _parts(config).items():
        if part != described[name]:
            own[name] = changes(part, described[name])
    return found


def _parts(config: ModelConfig) -> dict[str, Any]:
    audio = config.audio
    return {"vision": config.vision, "audio": audio, TOKENIZER: audio and audio.tokenizer}


def _fields(config: ModelConfig) -> dict[str, dict[str, Any]]:
    found, processor = dict[str, Any](), dict[str, Any]()
    if vision := config.vision:
        found["vision_config"] = written(vision, _VISION) | {
            "depth": len(vision.layers),
            "fullatt_block_indexes": [n for n, kind in enumerate(vision.layers) if kind == "global"],
            "vit_window_attn_types": [_ORDERS[kind] for kind in vision.layers],
            "use_sink": vision.sinks != "none",
        }
        pixels = {"min_pixels": vision.min_pixels, "max_pixels": vision.max_pixels}
        found[PREPROCESSOR] = written(vision, _GRID | _COLOURS) | pixels
        processor |= written(vision, _GRID | _LIMITS)
    if audio := config.audio:
        own = audio.tokenizer
        sizes = {"speech_vocab_size": str(audio.vocab_size), "audio_segment_size": own.segment}
        found["audio_config"] = written(audio, _AUDIO) | sizes
        found[TOKENIZER_CONFIG] = written(own, _TOKENIZER)
        # Xiaomi's processor has these a second time.
        repeated = ("sampling_rate", "nfft", "hop_length", "n_mels", "group_size", "window_size")
        stated = found[TOKENIZER_CONFIG] | found["audio_config"] | {"window_size": own.fft}
        processor |= {f"audio_{key}": stated[key] for key in repeated}
        processor |= {"audio_channels": len(own.codebooks), "audio_segment_size": own.segment}
    return found | ({"processor_config": processor} if processor else {})
