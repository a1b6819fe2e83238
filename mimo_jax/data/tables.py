"""CSV and TSV as spreadsheets and people save them. Cells stay text, so "02134" keeps its zero.

`csv` parses them, but the header shows the delimiter: `csv.Sniffer` fails on one column, and takes
apostrophes in prose for quotes. `pyarrow.csv` lets an unclosed quote swallow the next rows without an error.
"""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mimo_jax.data.column_names import USUAL
from mimo_jax.data.rows import Row, check_value, fold, parsed, start_of_objects
from mimo_jax.errors import UserError

_DELIMITERS = ",;\t|"
_FILLED_LINE = re.compile(r"^[^\n]+", re.MULTILINE)
_TOP_LINES = 20  # The header must be among this many first lines.
_USUAL_NAMES = {*itertools.chain(*USUAL.values()), "tokens", "text", "content", "env", "id", "task_id"}
_MESSAGES = start_of_objects("role", "content")
_QUOTED = "\ud800"  # Put at the start of a quoted cell. No decoded text holds half a surrogate pair.
_RAW_COLUMNS = ("prompt", "completion")
_STRUCTURED_COLUMNS = (
    *("reward_model", "extra_info", "tokens", "instruction_id_list", "kwargs", "files"),
    *("images", "audios", "videos", "image_paths", "audio_paths", "video_paths"),
)


def table_rows(text: str, name: str, default_delimiter: str = ",") -> list[Row]:
    """The rows under the header, without empty ones. An empty cell is None."""
    delimiters = default_delimiter + _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter.
        delimiters, text = declared[1], "\n" + text[declared.end() :]
    top = [_Line.of(line, delimiters) for line in itertools.islice(_FILLED_LINE.finditer(text), _TOP_LINES)]
    if not (top := [line for line in top if line.cells]):
        return []
    if top[0].cells[0].startswith("```"):
        raise UserError(f"{name} is inside a Markdown fence: remove the lines that begin with ```")

    def under(header: _Line) -> list[Row]:
        rest = "\n" * text.count("\n", 0, header.start) + text[header.start :]
        try:
            return [*_rows(rest, name, header.delimiter)]
        except UserError:
            # Where spreadsheets write semicolons, a single column shows none, and its commas go unquoted.
            if len(header.cells) > 1 or header.delimiter != "," or re.search(r",(?! )", rest):
                raise
            return [*_rows(rest, name, ";")]

    # The header is the first line with usual column names, unless a table began earlier. Above it is a title.
    wide = next((line for line in top if len(line.cells) > 1), top[-1])
    for line in top:
        usual = sum(fold(cell) in _USUAL_NAMES for cell in line.cells)
        if usual >= (1 if line.start <= wide.start or len(line.cells) > len(wide.cells) else 2):
            return under(line)
    if wide is not top[0] and len(wide.cells) > 1:
        with contextlib.suppress(UserError):
            if rows := under(wide):
                return rows
    return under(top[0])


class _Line(NamedTuple):
    start: int
    delimiter: str  # The one that occurs most often in the line.
    cells: list[str]  # Without the empty ones.

    @classmethod
    def of(cls, line: re.Match[str], delimiters: str) -> "_Line":
        bare = re.sub(r'"[^"]*"', lambda cell: re.sub(r"\W", " ", cell[0]), line[0]).strip(" ")
        delimiter = max(delimiters, key=bare.count)
        return cls(line.start(), delimiter, [cell for cell in bare.split(delimiter) if cell.strip()])


def _rows(text: str, name: str, delimiter: str) -> Iterator[Row]:
    if not (records := _records(text, name, delimiter)):
        return
    header_line, first = records[0]
    header = [*map(_bare, first)]
    # A space at the edge of raw text is a part of it, and programs do not quote a cell for that.
    is_padded = any(cell != cell.strip() for cell in first if not cell.startswith(_QUOTED))
    raw = set() if is_padded else {column for column in header if fold(column) in _RAW_COLUMNS}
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
        if len(cells) < width or any(map(_bare, cells[width:])):
            raise UserError(
                f"{origin} has {len(cells)} cell(s), but the header on line {header_line} has {width}: put "
                f"the column names first, fill every row, and quote cells with {delimiter!r} or a newline"
            )
        if [*map(_bare, cells[:width])] != header:  # Joined files repeat their header.
            values = {key: _value(x, key, key in raw, origin) for key, x in zip(header, cells, strict=False)}
            yield Row(check_value(values, origin), origin)


def _records(text: str, name: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The cells of each record that has any, with the line on which it starts."""
    # Strict parsing catches a stray quote that would swallow rows, but also refuses `"a" ,`: unpad those.
    edge = re.escape(delimiter) + r"\n"
    text = re.sub(rf'(?<![^{edge}]) *+"(?:((?:[^"]++|"")*+") *+(?![^{edge}]))?', f'"{_QUOTED}\\1', text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    records, line = [], 1
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            if any(map(_bare, cells)):
                records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name} line {line} has a stray or unclosed quote ({str(error)!r}): "
            'put the cell in quotes and write each quote inside it as ""'
        ) from None
    finally:
        csv.field_size_limit(limit)
    return records


def _bare(cell: str) -> str:
    return cell.removeprefix(_QUOTED).strip()


def _value(written: str, column: str, is_raw: bool, origin: str) -> Any:
    if not (cell := _bare(written)):
        return None
    structured = fold(column) in _STRUCTURED_COLUMNS and cell.startswith(("[", "{"))
    if not (structured or _MESSAGES.match(cell)):
        return written.removeprefix(_QUOTED) if is_raw or written.startswith(_QUOTED) else cell
    return parsed(cell, f"{origin}: column {column!r}")
