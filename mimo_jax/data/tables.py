"""CSV and TSV as spreadsheets and people save them. Cells stay text, so "02134" keeps its zero."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from mimo_jax.data.rows import Row, fold
from mimo_jax.errors import UserError

_DELIMITERS = ",;\t|"
MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
_STRUCTURED_COLUMNS = (
    *("reward_model", "extra_info", "tokens", "instruction_id_list", "kwargs", "files"),
    *("images", "audios", "videos", "image_paths", "audio_paths", "video_paths"),
)


def table_rows(text: str, name: str, default_delimiter: str = ",") -> Iterator[Row]:
    """The rows under the header, without empty ones. An empty cell is None."""
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter.
        delimiter, text = declared[1], "\n" + text[declared.end() :]
    else:
        first_line = re.sub(r'"[^"]*"', "", text.lstrip().partition("\n")[0]).strip(" ")
        delimiter = max(default_delimiter + _DELIMITERS, key=first_line.count)
    records = _records(text, name, delimiter)
    if not records:
        return
    header_line, header = records[0]
    width = max(index for index, column in enumerate(header, 1) if column)
    # pandas leaves its index column unnamed.
    header = [column or f"column_{index}" for index, column in enumerate(header[:width], 1)]
    seen = set()
    for column in header:
        if fold(column) in seen:
            raise UserError(f"{name} line {header_line} names the column {column!r} twice: rename one")
        seen.add(fold(column))
    for line, cells in records[1:]:
        origin = f"{name} line {line}"
        if len(cells) < width or any(cells[width:]):
            raise UserError(
                f"{origin} has {len(cells)} cell(s), but the header on line {header_line} has {width}: put "
                f"the column names first, fill every row, and quote cells with {delimiter!r} or a newline"
            )
        if cells[:width] != header:  # Joined files repeat their header.
            yield Row(
                {key: _value(cell, key, origin) for key, cell in zip(header, cells, strict=False)}, origin
            )


def _records(text: str, name: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The stripped cells of each record that has any, with the line on which it starts."""
    # Strict parsing catches a stray quote that would swallow rows, but also refuses `"a" ,`: unpad those.
    edge = re.escape(delimiter) + r"\n"
    text = re.sub(rf'(?<![^{edge}]) *+("(?:[^"]++|"")*+") *+(?![^{edge}])', r"\1", text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line = [], 1
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                records.append((line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name} line {line} has a stray or unclosed quote ({str(error)!r}): "
            'put the cell in quotes and write each quote inside it as ""'
        ) from None
    finally:
        csv.field_size_limit(limit)
    return records


def _value(cell: str, column: str, origin: str) -> Any:
    structured = fold(column) in _STRUCTURED_COLUMNS and cell.startswith(("[", "{"))
    if not (structured or MESSAGES.match(cell)):
        return cell or None
    for parse in (json.loads, ast.literal_eval):  # pandas writes lists as Python does.
        try:
            return parse(cell)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise UserError(f"{origin}: column {column!r} starts as JSON but is not valid JSON; mend the cell")
