"""The in-memory pixel format, and the low-level handling of JPEG, PNG and TIFF files on which decode.py builds.

Between the decoder and the device, an image is a uint8 array of shape (height, width, 4) in RGBX layout. The fourth
byte is padding. libjpeg-turbo, Pillow and torch's resize all work on four bytes per pixel, so keeping it avoids
repacking the image each time it passes from one to another.
"""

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
from PIL import ExifTags, Image

# JPEG
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
BASELINE, EXTENDED, PROGRESSIVE = FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
HUFFMAN_MARKER, SCAN_MARKER, EXIF_MARKER = 0xC4, 0xDA, 0xE1
METADATA_MARKERS = (*range(0xE0, 0xF0), 0xFE)
FRAME_SIZE_OFFSET, FRAME_CHANNELS_OFFSET = 5, 9  # Within the frame header.
NEXT_MARKER = re.compile(rb"\xff[^\x00\xff]")
HARMFUL_WARNING = re.compile(r"premature end|bad Huffman code|bad arithmetic code|instead of RST|bogus", re.IGNORECASE)
STRAY_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker")
ZERO_RUN, LONG_ZERO_RUN = bytes(32), bytes(256)
DAMAGED_JPEG = "the JPEG is truncated or damaged"
ZEROED_JPEG = f"{DAMAGED_JPEG} (part of it is filled with zeros)"

# PNG
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_HEADER = struct.Struct(">8sI4sIIBB2xB4x")  # The signature and the IHDR chunk.
PNG_DEPTH_OFFSET = 24
PNG_CHUNK_HEADER = struct.Struct(">I4s")  # Length and type. The data and a 4-byte checksum follow.
PNG_DUMMY_CHECKSUM = bytes(4)
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By colour type.

# TIFF
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # Photometric interpretations.

# EXIF orientations, each with what makes the image upright: whether to transpose it, and then which axes to flip.
UPRIGHT = 1
ORIENTATIONS: dict[int, tuple[bool, tuple[int, ...]]] = {
    UPRIGHT: (False, ()),
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


# Conversions to and from RGBX arrays


def as_uint32(pixels: np.ndarray) -> np.ndarray:
    """Return a view with one integer per pixel. Copying whole pixels is several times faster than copying bytes."""
    return pixels.view("<u4")[..., 0]


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.frombytes("RGB", pixels.shape[1::-1], np.ascontiguousarray(pixels).data, "raw", "RGBX")


def from_pillow(image: Image.Image) -> np.ndarray:
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, image.width, 4)


def pillow_view(pixels: np.ndarray) -> Image.Image:
    """Wrap the array in a Pillow image of mode RGBX. Unlike `to_pillow`, this does not copy a contiguous array."""
    return Image.frombuffer("RGBX", pixels.shape[1::-1], np.ascontiguousarray(pixels), "raw", "RGBX", 0, 1)


def rgbx_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return np.frombuffer(pillow_view(pixels).tobytes("raw", "RGB"), np.uint8).reshape(*pixels.shape[:2], 3)


def rgb_to_rgbx(rgb: np.ndarray) -> np.ndarray:
    """Add the padding byte to a contiguous RGB array, or to a crop of one."""
    height, width = rgb.shape[:2]
    pixels = np.empty((height, width, 4), np.uint8)
    # Each pixel is copied together with the byte that follows it. The last column may have no such byte.
    as_uint32(pixels)[:, :-1] = as_uint32(as_strided(rgb, (height, width - 1, 4), rgb.strides))
    pixels[:, -1, :3] = rgb[:, -1]
    return pixels


# Detecting damaged JPEGs
#
# libjpeg-turbo decodes a damaged file with only a warning: the missing part of a truncated file becomes grey, and
# everything after a zero-filled range becomes noise. It also warns about harmless faults, such as the stray bytes
# between segments in some ImageNet files. These functions tell the two cases apart.


class _ParsedJpeg(NamedTuple):
    segments: list[bytes]
    """The header segments, without metadata and stray bytes. The last one is the header of the first scan."""
    frame_header: bytes
    scan_data: bytes
    """Everything after the segments, up to the end-of-image marker."""


def jpeg_structure_error(data: bytes) -> str | None:
    """Describe any damage that can be found without decoding the file."""
    if (jpeg := _parse_jpeg(data)) is None:
        return None
    height, width = struct.unpack_from(">HH", jpeg.frame_header, FRAME_SIZE_OFFSET)
    if 8 * len(jpeg.scan_data) < (height // 8) * (width // 8):  # Each 8x8 block takes at least one bit.
        return f"{DAMAGED_JPEG} ({len(data):,} bytes cannot hold {width}x{height} pixels)"
    return ZEROED_JPEG if _has_invalid_zero_run(jpeg) else None


def jpeg_decoding_error(data: bytes) -> str | None:
    """Decode the whole file, and describe any damage that the decoder's warning reveals."""
    if (jpeg := _parse_jpeg(data)) is None:
        return None
    warning = _first_warning(jpeg)
    if HARMFUL_WARNING.search(warning):
        return f"{DAMAGED_JPEG} ({warning.removeprefix('Corrupt JPEG data: ')})"
    if stray := STRAY_BYTES_WARNING.search(warning):
        # A zero run decodes to many blocks, so the image ends early and bytes are left over. Harmless padding is
        # left over too, so only zeros in the part that was decoded count as damage.
        if ZERO_RUN in jpeg.scan_data[: -int(stray[1])]:
            return ZEROED_JPEG
    return None


def _parse_jpeg(data: bytes) -> _ParsedJpeg | None:
    segments, offset = [], len(START_OF_IMAGE)
    while (match := NEXT_MARKER.search(data, offset)) and match.end() + 2 <= len(data):
        marker, length = struct.unpack_from(">BH", data, match.start() + 1)
        offset = match.end() + length
        if marker not in METADATA_MARKERS:
            segments.append(data[match.start() : offset])
        if marker == SCAN_MARKER:
            frames = [each for each in segments if each[1] in FRAME_MARKERS and len(each) > FRAME_CHANNELS_OFFSET]
            end = data.find(END_OF_IMAGE, offset)
            return _ParsedJpeg(segments, frames[0], data[offset : end if end >= 0 else None]) if frames else None
    return None


def _has_invalid_zero_run(jpeg: _ParsedJpeg) -> bool:
    scan_data = jpeg.scan_data.rstrip(b"\0")  # Some cameras pad the end.
    if ZERO_RUN not in scan_data:
        return False
    if jpeg.frame_header[1] != PROGRESSIVE:
        return not _zeros_encode_flat_blocks(jpeg)
    # A DC scan may contain any number of zeros. In an AC scan, a valid run has at most a thousand bits.
    for scan in scan_data.split(bytes([0xFF, SCAN_MARKER]))[1:]:
        header = scan[: int.from_bytes(scan[:2], "big")]
        is_ac_scan = header[-3:-2] != b"\0"
        if is_ac_scan and LONG_ZERO_RUN in scan:
            return True
    return False


def _zeros_encode_flat_blocks(jpeg: _ParsedJpeg) -> bool:
    """Return whether the first code of an AC Huffman table means end-of-block. A zero run is then a flat area."""
    for segment in jpeg.segments:
        start = 4  # After the marker and the length, each table has its class, 16 code counts, and the symbols.
        while segment[1] == HUFFMAN_MARKER and start + 17 < len(segment):
            is_ac_table, first_symbol = segment[start] >> 4, segment[start + 17]
            if is_ac_table and first_symbol == 0:
                return True
            start += 17 + sum(segment[start + 1 : start + 17])
    return False


def _first_warning(jpeg: _ParsedJpeg) -> str:
    """Return the decoder's first warning, or an empty string.

    The decoder reports only one, so it gets a cleaned header. Otherwise a harmless warning could hide a serious one.
    """
    *tables, scan_header = jpeg.segments
    if jpeg.frame_header[1] != PROGRESSIVE:
        # Sequential files do not use the last three fields, and some encoders leave them at zero.
        scan_header = scan_header[:-3] + bytes([0, 63, 0])
    cleaned = b"".join([START_OF_IMAGE, *tables, scan_header, jpeg.scan_data, END_OF_IMAGE])
    colourspace = "CMYK" if jpeg.frame_header[FRAME_CHANNELS_OFFSET] == 4 else "GRAY"
    try:
        simplejpeg.decode_jpeg(cleaned, colourspace, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


# Fast decoding of simple PNGs


class SimplePng(NamedTuple):
    """An 8-bit PNG without a palette, a transparent colour or interlacing."""

    height: int
    width: int
    channels: int
    header: bytes
    compressed_chunks: list[memoryview]

    def decode(self) -> np.ndarray:
        """Decompress and verify the data with libdeflate, and let pyspng undo the row filters.

        A PNG library spends most of its time in zlib, and libdeflate is twice as fast. pyspng is given a PNG with
        uncompressed data, and was chosen because it does not compute the checksums again.
        """
        import imagecodecs
        import pyspng

        size = self.height * (1 + self.width * self.channels)  # Each row starts with its filter type.
        rows = imagecodecs.deflate_decode(b"".join(self.compressed_chunks), out=size)
        uncompressed = imagecodecs.deflate_encode(rows, level=0)
        chunk = [PNG_CHUNK_HEADER.pack(len(uncompressed), b"IDAT"), uncompressed, PNG_DUMMY_CHECKSUM]
        has_alpha = self.channels in (2, 4)  # pyspng cannot return grey with alpha.
        return pyspng.load(b"".join([self.header, *chunk, PNG_END]), "RGBA" if has_alpha else None)


def parse_simple_png(data: bytes) -> SimplePng | None:
    """Return None if the file is truncated or is not a simple PNG."""
    if len(data) < PNG_HEADER.size or not data.startswith(PNG_SIGNATURE):
        return None
    _, _, chunk_type, width, height, depth, colour_type, is_interlaced = PNG_HEADER.unpack_from(data)
    if chunk_type != b"IHDR" or depth != 8 or colour_type not in PNG_CHANNELS or is_interlaced:
        return None
    offset, chunks, view = PNG_HEADER.size, [], memoryview(data)
    while offset + PNG_CHUNK_HEADER.size <= len(data) and chunk_type != b"tRNS":
        length, chunk_type = PNG_CHUNK_HEADER.unpack_from(data, offset)
        offset += PNG_CHUNK_HEADER.size
        if chunk_type == b"IDAT":
            chunks.append(view[offset : offset + length])
        elif chunk_type == b"IEND":
            return SimplePng(height, width, PNG_CHANNELS[colour_type], data[: PNG_HEADER.size], chunks)
        offset += length + 4
    return None


# Images with more than 8 bits per channel: 16-bit PNGs, and TIFFs of wider integers or floats


class PixelRange(NamedTuple):
    """The values that map to 0 and 255 when a high-bit-depth image is converted to 8 bits."""

    black: float
    white: float


class HighDepthPixels(NamedTuple):
    """The decoded values of a high-bit-depth image, in the file's own dtype."""

    colour: np.ndarray
    """Shape (height, width, 1) or (height, width, 3)."""
    alpha: np.ndarray | None = None
    """Shape (height, width, 1), with values from 0 to 1."""

    @classmethod
    def from_array(cls, values: np.ndarray, has_alpha: bool | None = None) -> "HighDepthPixels":
        """Split a grey or RGB array into colour and alpha. By default, a second or fourth channel is alpha."""
        values = values.reshape(*values.shape[:2], -1)
        channels = 1 if values.shape[2] < 3 else 3
        if has_alpha is None:
            has_alpha = values.shape[2] > channels
        if not has_alpha:
            return cls(values[:, :, :channels])
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        return cls(values[:, :, :channels], np.clip(values[:, :, channels : channels + 1] / np.float32(opaque), 0, 1))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "HighDepthPixels":
        """Apply a geometric operation to both colour and alpha."""
        return HighDepthPixels(function(self.colour), None if self.alpha is None else function(self.alpha))

    def upright(self, orientation: int) -> "HighDepthPixels":
        transpose, flip_axes = ORIENTATIONS[orientation]
        return self.map(lambda values: np.flip(values.swapaxes(0, 1) if transpose else values, flip_axes))

    def to_8_bit(self, pixel_range: PixelRange) -> Image.Image:
        """Convert to RGB. Values outside the range are clipped, NaN is black, and alpha is blended onto white."""
        black, white = pixel_range
        with np.errstate(over="ignore", invalid="ignore"):
            levels = (self.colour.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
        levels = np.clip(np.nan_to_num(levels, copy=False), 0, 255)
        if self.alpha is not None:
            levels = levels * self.alpha + 255 * (1 - self.alpha)
        pixels = (levels + 0.5).astype(np.uint8)
        return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


class HighDepthFile(NamedTuple):
    """A high-bit-depth image before decoding. Its size is the stored one, before the orientation is applied."""

    height: int
    width: int
    orientation: int
    decode: Callable[[], HighDepthPixels]


def is_16_bit_png(data: bytes) -> bool:
    return data.startswith(PNG_SIGNATURE) and data[PNG_DEPTH_OFFSET : PNG_DEPTH_OFFSET + 1] == bytes([16])


def decode_16_bit_png(data: bytes) -> HighDepthPixels:
    """Decode with imagecodecs, because Pillow drops the low byte of 16-bit colour values."""
    import imagecodecs

    with _logger_disabled("imagecodecs"):
        return HighDepthPixels.from_array(imagecodecs.png_decode(data))


def open_high_depth_tiff(data: bytes) -> HighDepthFile | None:
    """Return None unless the TIFF is grey or RGB and has more than 8 bits per channel."""
    import tifffile

    with _logger_disabled("tifffile"):
        page = tifffile.TiffFile(io.BytesIO(data)).pages.first
    if np.max(page.bitspersample) <= 8 or page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB):
        return None

    def decode() -> HighDepthPixels:
        values = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):  # The channels are stored as separate planes.
            values = np.moveaxis(values, 0, -1)
        if page.photometric == WHITE_IS_ZERO and values.dtype.kind == "u":
            values = 2**page.bitspersample - 1 - values
        return HighDepthPixels.from_array(values, has_alpha=any(page.extrasamples))

    orientation = int(page.tags.valueof(ExifTags.Base.Orientation, UPRIGHT))
    if orientation not in ORIENTATIONS:
        orientation = UPRIGHT
    return HighDepthFile(page.imagelength, page.imagewidth, orientation, decode)


@contextlib.contextmanager
def _logger_disabled(name: str) -> Iterator[None]:
    """Silence a library that would repeat the same harmless warnings in every epoch."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
