"""Finds and downloads the files of one split of a Hugging Face data set.

The name is `[hf://datasets/]owner/name[@revision][/config][:split]`; after `hf://datasets/`, the path of one
file may stand in place of the config.

The `datasets` library would break released configs: it refuses `openai/gsm8k` for want of a config's name,
and without a network it finds only data sets that it has converted to Arrow. Tests compare our splits to its.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError, suggest

_PREFIX = "hf://datasets/"
_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^/:]+))?(?:/(?P<part>[^:]+))?(?::(?P<split>[\w.-]+))?"
)
_DATA_FILE = re.compile(r"\.(parquet|jsonl|ndjson|json|csv|tsv)(\.gz)?$", re.IGNORECASE)
_NOT_DATA = ("dataset_infos.json", "dataset_info.json", "dataset_dict.json", "config.json")
# The words that mark a split in a path, where the data set's card does not list the files.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_LISTING_VERSION = 1


def is_dataset(source: str) -> bool:
    """False for whatever looks like a path, so that a mistyped one never reaches the network."""
    if source.startswith("hf://"):
        return True
    match = _NAME.fullmatch(source)
    if not match or "/" in (match["part"] or "") or _DATA_FILE.search(source.partition(":")[0]):
        return False
    return not os.path.exists(source.partition("/")[0])


def download(source: str, default_split: str) -> dict[str, epath.Path]:
    """The split's files in the local hub cache, in order, under the names that messages call them."""
    import huggingface_hub.constants
    from huggingface_hub import errors

    match = _NAME.fullmatch(source.removeprefix(_PREFIX))
    if not match:
        raise UserError(f"{source} does not name a data set: write {_PREFIX}OWNER/NAME[/CONFIG][:SPLIT]")
    repo, part = match["repo"], match["part"]
    subject = f"{source}:" if source.startswith(_PREFIX) else f"{source}: no such file, and"
    try:
        listing = _listing(repo, match["revision"])
        if part and _DATA_FILE.search(part):
            if part not in listing["files"]:
                raise UserError(f"{repo} has no file {part!r}; {suggest(part, listing['files'])}")
            files = [part]
        else:
            files = _split_files(repo, listing, part, match["split"] or default_split)
        return {
            f"{repo}/{file}": epath.Path(
                huggingface_hub.hf_hub_download(repo, file, repo_type="dataset", revision=listing["commit"])
            )
            for file in files
        }
    except errors.GatedRepoError:
        raise UserError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{repo} has no revision {match['revision']!r}: check it, or leave it out") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{subject} the hub has no data set {repo}; check the name, or `hf auth login` if it is private"
        ) from None
    except (OSError, RuntimeError, ValueError, errors.HTTPError) as error:  # Xet raises RuntimeError.
        storage.raise_if_unwritable(error, huggingface_hub.constants.HF_HUB_CACHE)
        problem = " ".join(str(error).split())[:200]
        raise UserError(
            f"{subject} the hub did not deliver {repo} ({problem}); check the name and the connection"
        ) from error


def _listing(repo: str, revision: str | None) -> dict[str, Any]:
    """The data set's commit, data files and configs; the last ones seen, if the hub is out of reach."""
    import huggingface_hub
    from huggingface_hub import errors

    key = hashlib.sha256(f"{repo}@{revision}".encode()).hexdigest()[:16]
    saved = huggingface_hub.cached_assets_path("mimo-jax", "listings") / f"{key}.v{_LISTING_VERSION}.json"
    try:
        info = huggingface_hub.HfApi().dataset_info(repo, revision=revision, timeout=30)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except (OSError, errors.HTTPError):
        if not saved.is_file():
            raise
        return json.loads(saved.read_text())
    names = sorted(sibling.rfilename for sibling in info.siblings or ())
    listing = {
        "commit": info.sha,
        "files": [name for name in names if _DATA_FILE.search(name) and name.split("/")[-1] not in _NOT_DATA],
        "configs": (info.card_data.get("configs") if info.card_data else None) or [],
    }
    storage.write_whole(saved, json.dumps(listing))
    return listing


def _split_files(repo: str, listing: Mapping[str, Any], config_name: str | None, split: str) -> list[str]:
    files = listing["files"]
    if not files:
        raise UserError(f"{repo} holds no JSONL, JSON, Parquet or CSV file: convert it and give the path")
    configs = {c.get("config_name", "default"): c for c in listing["configs"] if isinstance(c, Mapping)}
    config = _choose_config(repo, configs or _configs_from_folders(files), config_name)
    folder = (config.get("data_dir") or ".").strip("/")
    prefix = "" if folder == "." else folder + "/"
    files = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    declared = config.get("data_files")
    splits = _declared_splits(declared, files) if declared else _splits_from_names(files)
    if split not in splits:
        raise UserError(f"{repo} has no split {split!r}; {suggest(split, splits)}")
    if not splits[split]:
        raise UserError(
            f"split {split!r} of {repo} has no JSONL, JSON, Parquet or CSV file: convert it first"
        )
    # A data set that comes in two formats must not be read twice.
    by_format: dict[str, list[str]] = {}
    for file in splits[split]:
        by_format.setdefault(_DATA_FILE.findall(file.lower())[0][0], []).append(prefix + file)
    return by_format.get("parquet") or max(by_format.values(), key=len)


def _choose_config(
    repo: str, configs: Mapping[str, Mapping[str, Any]], name: str | None
) -> Mapping[str, Any]:
    if name is not None:
        if name not in configs:
            raise UserError(f"{repo} has no config {name!r}; {suggest(name, configs)}")
        return configs[name]
    defaults = [key for key, config in configs.items() if config.get("default") or len(configs) == 1]
    defaults += [key for key in ("default", "main") if key in configs]
    if not defaults:
        raise UserError(f"{repo} has several configs: write {repo}/CONFIG, with one of {', '.join(configs)}")
    return configs[defaults[0]]


def _configs_from_folders(files: Sequence[str]) -> dict[str, Mapping[str, Any]]:
    """Without a card, folders that each hold their own splits are configs, and are never mixed."""
    nested = [file.split("/", 1) for file in files if "/" in file]
    folders = sorted({folder for folder, rest in nested if _split_of(rest) and not _split_of(folder)})
    configs: dict[str, Mapping[str, Any]] = {folder: {"data_dir": folder} for folder in folders}
    return configs if len(configs) > 1 else {"default": {}, **configs}


def _declared_splits(declared: Any, files: Sequence[str]) -> dict[str, list[str]]:
    """A card's `data_files`: patterns, which mean "train", or a list of {split, path}."""
    from fsspec.utils import glob_translate

    splits: dict[str, list[str]] = {}
    for entry in declared if isinstance(declared, list) else [declared]:
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, Mapping) else ("train", entry)
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            matches = re.compile(glob_translate(pattern.removeprefix("./"))).match
            splits.setdefault(split, []).extend(filter(matches, files))
    return splits


def _splits_from_names(files: Sequence[str]) -> dict[str, list[str]]:
    """As on the hub, a split is its shards, or else its folders, or else the files named after it."""
    shards, in_folders, named = (dict[str, list[str]]() for _ in range(3))
    for file in files:
        if shard := re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", file):
            shards.setdefault(shard[1], []).append(file)
        elif split := _split_of(file.rpartition("/")[0]):
            in_folders.setdefault(split, []).append(file)
        elif split := _split_of(file):
            named.setdefault(split, []).append(file)
    return named | in_folders | shards or {"train": list(files)}


def _split_of(path: str) -> str | None:
    for word in reversed(re.split(r"[-._ 0-9/]+", path.lower())):
        for split, words in _SPLIT_WORDS.items():
            if word in words:
                return split
    return None
