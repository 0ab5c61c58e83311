"""A fast way to decode the usual PNG: 8 bits, no palette, no transparent colour and not interlaced.

Most of a PNG library's time goes on zlib. libdeflate is twice as fast, so it unpacks and checks the data, and the PNG
library is left only to undo the rows' filters. That library is pyspng, because it does not compute the checksums again.
"""

import struct
from typing import NamedTuple

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHUNK_START = struct.Struct(">I4s")  # Length and kind. The content and a checksum of four bytes follow.
HEADER = struct.Struct(">8sI4sIIBB2xB4x")  # With width, height, depth, colour type and interlacing.
END = b"\0\0\0\0IEND\xaeB`\x82"
UNREAD_CHECKSUM = bytes(4)
CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By colour type.


class PlainPng(NamedTuple):
    height: int
    width: int
    channels: int
    header: bytes
    pieces: list[memoryview]
    """Of the compressed data."""

    def decode(self) -> np.ndarray:
        import imagecodecs
        import pyspng

        size = self.height * (1 + self.width * self.channels)  # Each row starts with the number of its filter.
        stored = imagecodecs.deflate_encode(imagecodecs.deflate_decode(b"".join(self.pieces), out=size), level=0)
        chunk = [CHUNK_START.pack(len(stored), b"IDAT"), stored, UNREAD_CHECKSUM]
        has_alpha = self.channels in (2, 4)  # pyspng gives no grey with alpha.
        return pyspng.load(b"".join([self.header, *chunk, END]), "RGBA" if has_alpha else None)


def plain_png(data: bytes) -> PlainPng | None:
    """None for any other file, and for one that is cut off."""
    if len(data) < HEADER.size or not data.startswith(SIGNATURE):
        return None
    _, _, kind, width, height, depth, colour_type, is_interlaced = HEADER.unpack_from(data)
    if kind != b"IHDR" or depth != 8 or colour_type not in CHANNELS or is_interlaced:
        return None
    offset, pieces, view = HEADER.size, [], memoryview(data)
    while offset + CHUNK_START.size <= len(data) and kind != b"tRNS":
        length, kind = CHUNK_START.unpack_from(data, offset)
        offset += CHUNK_START.size
        if kind == b"IDAT":
            pieces.append(view[offset : offset + length])
        elif kind == b"IEND":
            return PlainPng(height, width, CHANNELS[colour_type], data[: HEADER.size], pieces)
        offset += length + 4
    return None
