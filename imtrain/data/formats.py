"""The in-memory pixel format, and helpers for particular file formats: JPEG, PNG and TIFF."""

import contextlib
import io
import logging
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.lib.stride_tricks import as_strided
from PIL import Image

# The pipeline's form of an image, and the ways into and out of it.
#
# Pixels are uint8 arrays of shape (height, width, 4). The fourth byte is padding: libjpeg-turbo, Pillow and torch's
# resize all work on four bytes a pixel, so keeping it saves a repacking at each hand-over.


def as_words(pixels: np.ndarray) -> np.ndarray:
    """A view with one number for each pixel. It then moves in one piece, which makes a copy several times faster."""
    return pixels.view("<u4")[..., 0]


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.frombytes("RGB", pixels.shape[1::-1], np.ascontiguousarray(pixels).data, "raw", "RGBX")


def from_pillow(image: Image.Image) -> np.ndarray:
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, image.width, 4)


def shown_to_pillow(pixels: np.ndarray) -> Image.Image:
    """In mode RGBX, which needs no copy."""
    return Image.frombuffer("RGBX", pixels.shape[1::-1], np.ascontiguousarray(pixels), "raw", "RGBX", 0, 1)


def without_padding(pixels: np.ndarray) -> np.ndarray:
    return np.frombuffer(shown_to_pillow(pixels).tobytes("raw", "RGB"), np.uint8).reshape(*pixels.shape[:2], 3)


def with_padding(rgb: np.ndarray) -> np.ndarray:
    """For a box of a dense array. Each pixel is read with the byte after it, which the last column may lack."""
    height, width = rgb.shape[:2]
    pixels = np.empty((height, width, 4), np.uint8)
    as_words(pixels)[:, :-1] = as_words(as_strided(rgb, (height, width - 1, 4), rgb.strides))
    pixels[:, -1, :3] = rgb[:, -1]
    return pixels


# Tell a damaged JPEG from one that is only untidy.
#
# libjpeg-turbo decodes both, with a warning. It fills what a cut-off file lacks with grey, and it makes noise of all
# that
# follows a zeroed block. Stray bytes between the parts of a file, which some of ImageNet's have, do no harm.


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


# A fast way to decode the usual PNG: 8 bits, no palette, no transparent colour and not interlaced.
#
# Most of a PNG library's time goes on zlib. libdeflate is twice as fast, so it unpacks and checks the data, and the
# PNG
# library is left only to undo the rows' filters. That library is pyspng, because it does not compute the checksums
# again.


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


# Images with more than 8 bits to a value: 16-bit PNGs and TIFFs, and TIFFs of integers or floats.


PNG_MAGIC, PNG_DEPTH_OFFSET = b"\x89PNG", 24
TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # TIFF's kinds of colour.
TIFF_ORIENTATION = 274
# For each EXIF orientation: whether to swap rows and columns, and then which axes to flip.
TURNS: dict[int, tuple[bool, int | tuple[int, ...]]] = {
    2: (False, 1),
    3: (False, (0, 1)),
    4: (False, 0),
    5: (True, ()),
    6: (True, 1),
    7: (True, (0, 1)),
    8: (True, 0),
}


class PixelRange(NamedTuple):
    black: float
    white: float


class DeepValues(NamedTuple):
    colour: np.ndarray
    """(height, width, 1 or 3)"""
    opacity: np.ndarray | None = None
    """(height, width, 1), from 0 to 1"""

    @classmethod
    def of(cls, values: np.ndarray, has_alpha: bool | None = None) -> "DeepValues":
        """From grey or RGB values. By default, a second or a fourth channel is alpha."""
        values = values.reshape(*values.shape[:2], -1)
        colours = 1 if values.shape[2] < 3 else 3
        if not (values.shape[2] > colours if has_alpha is None else has_alpha):
            return cls(values[:, :, :colours])
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        return cls(values[:, :, :colours], np.clip(values[:, :, colours : colours + 1] / np.float32(opaque), 0, 1))

    def turned(self, orientation: int) -> "DeepValues":
        swaps, flipped = TURNS.get(orientation, (False, ()))

        def turn(values: np.ndarray) -> np.ndarray:
            return np.flip(values.swapaxes(0, 1) if swaps else values, flipped)

        return DeepValues(turn(self.colour), None if self.opacity is None else turn(self.opacity))

    def in_8_bits(self, pixel_range: PixelRange) -> Image.Image:
        """Values outside the range are clipped, NaN is black, and transparency is blended onto white."""
        black, white = pixel_range
        with np.errstate(over="ignore", invalid="ignore"):
            levels = (self.colour.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
        levels = np.clip(np.nan_to_num(levels, copy=False), 0, 255)
        if self.opacity is not None:
            levels = levels * self.opacity + 255 * (1 - self.opacity)
        pixels = (levels + 0.5).astype(np.uint8)
        return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


class DeepFile(NamedTuple):
    """Its size is as stored, before any turn."""

    height: int
    width: int
    orientation: int
    decode: Callable[[], DeepValues]


@contextlib.contextmanager
def _without_log(library: str) -> Iterator[None]:
    """It would warn of the same harmless things in every epoch."""
    logger = logging.getLogger(library)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def is_deep_png(data: bytes) -> bool:
    return data.startswith(PNG_MAGIC) and data[PNG_DEPTH_OFFSET : PNG_DEPTH_OFFSET + 1] == bytes([16])


def decode_deep_png(data: bytes) -> DeepValues:
    """Pillow would drop the low byte of each colour value."""
    import imagecodecs

    with _without_log("imagecodecs"):
        return DeepValues.of(imagecodecs.png_decode(data))


def open_deep_tiff(data: bytes) -> DeepFile | None:
    """None for a TIFF of 8 bits."""
    import tifffile

    with _without_log("tifffile"):
        page = tifffile.TiffFile(io.BytesIO(data)).pages.first
    if np.max(page.bitspersample) <= 8 or page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB):
        return None

    def decode() -> DeepValues:
        values = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):  # One plane for each channel.
            values = np.moveaxis(values, 0, -1)
        if page.photometric == WHITE_IS_ZERO and values.dtype.kind == "u":
            values = 2**page.bitspersample - 1 - values
        return DeepValues.of(values, has_alpha=any(page.extrasamples))

    return DeepFile(page.imagelength, page.imagewidth, int(page.tags.valueof(TIFF_ORIENTATION, 1)), decode)
