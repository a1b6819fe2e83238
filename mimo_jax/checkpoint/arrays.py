"""Orbax, set up to store each chunk of an array with a CRC-32C, which TensorStore checks on every read.

Importing it takes seconds, and sampling from a hub model does not need it: import this module late.
"""

import functools
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import BasePyTreeCheckpointHandler
from orbax.checkpoint._src.metadata import array_metadata_store  # As in its default handler.
from orbax.checkpoint._src.serialization.types import NoCompression

from mimo_jax import storage

# Replicas share the writing of a shard only in slices this large, since each slice costs a compile.
_SHARED_WRITE_BYTES = 16 << 20
_LEAST_READ_BYTES = 64 << 20  # So many may always be on their way from a disk at once.


class _Checksummed(NoCompression):
    """Stores chunks with a checksum, uncompressed. Weights hardly compress, and trying slows a save."""

    def zarr3_codec(self) -> dict[str, Any]:
        return {"name": "crc32c"}


@functools.cache
def _hush_echoes() -> None:
    """Silences repeats of a failure: Orbax raises it once, but each open transfer also logs it."""
    report = sys.unraisablehook

    def is_news(record: logging.LogRecord) -> bool:
        disk_is_full = record.exc_info and storage.lack_of_room(record.exc_info[1])
        return not (disk_is_full or "_SignalingThread.run() raised" in str(record.msg))

    def report_unless_abandoned(event: Any) -> None:
        is_transfer = event.object is None or "_read_array_index" in getattr(event.object, "__name__", "")
        was_cut_off = is_transfer and str(event.exc_value) == "Event loop is closed"
        of_a_read = "See full TensorStore details" in str(event.exc_value)
        if not (was_cut_off or of_a_read):
            report(event)

    for logger in ("absl", "asyncio"):
        logging.getLogger(logger).addFilter(is_news)
    sys.unraisablehook = report_unless_abandoned


@functools.cache
def _checkpointer(ocdbt: bool = True, read_bytes: int | None = None) -> ocp.Checkpointer:
    _hush_echoes()
    arrays = ocp.type_handlers.ArrayHandler(
        min_slice_bytes_for_replica_parallel=_SHARED_WRITE_BYTES,
        array_metadata_store=array_metadata_store.Store(),
    )
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    options: dict[str, Any] = {"use_ocdbt": ocdbt, "use_zarr3": True, "type_handler_registry": registry}
    # Only the inner handler takes a codec.
    inner = BasePyTreeCheckpointHandler(
        compression_spec=_Checksummed(), restore_concurrent_bytes=read_bytes, **options
    )
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(handler_impl=inner, **options))


def write(folder: epath.Path, leaves: Mapping[str, jax.Array]) -> None:
    """Writes this process's shards, and returns once every process has written its own."""
    # Orbax finds the parts of its OCDBT format with a pattern that it does not escape, and would
    # silently write an unreadable checkpoint into a folder such as lr[1e-3].
    _checkpointer(ocdbt=not set("[*?") & set(os.fspath(folder))).save(folder, leaves)


def read(folder: epath.Path, like: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Restores arrays with the shardings of `like`. The folder records whether it has checksums."""
    layouts = ocp.checkpoint_utils.construct_restore_args(like)
    # A shard is held three times over on its way, so only so many bytes are read at a time. Orbax
    # refuses a read that reaches the limit, and none exceeds its array. A bucket needs many reads at once.
    largest = max(leaf.size * leaf.dtype.itemsize for leaf in like.values())
    limit = max(largest + 1, _LEAST_READ_BYTES) if storage.is_local(folder) else None
    return _checkpointer(read_bytes=limit).restore(folder, ocp.args.PyTreeRestore(like, layouts))
