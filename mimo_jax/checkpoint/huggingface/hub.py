"""Finds a model's folder, on disk or on the Hugging Face hub."""

import glob
import os
import re

import huggingface_hub.constants
from etils import epath
from huggingface_hub import errors as hub_errors

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import card, carried, drafters, encoder_configs, released, tensor_files
from mimo_jax.checkpoint.huggingface.reading import MTP
from mimo_jax.data.tokenizer import TOKENIZER_FILES
from mimo_jax.errors import HubUnreachable, UserError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(
    source: epath.PathLike, revision: str | None = None, weights: bool | carried.Origin = True
) -> epath.Path:
    """Finds a model's folder. A hub model is downloaded into the hub's cache, which also serves it offline.

    Args:
      source: A folder, or a hub id (`owner/name`).
      revision: A branch, tag or commit on the hub.
      weights: Whether to download the weights, which happens only once the config has been accepted. An
        `Origin` downloads only the files that hold what it lists.

    Returns:
      The folder.

    Raises:
      UserError: If there is no such model, the hub cannot be reached, or a hub model is not supported.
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

    small = [card.CONFIG, card.GENERATION_CONFIG, card.ADAPTER_CONFIG, tensor_files.INDEX, *TOKENIZER_FILES]
    small += [f"{drafters.DFLASH}/{card.CONFIG}", encoder_configs.TOKENIZER_CONFIG, *carried.PROCESSOR_FILES]
    folder = _download(source, small, revision)
    try:
        hf_config, _ = card.read_config(folder)
    except UserError as error:  # The cache's path would mean nothing to the user.
        raise UserError(str(error).replace(os.fspath(folder), source)) from error
    if not weights:
        return folder
    if isinstance(weights, carried.Origin):
        large = [*map(glob.escape, (*tensor_files.weight_files(folder, weights.prefixes), *weights.files))]
        large += [tensor_files.MTP_WEIGHTS] if MTP in weights.prefixes else []
    else:
        large = [glob.escape(name) for name in tensor_files.weight_files(folder)]
        if released.is_mimo(hf_config):
            large += [tensor_files.MTP_WEIGHTS, *drafters.DFLASH_FILES, *carried.MIMO_CODE]
        if released.is_mimo(hf_config) or encoder_configs.has_encoders(hf_config):
            large += [carried.TOKENIZER_FILES]
    # A snapshot's folder is named after its commit, so both downloads see the same one.
    return _download(source, large, revision=folder.name)


def _download(repo: str, patterns: list[str], revision: str | None) -> epath.Path:
    try:
        return epath.Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except hub_errors.GatedRepoError as error:
        raise UserError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise UserError(
            f"{repo}: no such folder, and no such model on the hub; for a private one, run `hf auth login`"
        ) from error
    except Exception as error:  # The client passes on the errors of several HTTP libraries.
        storage.raise_if_unwritable(error, huggingface_hub.constants.HF_HUB_CACHE)
        reason = str(error).strip().partition("\n")[0]
        mistyped_path = os.path.isdir(repo.partition("/")[0])
        raise (HubUnreachable if _is_silence(error) and not mistyped_path else UserError)(
            f"{repo}: no such folder, and neither the hub nor its cache has the whole model: "
            f"check the name and the connection ({type(error).__name__}: {reason})"
        ) from error


def _is_silence(error: Exception) -> bool:
    """Returns whether the hub gave no answer. The client wraps connection errors, except a proxy's."""
    unanswered = isinstance(error, hub_errors.HTTPError) and not isinstance(error, hub_errors.HfHubHTTPError)
    return unanswered or isinstance(error, hub_errors.LocalEntryNotFoundError)
