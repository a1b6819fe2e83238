"""Tracks the parts of an imported model that we do not model, so that an export can copy them."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import drafters, encoder_configs, reading, released, tensor_files
from mimo_jax.checkpoint.huggingface.config_fields import CONFIG
from mimo_jax.checkpoint.huggingface.encoder_names import TOKENIZER, TOKENIZER_WEIGHTS
from mimo_jax.data import model_files
from mimo_jax.errors import UserError
from mimo_jax.model.config import ModelConfig

PROCESSOR_FILES = (encoder_configs.PREPROCESSOR, "video_preprocessor_config.json", "processor_config.json")
# Engines need Xiaomi's code for a model type that transformers lacks. It is copied, and never run.
MIMO_CODE = ("configuration_mimo*.py", "modeling_mimo*.py")
TOKENIZER_FILES = f"{TOKENIZER}/*"
_CHUNK_BYTES = 1 << 25


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where an imported model came from.

    Attributes:
      location: A folder, or a hub id with its commit in `revision`.
      prefixes: An export copies the tensors whose names begin with these.
      files: An export copies these. From a modelled audio tokenizer's file, it copies only unused tensors.
      documents: The encoders' JSON files beside `config.json`, by name.
    """

    location: str
    revision: str | None = None
    prefixes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    dflash_config: dict[str, Any] | None = None
    documents: dict[str, Any] = dataclasses.field(default_factory=dict)


def origin_of(folder: epath.Path, config: ModelConfig, hf_config: Mapping[str, Any]) -> Origin:
    prefixes, patterns, dflash = reading.unmodelled(config, hf_config), list(PROCESSOR_FILES), None
    if released.is_mimo(hf_config):
        patterns += [TOKENIZER_FILES, *(MIMO_CODE if released.layout_of(hf_config) else ())]
        prefixes += (reading.MTP,)  # A run may come to have another drafter.
        with contextlib.suppress(UserError):  # Whatever uses the drafter says what is wrong with it.
            dflash = drafters.read_dflash_fields(folder)
    names = tensor_files.stored_names(folder) if prefixes else ()
    with storage.explained("list", folder):
        paths = [path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()]
    documents = encoder_configs.read_documents(folder, hf_config)
    files = {path.relative_to(folder).as_posix() for path in paths} - documents.keys()
    if config.audio and TOKENIZER_WEIGHTS in files and not reading.tokenizer_entries(folder)[1]:
        files.remove(TOKENIZER_WEIGHTS)
    return Origin(
        os.path.abspath(folder) if storage.is_local(folder) else os.fspath(folder),
        prefixes=tuple(prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)),
        files=tuple(sorted(files)),
        dflash_config=dflash,
        documents={name: fields for name, fields in documents.items() if not leads_out(folder, name)},
    )


def leads_out(folder: epath.Path, name: str) -> bool:
    """Returns whether a file links to something outside the model, which an export must not publish.

    The model is in the folder, or where its `config.json` links to, such as the blobs of the hub's cache.
    """
    if not storage.is_local(folder):
        return False
    own, config, file = (pathlib.Path(os.path.realpath(x)) for x in (folder, folder / CONFIG, folder / name))
    cached = config.parent.name == "blobs" and own.parent.name == "snapshots"
    return not any(map(file.is_relative_to, (own, own.parents[2] if cached else config.parent)))


def copy_file(source: epath.Path, target: epath.Path) -> None:
    file: Any
    with storage.explained("read", source), source.open("rb") as file, storage.streamed(target) as write:
        while chunk := file.read(_CHUNK_BYTES):
            model_files.refuse_lfs_pointer(chunk, source)
            write(chunk)
