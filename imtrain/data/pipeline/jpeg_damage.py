"""Tell a damaged JPEG from one that is only untidy.

libjpeg-turbo decodes both, with a warning. It fills what a cut-off file lacks with grey, and it makes noise of all that
follows a zeroed block. Stray bytes between the parts of a file, which some of ImageNet's have, do no harm.
"""

import re
import struct
from typing import NamedTuple

import simplejpeg

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
BASELINE, EXTENDED, PROGRESSIVE = FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
HUFFMAN_MARKER, SCAN_MARKER = 0xC4, 0xDA
SIZE_IN_FRAME, CHANNELS_IN_FRAME = 5, 9  # Offsets in the frame header.
METADATA_MARKERS = (*range(0xE0, 0xF0), 0xFE)
NEXT_MARKER = re.compile(rb"\xff[^\x00\xff]")
HARMFUL_WARNING = re.compile(r"premature end|bad Huffman code|bad arithmetic code|instead of RST|bogus", re.IGNORECASE)
STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker")
ZEROED_BLOCK, LONG_ZEROED_BLOCK = bytes(32), bytes(256)
DAMAGED = "the JPEG is cut off or damaged"


class _Parts(NamedTuple):
    segments: list[bytes]
    """The header, less metadata and stray bytes. The last segment starts the first scan."""
    frame: bytes
    coded: bytes
    """All that follows, up to the end marker."""


def _parts(data: bytes) -> _Parts | None:
    segments, offset = [], len(START_OF_IMAGE)
    while (found := NEXT_MARKER.search(data, offset)) and found.end() + 2 <= len(data):
        marker, length = struct.unpack_from(">BH", data, found.start() + 1)
        offset = found.end() + length
        if marker not in METADATA_MARKERS:
            segments.append(data[found.start() : offset])
        if marker == SCAN_MARKER:
            frames = [each for each in segments if each[1] in FRAME_MARKERS and len(each) > CHANNELS_IN_FRAME]
            end = data.find(END_OF_IMAGE, offset)
            return _Parts(segments, frames[0], data[offset : end if end >= 0 else None]) if frames else None
    return None


def _zeros_can_be_pixels(parts: _Parts) -> bool:
    """They code a flat area, if the first code of a Huffman table is the one that ends a block."""
    for segment in parts.segments:
        start = 4  # After the marker and the length, each table has its kind, 16 counts of codes, and their symbols.
        while segment[1] == HUFFMAN_MARKER and start + 17 < len(segment):
            is_for_detail, first_symbol = segment[start] >> 4, segment[start + 17]
            if is_for_detail and first_symbol == 0:
                return True
            start += 17 + sum(segment[start + 1 : start + 17])
    return False


def _has_zeroed_block(parts: _Parts) -> bool:
    coded = parts.coded.rstrip(b"\0")  # Some cameras pad the end.
    if ZEROED_BLOCK not in coded:
        return False
    if parts.frame[1] != PROGRESSIVE:
        return not _zeros_can_be_pixels(parts)
    # The scans of the blocks' means may hold any number of zeros. Those of their detail hold a thousand bits at most.
    for scan in coded.split(bytes([0xFF, SCAN_MARKER]))[1:]:
        header = scan[: int.from_bytes(scan[:2], "big")]
        is_for_detail = header[-3:-2] != b"\0"
        if is_for_detail and LONG_ZEROED_BLOCK in scan:
            return True
    return False


def _first_warning(parts: _Parts) -> str:
    """The decoder tells only the first, so it gets a tidy header, in which no harmless one can hide a later one."""
    *tables, scan = parts.segments
    if parts.frame[1] != PROGRESSIVE:
        scan = scan[:-3] + bytes([0, 63, 0])  # Sequential files do not use these three, and some leave them zero.
    tidy = b"".join([START_OF_IMAGE, *tables, scan, parts.coded, END_OF_IMAGE])
    colours = "CMYK" if parts.frame[CHANNELS_IN_FRAME] == 4 else "GRAY"
    try:
        simplejpeg.decode_jpeg(tidy, colours, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def plain_damage(data: bytes) -> str | None:
    """What can be seen without decoding."""
    if (parts := _parts(data)) is None:
        return None
    height, width = struct.unpack_from(">HH", parts.frame, SIZE_IN_FRAME)
    if 8 * len(parts.coded) < (height // 8) * (width // 8):  # Each block of 8x8 takes at least one bit.
        return f"{DAMAGED} ({len(data):,} bytes cannot hold {width}x{height} pixels)"
    if _has_zeroed_block(parts):
        return f"{DAMAGED} (a block of it is zeroed)"
    return None


def decoding_damage(data: bytes) -> str | None:
    """What shows when all of the file is decoded."""
    if (parts := _parts(data)) is None:
        return None
    warning = _first_warning(parts)
    if HARMFUL_WARNING.search(warning):
        return f"{DAMAGED} ({warning.removeprefix('Corrupt JPEG data: ')})"
    if stray := STRAY_BYTES.search(warning):
        # Zeros decode to many blocks, so the image ends early and bytes are left over. Padding is left over too.
        if ZEROED_BLOCK in parts.coded[: -int(stray[1])]:
            return f"{DAMAGED} (a block of it is zeroed)"
    return None
