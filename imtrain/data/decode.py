"""Decode images to upright RGBX pixels, doing only the work that the requested region needs.

`open_image` takes what a reader returns for one image, usually the bytes of a file, and parses only the header. The
result is a `LazyImage`. A transform (transforms.py) chooses a crop from its size and then calls `region`, which
decodes it. Because the crop is known first, a JPEG can be decoded at a reduced scale and only down to the crop's last
row, and a tiled JPEG from a pack only where the crop is.
"""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from imtrain.data import formats
from imtrain.data.formats import UPRIGHT, HighDepthFile, HighDepthPixels, PixelRange, from_pillow, to_pillow
from imtrain.system.errors import first_line
from imtrain.system.sizes import ceil_div

MAX_PIXELS = 500_000_000  # The largest cameras have 400 megapixels.
# Without this list, Pillow would pass an EPS file that is named like an image to Ghostscript.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")

TILE_HEIGHT, TILE_WIDTH = 16, 32  # Two 4:2:0 minimum coded units, side by side.
TILED_MAGIC = b"IMTL"
TILED_HEADER = struct.Struct("<4sHHHH")  # The magic number, height, width and JpegLayout.
MAX_SIDE = 8192  # Of a tiled JPEG.
RESTART_MARKERS = np.resize(np.arange(0xD0, 0xD8, dtype=np.uint8), MAX_SIDE**2 // (TILE_HEIGHT * TILE_WIDTH))

StoredImage = bytes | Image.Image | np.ndarray
"""A file's bytes, a pack record, a Pillow image, or an array of shape (height, width) or (height, width, channels)."""


class UnreadableImageError(Exception):
    """The file is missing, empty, truncated, damaged, too large, or not an image."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def crop(self, pixels: np.ndarray, reduction: int = 1) -> np.ndarray:
        """Return a view of this box in an image that was decoded at 1/reduction of its size."""
        top, left = (self.top + reduction // 2) // reduction, (self.left + reduction // 2) // reduction
        bottom, right = ceil_div(self.top + self.height, reduction), ceil_div(self.left + self.width, reduction)
        return pixels[top:bottom, left:right]


class LazyImage(Protocol):
    """An opened image, whose upright size is known and whose pixels are decoded on request."""

    height: int
    width: int
    supports_reduction: bool
    """Whether the decoder can produce the image at a reduced scale, as it can for a JPEG."""

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        """Decode the box, at 1/reduction (1, 2, 4 or 8) of its size if that is supported and otherwise at full size."""


def full_box(image: LazyImage) -> Box:
    return Box(0, 0, image.height, image.width)


def open_image(stored: StoredImage, pixel_range: PixelRange | None = None, is_verified: bool = False) -> LazyImage:
    """Open an image in any of its stored forms.

    `pixel_range` applies to images with more than 8 bits per channel. `is_verified` says that the image has been
    decoded successfully before, so the check for damage can be skipped.
    """
    if isinstance(stored, bytes):
        return TiledImage(stored) if stored.startswith(TILED_MAGIC) else open_bytes(stored, pixel_range, is_verified)
    try:
        if isinstance(stored, Image.Image):
            stored = ImageOps.exif_transpose(stored) or stored
            if not stored.mode.startswith(("I", "F")):
                return ArrayImage(from_pillow(_to_rgb(stored)))
        values = np.asarray(stored)
        if values.dtype == np.uint8:
            return ArrayImage(from_pillow(_to_rgb(Image.fromarray(values))))
    except (OSError, TypeError, ValueError) as error:
        raise UnreadableImageError(first_line(error)) from error
    height, width = values.shape[:2]
    return HighDepthImage(
        HighDepthFile(height, width, UPRIGHT, lambda: HighDepthPixels.from_array(values)), pixel_range
    )


def open_bytes(data: bytes, pixel_range: PixelRange | None = None, is_verified: bool = False) -> LazyImage:
    """Open the contents of an image file."""
    if not data:
        raise UnreadableImageError("the file is empty")
    image = _choose_decoder(data, pixel_range, is_verified)
    if not 0 < image.height * image.width <= MAX_PIXELS:
        raise UnreadableImageError(f"{image.width}x{image.height} is outside the limits of 1 to {MAX_PIXELS:,} pixels")
    return image


def _choose_decoder(data: bytes, pixel_range: PixelRange | None, is_verified: bool) -> LazyImage:
    if layout := jpeg_layout(data):
        return JpegImage(data, layout.frame_offset, is_verified)
    if data.startswith(formats.TIFF_SIGNATURES):
        with _library_call():
            tiff = formats.open_high_depth_tiff(data)
        if tiff:
            return HighDepthImage(tiff, pixel_range)
    image = PillowImage(data, is_verified)
    if image.orientation == UPRIGHT and (png := formats.parse_simple_png(data)):
        return PngImage(png, fallback=image)
    return HighDepthImage(image.as_high_depth_file(), pixel_range) if image.is_high_depth else image


# JPEG


class JpegLayout(NamedTuple):
    frame_offset: int
    """The start of the frame header, which holds the image size."""
    scan_offset: int
    """The start of the compressed pixel data."""


def jpeg_layout(data: bytes) -> JpegLayout | None:
    """Parse the header of a file that `JpegImage` can decode. Return None for any other file."""
    if not (data.startswith(formats.START_OF_IMAGE) and data.endswith(formats.END_OF_IMAGE)):
        return None  # Only a full decode can tell a truncated file from one with trailing data.
    offset, frame_offset = 2, 0
    while offset + 10 < len(data) and data[offset] == 0xFF:
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        end = offset + 2 + length
        if marker in formats.FRAME_MARKERS and data[offset + formats.FRAME_CHANNELS_OFFSET] in (1, 3):
            frame_offset = offset
        elif marker == formats.EXIF_MARKER and data.startswith(b"Exif", offset + 4):
            if _exif_orientation(data[offset + 4 : end]) != UPRIGHT:
                return None
        elif marker == formats.SCAN_MARKER:
            return JpegLayout(frame_offset, end) if frame_offset else None
        offset = end
    return None


class JpegImage:
    """A complete, upright, grey or colour JPEG. Nearly every file in a photo dataset is one."""

    supports_reduction = True

    def __init__(self, data: bytes, frame_offset: int, is_verified: bool) -> None:
        self.data, self.frame_offset, self.is_verified = data, frame_offset, is_verified
        self.height, self.width = struct.unpack_from(">HH", data, frame_offset + formats.FRAME_SIZE_OFFSET)

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        if not self.is_verified:
            # The first decode covers the whole file. Otherwise a damaged file would be unreadable for some crops only.
            _raise_if_damaged(formats.jpeg_structure_error(self.data))
            with contextlib.suppress(UnreadableImageError):
                pixels = _decode_jpeg(
                    bytearray(self.data), self.frame_offset, self.height, self.width, reduction, strict=True
                )
                self.is_verified = True
                return box.crop(pixels, reduction)
            _raise_if_damaged(formats.jpeg_decoding_error(self.data))
        # Chroma is interpolated from the row below, so two extra rows give the same pixels as a full decode.
        rows = min(self.height, box.top + box.height + 2 * reduction)
        try:
            pixels = _decode_jpeg(bytearray(self.data), self.frame_offset, rows, self.width, reduction)
        except UnreadableImageError:
            # Pillow supports more kinds of chroma subsampling.
            return PillowImage(self.data, is_verified=True).region(box, reduction)
        return box.crop(pixels, reduction)


def _decode_jpeg(
    data: bytearray,
    frame_offset: int,
    height: int,
    width: int,
    reduction: int,
    fast_chroma: bool = False,
    strict: bool = False,
) -> np.ndarray:
    """Overwrite the size in the frame header of `data`, and decode it. The decoder stops after `height` rows.

    With `strict`, any warning is an error, including the warning about rows that were left unread.
    """
    struct.pack_into(">HH", data, frame_offset + formats.FRAME_SIZE_OFFSET, height, width)
    size = {"min_height": ceil_div(height, reduction), "min_width": ceil_div(width, reduction)} if reduction > 1 else {}
    try:
        # The fast DCT stays off: it would save 2% of the time and change pixels by more than one grey level.
        return simplejpeg.decode_jpeg(data, "RGBX", False, fast_chroma, strict=strict, **size)
    except ValueError as error:
        raise UnreadableImageError(first_line(error)) from error


def _raise_if_damaged(reason: str | None) -> None:
    if reason:
        raise UnreadableImageError(reason)


# Tiled JPEG, the format of a pack's training images


def encode_tiled(pixels: np.ndarray, quality: int) -> bytes:
    """Encode RGBX pixels as a record for `TiledImage`."""
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, 0), (0, -width % TILE_WIDTH), (0, 0)), "edge")  # No tile may wrap to the next row.
    output = io.BytesIO()
    to_pillow(padded).save(output, "JPEG", quality=quality, subsampling="4:2:0", optimize=True, restart_marker_blocks=2)
    jpeg = output.getvalue()
    layout = jpeg_layout(jpeg)
    assert layout is not None
    return TILED_HEADER.pack(TILED_MAGIC, height, width, *layout) + jpeg


class TiledImage:
    """A JPEG with a restart marker after every tile, so that each tile is compressed independently.

    The tiles that a crop covers are joined into a smaller JPEG, and the rest of the image is never decoded.
    """

    supports_reduction = True

    def __init__(self, record: bytes) -> None:
        try:
            _, self.height, self.width, self.frame_offset, self.scan_offset = TILED_HEADER.unpack_from(record)
            self.jpeg = memoryview(record)[TILED_HEADER.size :]
            # In scan data, 0xFF is followed by zero unless it starts a marker, so the tile offsets need not be stored.
            scan_data = np.frombuffer(self.jpeg, np.uint8, offset=self.scan_offset)
            after_ff = np.flatnonzero(scan_data[:-1] == 0xFF) + 1
            ends = after_ff[scan_data[after_ff] != 0] + (self.scan_offset + 1)
            grid = ceil_div(self.height, TILE_HEIGHT), ceil_div(self.width, TILE_WIDTH)
            self.starts, self.ends = np.concatenate(([self.scan_offset], ends[:-1])).reshape(grid), ends.reshape(grid)
        except (ValueError, struct.error) as error:
            raise UnreadableImageError("its record in the pack is damaged") from error

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        top, left = box.top // TILE_HEIGHT, box.left // TILE_WIDTH
        bottom, right = ceil_div(box.top + box.height, TILE_HEIGHT), ceil_div(box.left + box.width, TILE_WIDTH)
        starts, ends = self.starts[top:bottom, left:right], self.ends[top:bottom, left:right]
        rows = [self.jpeg[start:end] for start, end in zip(starts[:, 0].tolist(), ends[:, -1].tolist(), strict=True)]
        joined = bytearray().join([self.jpeg[: self.scan_offset], *rows])
        # The decoder expects the restart markers in cyclic order, and an end-of-image marker in place of the last.
        marker_offsets = (ends - starts).cumsum() + (self.scan_offset - 1)
        np.frombuffer(joined, np.uint8)[marker_offsets] = RESTART_MARKERS[: ends.size]
        joined[-2:] = formats.END_OF_IMAGE
        size = (bottom - top) * TILE_HEIGHT, (right - left) * TILE_WIDTH
        # Interpolating the chroma would need the neighbouring tiles.
        pixels = _decode_jpeg(joined, self.frame_offset, *size, reduction, fast_chroma=True)
        return box._replace(top=box.top % TILE_HEIGHT, left=box.left % TILE_WIDTH).crop(pixels, reduction)


# Other formats


class PillowImage:
    """The general decoder, for any 8-bit image that has no faster one."""

    def __init__(self, data: bytes, is_verified: bool) -> None:
        self.data, self.is_verified = data, is_verified
        with _library_call():
            image = self._open()
        self.supports_reduction = image.format in ("JPEG", "MPO")
        self.is_high_depth = image.mode.startswith(("I", "F")) or formats.is_16_bit_png(data)
        self.stored_size = image.height, image.width
        # Pillow applies a TIFF's orientation itself, and reports the upright size.
        self.orientation = UPRIGHT if image.format == "TIFF" else _exif_orientation(image.info.get("exif"))
        self.height, self.width = _upright_size(*self.stored_size, self.orientation)

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        if not self.is_verified and self.data.startswith(formats.START_OF_IMAGE):
            _raise_if_damaged(formats.jpeg_structure_error(self.data) or formats.jpeg_decoding_error(self.data))
            self.is_verified = True
        with _library_call():
            image = self._open()
            reduction = reduction if self.supports_reduction else 1
            if reduction > 1:
                image.draft(None, (image.width // reduction, image.height // reduction))
            if self.orientation != UPRIGHT:
                image = ImageOps.exif_transpose(image) or image
            return box.crop(from_pillow(_to_rgb(image)), reduction)

    def as_high_depth_file(self) -> HighDepthFile:
        def decode() -> HighDepthPixels:
            if formats.is_16_bit_png(self.data):
                return formats.decode_16_bit_png(self.data)
            return HighDepthPixels.from_array(np.asarray(self._open()))

        return HighDepthFile(*self.stored_size, self.orientation, decode)

    def _open(self) -> Image.Image:
        Image.init()
        if self.data[4:8] == b"ftyp" and "HEIF" not in Image.OPEN:
            from pi_heif import register_heif_opener

            register_heif_opener()
        return Image.open(io.BytesIO(self.data), formats=[name for name in PILLOW_FORMATS if name in Image.OPEN])


class PngImage:
    """An upright `SimplePng` whose header Pillow has accepted."""

    supports_reduction = False

    def __init__(self, png: formats.SimplePng, fallback: PillowImage) -> None:
        self.png, self.fallback = png, fallback
        self.height, self.width = png.height, png.width

    def rgb(self) -> np.ndarray:
        """Decode the whole image, without the padding byte."""
        try:
            values = self.png.decode()
        except Exception:  # Pillow tolerates more faults, and has better error messages.
            return formats.rgbx_to_rgb(self.fallback.region(full_box(self)))
        return values if self.png.channels == 3 else np.asarray(_to_rgb(Image.fromarray(values)))

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        return formats.rgb_to_rgbx(box.crop(self.rgb()))


class HighDepthImage:
    """An image with more than 8 bits per channel, which is converted to 8 bits with its dataset's pixel range."""

    supports_reduction = False

    def __init__(self, file: HighDepthFile, pixel_range: PixelRange | None) -> None:
        self.file, self.pixel_range = file, pixel_range
        self.height, self.width = _upright_size(file.height, file.width, file.orientation)

    def values(self) -> HighDepthPixels:
        """Decode the whole image at its original bit depth."""
        with _library_call():
            return self.file.decode().upright(self.file.orientation)

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        if self.pixel_range is None:
            raise UnreadableImageError(
                "it has more than 8 bits per channel, and no pixel range is known. "
                "Train with --pixel_range, or convert it to 8 bits"
            )
        return from_pillow(self.values().map(box.crop).to_8_bit(self.pixel_range))


class ArrayImage:
    """An image that is already decoded to RGBX."""

    supports_reduction = False

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def region(self, box: Box, reduction: int = 1) -> np.ndarray:
        return box.crop(self.pixels)


@contextlib.contextmanager
def _library_call() -> Iterator[None]:
    """Turn an image library's exceptions into UnreadableImageError, and hide its warnings about metadata.

    Pillow's limit on the number of pixels is lifted too, because it rejects real photographs.
    """
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a known format") from error
    except Exception as error:  # Decoders raise many types of exception for a damaged file.
        raise UnreadableImageError(first_line(error)) from error
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB, blending any transparency onto white."""
    is_opaque = image.mode in ("LA", "RGBA") and image.getchannel("A").getextrema()[0] == 255
    if image.has_transparency_data and not is_opaque:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _exif_orientation(exif: bytes | None) -> int:
    if not exif:
        return UPRIGHT
    tags = Image.Exif()
    try:
        with _library_call():
            tags.load(exif)
            orientation = tags.get(ExifTags.Base.Orientation)
            return int(orientation) if orientation in formats.ORIENTATIONS else UPRIGHT
    except UnreadableImageError:  # Damaged metadata does not affect the pixels.
        return UPRIGHT


def _upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    is_transposed, _ = formats.ORIENTATIONS[orientation]
    return (width, height) if is_transposed else (height, width)
