"""Spells GGUF files byte by byte, so that tests can write what no real writer would."""

import struct

from gguf import GGMLQuantizationType, GGUFValueType


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def text_key(name, text):
    return string(name) + struct.pack("<I", GGUFValueType.STRING) + string(text)


def integer_key(name, value):
    return string(name) + struct.pack("<Iq", GGUFValueType.INT64, value)


def array_key(name, kind, count):
    """Only the declaration, with no elements after it."""
    return string(name) + struct.pack("<IIQ", GGUFValueType.ARRAY, kind, count)


def tensor(name, sizes=(8,), kind=GGMLQuantizationType.F32, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def gguf_bytes(keys=(), tensors=(), *, version=3, counts=None, data=256):
    """A header, and then `data` zeros."""
    start = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    return b"".join([start, *keys, *tensors, bytes(data)])
