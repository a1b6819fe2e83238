"""What all rows of XiaomiMiMo/MiMo-V2.6-RL-oss share: a task nested in verl's columns, and its type."""

from mimo_jax.data.rows import Row, is_blank, without_nulls
from mimo_jax.envs import fields
from mimo_jax.errors import UserError

_TYPES = {"code": "opensource-code", "general": "general_agent", "visual": "webdev"}  # By environment.
_PLACES = ("extra_info.instance_json", "extra_info.instance")


def type_of(row: Row) -> str | None:
    """Returns the row's `dataset_type`, or None if the row is not in Xiaomi's format."""
    instance, extra = _instance(row), _extra(row)
    kind = instance.get("dataset_type") or extra.get("extra_info.dataset_type")
    if kind in _TYPES.values() or not is_blank(extra.get(_PLACES[0])):
        return str(kind)
    return None  # Other data sets have such a column too.


def environment_of(row: Row) -> str | None:
    """Returns the environment for a row in Xiaomi's format, and refuses one that none can run."""
    if (kind := type_of(row)) is None:
        return None
    for environment, own in _TYPES.items():
        if kind == own:
            return environment
    raise UserError(
        f"{row.origin} has the dataset_type {kind!r:.60}, which needs Xiaomi's own services;"
        f" keep only the rows of {', '.join(_TYPES.values())}"
    )


def instance_of(row: Row, environment: str) -> Row | None:
    """Returns the task that a row in Xiaomi's format holds, which must be one for this environment."""
    if (own := environment_of(row)) is None:
        return None
    if own != environment:
        raise UserError(
            f"{row.origin} has the dataset_type {_TYPES[own]!r}, which is not for the {environment}"
            f" environment; give such rows to the {own} environment"
        )
    return _instance(row)


def working_folder(instance: Row, default: str | None = None) -> str:
    folder = fields.text(instance, "cwd", required=default is None).strip() or default or ""
    if not is_place(folder := folder.rstrip("/")):
        raise fields.mistake(instance, "cwd", "an absolute path in the image")
    return folder


def is_place(path: str) -> bool:
    """Returns whether this is an absolute path in normal form."""
    return path.startswith("/") and fields.is_path(path[1:])


def _extra(row: Row) -> Row:
    """CSV, and some JSONL, spell `extra_info` as text."""
    if isinstance(text := row.get("extra_info"), str) and "instance_json" in text:
        return Row({"extra_info": fields.structure(row, "extra_info")}, row.origin)
    return row


def _instance(row: Row) -> Row:
    extra = _extra(row)
    for place in _PLACES:
        if is_blank(extra.get(place)):
            continue
        if isinstance(values := fields.structure(extra, place), dict):
            return Row(without_nulls(values), f"{row.origin}: {place}", row.folder)
        if place == _PLACES[0]:
            raise fields.mistake(extra, place, "the task as a JSON object")
    return row
