"""Moves files to and from a container, as tar archives that never touch the host's disk."""

import errno
import io
import tarfile
import time

from mimo_jax.sandbox import specs
from mimo_jax.sandbox.inside.files import MOST_ENTRIES

OVERHEAD = 2048 * MOST_ENTRIES  # Bytes of headers and padding.


def pack(files: specs.FirstFiles) -> bytes:
    """Returns an archive that is to be unpacked at the root."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
        for path, content, executable in files:
            member = tarfile.TarInfo(specs.decode(path).lstrip("/"))
            member.size, member.mode, member.mtime = len(content), 0o755 if executable else 0o644, time.time()
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def unpack(data: bytes, most_bytes: int) -> dict[str, bytes]:
    """Returns an archive's regular files. It is not trusted, since the policy may have replaced `tar`."""
    found: dict[str, bytes] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as archive:
            for count, member in enumerate(archive):
                name, linked = member.name.removeprefix("./"), member.linkname.removeprefix("./")
                if count > MOST_ENTRIES or not 0 <= member.size <= most_bytes:
                    raise ValueError("they are over the limits")
                if name.startswith("/") or ".." in name.split("/"):
                    raise ValueError("one lies outside the working folder")
                if member.isreg() and (file := archive.extractfile(member)):
                    found[name] = file.read()
                elif member.islnk() and linked in found:
                    found[name] = found[linked]
                if (most_bytes := most_bytes - len(found.get(name, b""))) < 0:
                    raise ValueError("they are over the limits")
    except Exception as error:  # tarfile raises many kinds.
        raise OSError(errno.EFBIG, f"Cannot read the files: {error}") from None
    return dict(sorted(found.items()))
