"""Everything about a model but its weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.data import model_files
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig, RopeScaling

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_OWN_MODEL_TYPE = "mimo_jax"
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """A model's architecture, tokenizer and stop tokens, and the imported files that an export keeps."""

    config: ModelConfig
    tokenizer: Tokenizer | None = None
    stop_tokens: tuple[int, ...] = ()
    hf_config: dict[str, Any] | None = None  # None for a model trained from scratch.
    generation_config: dict[str, Any] = dataclasses.field(default_factory=dict)


def read_card(folder: epath.PathLike) -> ModelCard:
    """The card of a Hugging Face folder, or one that `write_card` wrote. Reads no weights."""
    folder = epath.Path(folder)
    stored, config = read_config(folder)
    tokenizer = Tokenizer.load(folder)
    generation_path = folder / GENERATION_CONFIG
    generation = model_files.read_json(generation_path) if generation_path.exists() else {}
    if stored["model_type"] == _OWN_MODEL_TYPE:
        return ModelCard(config, tokenizer, tuple(stored["stop_tokens"]), stored["hf_config"], generation)

    stops = _eos_ids(generation, generation_path) + _eos_ids(stored, folder / CONFIG)
    if tokenizer is not None:
        if tokenizer.vocab_size > config.vocab_size:
            raise UserError(
                f"{folder}: the tokenizer has {tokenizer.vocab_size} ids, but the model's vocab_size is "
                f"{config.vocab_size}: use the model's own tokenizer, or resize its embeddings"
            )
        stops += [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    stop_tokens = tuple(id for id in dict.fromkeys(stops) if 0 <= id < config.vocab_size)
    return ModelCard(config, tokenizer, stop_tokens, stored, generation)


def write_card(card: ModelCard, folder: epath.PathLike) -> None:
    """Stores a card so that `read_card` returns an equal one.

    Its `config.json` holds the `ModelConfig` itself, because transformers cannot describe every backbone.
    """
    folder = epath.Path(folder)
    if card.tokenizer is not None:
        card.tokenizer.save(folder)
    model_files.write_json(folder / GENERATION_CONFIG, card.generation_config)
    stored = {
        "model_type": _OWN_MODEL_TYPE,
        "format_version": _FORMAT_VERSION,
        "config": dataclasses.asdict(card.config),
        "stop_tokens": card.stop_tokens,
        "hf_config": card.hf_config,
    }
    model_files.write_json(folder / CONFIG, stored)  # Last: it marks the card as whole.


def read_config(folder: epath.Path) -> tuple[dict[str, Any], ModelConfig]:
    """A folder's `config.json`, as stored and as understood."""
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{folder} holds a LoRA adapter ({ADAPTER_CONFIG}): merge it into its base model with PEFT's "
            "merge_and_unload(), and save that to a new folder"
        )
    if not (folder / CONFIG).exists():
        raise UserError(f"{folder} has no {CONFIG}: name a Hugging Face model with safetensors weights")
    stored = model_files.read_json(folder / CONFIG)
    try:
        own = stored.get("model_type") == _OWN_MODEL_TYPE
        return stored, _own_config(stored) if own else from_hf_config(stored)
    except UserError as error:
        raise UserError(f"{folder / CONFIG}: {error}") from error


def _own_config(stored: Mapping[str, Any]) -> ModelConfig:
    storage.check_format_version(stored.get("format_version"), _FORMAT_VERSION, "the card")

    def attention(fields: Mapping[str, Any]) -> AttentionConfig:
        scaling = fields["rope_scaling"] and RopeScaling(**fields["rope_scaling"])
        return AttentionConfig(**{**fields, "rope_scaling": scaling})

    try:
        fields = stored["config"]
        nested = {
            "layers": tuple(fields["layers"]),
            "global_attention": attention(fields["global_attention"]),
            "window_attention": fields["window_attention"] and attention(fields["window_attention"]),
            "moe": fields["moe"] and MoEConfig(**fields["moe"]),
        }
        return ModelConfig(**(fields | nested))
    except (KeyError, TypeError) as error:
        raise UserError(f"it is not as mimo-jax wrote it ({error!r}): restore it") from error


def _eos_ids(stored: Mapping[str, Any], path: epath.Path) -> list[int]:
    value = stored.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(id) is int for id in ids):
        raise UserError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return ids
