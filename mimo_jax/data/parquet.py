"""Reads the rows of a Parquet file, after checking that they would not take too much memory."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from mimo_jax.data import rows
from mimo_jax.data.data_files import check_unpacked
from mimo_jax.data.rows import Row
from mimo_jax.errors import UserError

_ROWS_AT_ONCE = 256
_BYTES_PER_VALUE = 8  # A pointer in a Python list. A run of equal values takes no room in the file.


def parquet_rows(file: Any, name: str) -> Iterator[Row]:
    import pyarrow

    try:
        size = file.seek(0, io.SEEK_END)
        _check_size(file, opened := _opened(file), name, size)
        batches = opened.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        for number, record in enumerate((each for batch in batches for each in batch.to_pylist()), 1):
            yield rows.checked_row(record, f"{name} row {number}", padded=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        problem = " ".join(str(error).split())
        if "deep" in problem or "Recursion" in problem:  # Arrow has a limit of its own.
            raise rows.too_deep(name) from None
        raise UserError(f"{name} is not a whole Parquet file ({problem}): copy it again") from None


def _opened(file: Any, **options: Any) -> Any:
    from pyarrow import parquet

    # Arrow's threads are avoided: one that releases `file` while Python exits aborts the process.
    # Pre-buffering would also keep every row group that it has read.
    return parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, **options)


def _check_size(file: Any, opened: Any, name: str, packed: int) -> None:
    metadata, size, rows_before = opened.metadata, 0, 0
    repeating: dict[str, list[int]] = {}  # The row groups in which a column's texts are in a dictionary.
    for number, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
        for chunk in map(group.column, range(group.num_columns)):
            if max(chunk.total_uncompressed_size, chunk.num_values) > rows.MAX_SIZE * max(group.num_rows, 1):
                raise rows.too_large(f"{name} row {rows_before + 1}, or one soon after it,")
            size += max(chunk.total_uncompressed_size, _BYTES_PER_VALUE * chunk.num_values)
            if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
                repeating.setdefault(chunk.path_in_schema, []).append(number)
        rows_before += group.num_rows
    check_unpacked(name, size, metadata.num_rows, packed)
    as_indices = _opened(file, metadata=metadata, read_dictionary=[*repeating])
    for column, groups in repeating.items():
        for repeated in _repeated_bytes(as_indices, column, groups):
            check_unpacked(name, size := size + repeated, 0, packed)


def _repeated_bytes(opened: Any, column: str, groups: list[int]) -> Iterator[int]:
    """Yields the bytes that expanding a dictionary-encoded column adds, which the metadata does not give."""
    import pyarrow
    from pyarrow import compute

    # Arrow cannot read every encoding as a dictionary. Damage shows when the rows are read.
    with contextlib.suppress(pyarrow.ArrowException, OSError):
        for group in groups:
            for batch in opened.iter_batches(row_groups=[group], columns=[column], use_threads=False):
                leaf = batch.column(0)
                while pyarrow.types.is_nested(leaf.type):
                    leaf = leaf.field(0) if pyarrow.types.is_struct(leaf.type) else leaf.flatten()
                if pyarrow.types.is_dictionary(leaf.type):
                    lengths = compute.binary_length(leaf.dictionary)
                    used, held = (compute.sum(x).as_py() or 0 for x in (lengths.take(leaf.indices), lengths))
                    yield max(used - held, 0)
