"""Carries the worker protocol between processes of one machine and user, over a Unix socket.

gRPC passes each message through several threads on either side, which costs a request more than
half a millisecond. Here a message is its length and its bytes. Only Linux has such sockets: they
leave no file behind, and anyone may bind or dial one, so each side checks who the other is.
"""

import os
import socket
import struct

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group


def socket_name(prefix: str, address: str) -> str:
    """The socket of the worker whose gRPC port is at `address`."""
    return f"\0{prefix}-{address}"


def is_own(connected: socket.socket) -> bool:
    """Whether the process at the other end belongs to this one's user."""
    peer = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(peer)[1]
    return user == os.geteuid()


def frame(*messages: bytes) -> bytes:
    """Puts each message's length before it."""
    return b"".join([part for each in messages for part in (_LENGTH.pack(len(each)), each)])


class Frames:
    """Finds the messages in a stream of frames, however it is cut."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the messages that `data` completes."""
        self._unread += data
        messages, at = [], 0
        with memoryview(self._unread) as unread:
            while (start := at + _LENGTH.size) <= len(unread):
                if (end := start + _LENGTH.unpack_from(unread, at)[0]) > len(unread):
                    break
                messages.append(unread[start:end].tobytes())
                at = end
        del self._unread[:at]
        return messages
