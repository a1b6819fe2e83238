"""Messages between the host and a keeper: lists of byte strings, with file descriptors alongside."""

import _socket
import sys

_WORD = 8
_DESCRIPTOR = 4
_MOST_DESCRIPTORS = 4


def send(channel: _socket.socket, parts: list[bytes], descriptors: tuple[int, ...] = ()) -> None:
    rights = b"".join(each.to_bytes(_DESCRIPTOR, sys.byteorder) for each in descriptors)
    channel.sendmsg([b"\n"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if rights else [])
    sizes = (len(parts), *map(len, parts))
    channel.sendall(b"".join([*(size.to_bytes(_WORD, "big") for size in sizes), *parts]))


def receive(channel: _socket.socket) -> tuple[list[bytes], list[int]]:
    """Raises ConnectionError if the other side has gone."""
    room = _socket.CMSG_SPACE(_DESCRIPTOR * _MOST_DESCRIPTORS)
    _, ancillary, _, _ = channel.recvmsg(1, room, _socket.MSG_CMSG_CLOEXEC)
    descriptors = [each for _, _, rights in ancillary for each in memoryview(rights).cast("i")]
    count = int.from_bytes(_exactly(channel, _WORD), "big")
    header = _exactly(channel, _WORD * count)
    sizes = [int.from_bytes(header[at : at + _WORD], "big") for at in range(0, len(header), _WORD)]
    return [_exactly(channel, size) for size in sizes], descriptors


def _exactly(channel: _socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := channel.recv(min(size, 1 << 20))):
            raise ConnectionResetError("the other side has gone")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
