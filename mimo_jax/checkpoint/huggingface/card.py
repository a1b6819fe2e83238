"""The model card: everything about a model except its weights."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from mimo_jax import sections, storage
from mimo_jax.checkpoint.huggingface import carried, encoder_configs, released
from mimo_jax.checkpoint.huggingface.carried import Origin
from mimo_jax.checkpoint.huggingface.config_fields import CONFIG
from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.data import model_files
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.template_traits import end_of_turn_id
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError, about
from mimo_jax.model.config import ModelConfig

GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_OWN_TYPE = "mimo_jax"
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """A model's architecture, tokenizer and stop tokens, and the imported files that an export keeps."""

    config: ModelConfig
    tokenizer: Tokenizer | None = None
    stop_tokens: tuple[int, ...] = ()
    hf_config: dict[str, Any] | None = None  # None for a model trained from scratch.
    generation_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None

    def __post_init__(self) -> None:
        if self.tokenizer is not None and self.tokenizer.encoders != Encoders.of(self.config):
            own = copy.copy(self.tokenizer)  # The tokenizer may be shared with another model.
            own.encoders = Encoders.of(self.config)
            object.__setattr__(self, "tokenizer", own)


@dataclasses.dataclass(frozen=True)
class _Stored:
    """The `config.json` of `write_card`."""

    model_type: str
    format_version: int
    config: ModelConfig
    stop_tokens: tuple[int, ...]
    hf_config: dict[str, Any] | None
    origin: Origin | None = None


def read_card(folder: epath.PathLike) -> ModelCard:
    """Reads a model's architecture, tokenizer and stop tokens, without loading any weights.

    Args:
      folder: A Hugging Face folder, or one that `write_card` wrote.

    Returns:
      The model's card.

    Raises:
      UserError: If a file is missing or damaged, or the architecture is not supported.
    """
    folder = epath.Path(folder)
    stored, config = read_config(folder)
    tokenizer = Tokenizer.load(folder)
    generation_path = folder / GENERATION_CONFIG
    generation = model_files.read_json(generation_path) if generation_path.exists() else {}
    if stored["model_type"] == _OWN_TYPE:
        own = _own(stored)
        stop_tokens = _with_end_of_turn(own.stop_tokens, tokenizer, config)
        return ModelCard(config, tokenizer, stop_tokens, own.hf_config, generation, own.origin)

    stops = _eos_ids(generation, generation_path) + _eos_ids(stored, folder / CONFIG)
    if isinstance(text_model := stored.get("text_config"), dict):
        stops += _eos_ids(text_model, folder / CONFIG)
    if tokenizer is not None:
        if tokenizer.vocab_size > config.vocab_size:
            raise UserError(
                f"{folder}: the tokenizer has {tokenizer.vocab_size} ids, but the model's vocab_size is "
                f"{config.vocab_size}: use the model's own tokenizer, or resize its embeddings"
            )
        stops += [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    stop_tokens = _with_end_of_turn(stops, tokenizer, config)
    origin = carried.origin_of(folder, config, stored)
    return ModelCard(config, tokenizer, stop_tokens, stored, generation, origin)


def _with_end_of_turn(
    stops: Iterable[int], tokenizer: Tokenizer | None, config: ModelConfig
) -> tuple[int, ...]:
    """Adds the end-of-turn token. A base model's files omit it, so replies would run into further turns."""
    ids = dict.fromkeys([*stops, end_of_turn_id(tokenizer) if tokenizer else None])
    return tuple(id for id in ids if id is not None and 0 <= id < config.vocab_size)


def write_card(card: ModelCard, folder: epath.PathLike) -> None:
    """Stores a card so that `read_card` returns an equal one.

    Its `config.json` holds the `ModelConfig` itself, because transformers cannot describe every backbone.
    """
    folder = epath.Path(folder)
    if card.tokenizer is not None:
        card.tokenizer.save(folder)
    model_files.write_json(folder / GENERATION_CONFIG, card.generation_config)
    own = _Stored(_OWN_TYPE, _FORMAT_VERSION, card.config, card.stop_tokens, card.hf_config, card.origin)
    model_files.write_json(folder / CONFIG, dataclasses.asdict(own))  # Last, to mark the card complete.


def read_config(folder: epath.Path) -> tuple[dict[str, Any], ModelConfig]:
    """Returns a folder's `config.json`, and the `ModelConfig` that it describes."""
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{folder} holds a LoRA adapter ({ADAPTER_CONFIG}): merge it into its base model with PEFT's "
            "merge_and_unload(), and save that to a new folder"
        )
    if not (folder / CONFIG).exists():
        raise UserError(f"{folder} has no {CONFIG}: name a Hugging Face model with safetensors weights")
    stored = model_files.read_json(folder / CONFIG)
    with about(str(folder / CONFIG)):
        if stored.get("model_type") == _OWN_TYPE:
            return stored, _own(stored).config
        backbone = from_hf_config(released.plain_fields(stored))
    documents = {CONFIG: stored} | encoder_configs.read_documents(folder, stored)
    with about(str(folder)):
        return stored, encoder_configs.with_encoders(backbone, documents)


def _own(stored: Mapping[str, Any]) -> _Stored:
    storage.check_format_version(stored.get("format_version"), _FORMAT_VERSION, "the card")
    try:
        return sections.checked(_Stored, stored, finite=True)
    except UserError as error:
        raise UserError(f"it is not as mimo-jax wrote it ({error}): restore it") from error


def _eos_ids(stored: Mapping[str, Any], path: epath.Path) -> list[int]:
    value = stored.get("eos_token_id")
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if not all(type(id) is int for id in ids):
        raise UserError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return ids
