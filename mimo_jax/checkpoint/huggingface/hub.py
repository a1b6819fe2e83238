"""Finds a model's folder, on disk or on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Sequence

import huggingface_hub
from etils import epath
from huggingface_hub import errors as hub_errors

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import card, reading
from mimo_jax.data.tokenizer import TOKENIZER_FILES
from mimo_jax.errors import UserError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(source: epath.PathLike) -> epath.Path:
    """The folder of a model, given as a folder or as a hub id (`owner/name`).

    A hub model goes into the hub client's cache, which also serves it offline. Its weights are
    downloaded only once its config has been accepted.
    """
    source = os.fspath(source)
    if not source:
        raise UserError("no model was named: give a folder or a hub id (owner/name)")
    path = epath.Path(os.path.expanduser(source))
    with storage.explained("read", path):
        if path.is_dir():
            return path
    if path.exists():
        raise UserError(f"{source} is a file: name the model's folder, which holds {card.CONFIG}")
    if not _HUB_ID.fullmatch(source):
        raise UserError(f"{source}: no such folder; a model is a folder or a hub id (owner/name)")

    small = [card.CONFIG, card.GENERATION_CONFIG, card.ADAPTER_CONFIG, reading.INDEX, *TOKENIZER_FILES]
    folder = _download(source, small, revision=None)
    try:
        card.read_config(folder)
    except UserError as error:  # The cache's path would mean nothing to the user.
        raise UserError(str(error).replace(os.fspath(folder), source)) from error
    # A snapshot's folder is named after its commit, so both downloads see the same one.
    return _download(source, reading.weight_files(folder), revision=folder.name)


def _download(repo: str, names: Sequence[str], revision: str | None) -> epath.Path:
    patterns = [glob.escape(name) for name in names]
    try:
        return epath.Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except hub_errors.GatedRepoError as error:
        raise UserError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise UserError(
            f"{repo}: no such folder, and no such model on the hub; for a private one, run `hf auth login`"
        ) from error
    except Exception as error:  # The client passes on the errors of several HTTP libraries.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{repo}: no such folder, and neither the hub nor its cache has the whole model: "
            f"check the name and the connection ({type(error).__name__}: {reason})"
        ) from error
