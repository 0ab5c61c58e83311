"""The one decoder: file bytes to upright RGB pixels, doing no more work than the wanted region needs."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from imtrain.data.formats import (
    CHANNELS_IN_FRAME,
    END_OF_IMAGE,
    FRAME_MARKERS,
    SCAN_MARKER,
    SIZE_IN_FRAME,
    START_OF_IMAGE,
    TIFF_MAGICS,
    DeepFile,
    DeepValues,
    PixelRange,
    PlainPng,
    decode_deep_png,
    decoding_damage,
    from_pillow,
    is_deep_png,
    open_deep_tiff,
    plain_damage,
    plain_png,
    to_pillow,
    with_padding,
    without_padding,
)
from imtrain.system.errors import first_line
from imtrain.system.sizes import ceil_div

MAX_PIXELS = 500_000_000  # The largest cameras make 400 million.
# Pillow would otherwise hand an EPS file with an image's name to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")

EXIF_MARKER = 0xE1
UPRIGHT, ORIENTATIONS, ON_ITS_SIDE = 1, range(1, 9), range(5, 9)  # EXIF's numbers.


class UnreadableImageError(Exception):
    """The file is missing, empty, cut off, damaged, too large or no image."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, pixels: np.ndarray, shrink: int = 1) -> np.ndarray:
        """This box out of an image that was decoded at 1/shrink of its size."""
        top, left = (self.top + shrink // 2) // shrink, (self.left + shrink // 2) // shrink
        bottom, right = ceil_div(self.top + self.height, shrink), ceil_div(self.left + self.width, shrink)
        return pixels[top:bottom, left:right]


class Picture(Protocol):
    """An image whose size is known and whose pixels are not yet decoded."""

    height: int
    width: int
    decodes_reduced: bool

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        """The box's pixels. A picture that `decodes_reduced` gives them at 1/shrink (2, 4 or 8) of their size."""


def whole(picture: Picture) -> Box:
    return Box(0, 0, picture.height, picture.width)


class ArrayPicture:
    decodes_reduced = False

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        return box.cut(self.pixels)


def decode_jpeg(
    data: bytearray, frame: int, height: int, width: int, shrink: int, fast_chroma: bool = False, strict: bool = False
) -> np.ndarray:
    """Decode `data` as if its frame header, at offset `frame`, gave this size. The decoder stops at that height.

    With `strict`, any warning is an error, and rows that are left unread cause one.
    """
    struct.pack_into(">HH", data, frame + SIZE_IN_FRAME, height, width)
    size = {"min_height": ceil_div(height, shrink), "min_width": ceil_div(width, shrink)} if shrink > 1 else {}
    try:
        # The fast DCT would gain 2% and cost more than a grey level.
        return simplejpeg.decode_jpeg(data, "RGBX", False, fast_chroma, strict=strict, **size)
    except ValueError as error:
        raise UnreadableImageError(first_line(error)) from error


def _refuse_if(damage: str | None) -> None:
    if damage:
        raise UnreadableImageError(damage)


class JpegPicture:
    """A whole, upright, grey or colour JPEG: nearly every file of a photo data set."""

    decodes_reduced = True

    def __init__(self, data: bytes, frame: int, is_verified: bool) -> None:
        self.data, self.frame, self.is_verified = data, frame, is_verified
        self.height, self.width = struct.unpack_from(">HH", data, frame + SIZE_IN_FRAME)

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        if not self.is_verified:
            # Damage below the box must count too, or a file would be unreadable for some crops only.
            _refuse_if(plain_damage(self.data))
            with contextlib.suppress(UnreadableImageError):
                pixels = decode_jpeg(bytearray(self.data), self.frame, self.height, self.width, shrink, strict=True)
                self.is_verified = True
                return box.cut(pixels, shrink)
            _refuse_if(decoding_damage(self.data))
        # Colour is interpolated from the row below, so two more rows give the pixels of a full decode.
        rows = min(self.height, box.top + box.height + 2 * shrink)
        try:
            return box.cut(decode_jpeg(bytearray(self.data), self.frame, rows, self.width, shrink), shrink)
        except UnreadableImageError:
            # Pillow knows more kinds of chroma sampling.
            return PillowPicture(self.data, is_verified=True).region(box, shrink)


@contextlib.contextmanager
def _using_libraries() -> Iterator[None]:
    """Without their warnings about metadata, and without Pillow's limit on pixels, which refuses real photographs."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a known format") from error
    except Exception as error:  # Decoders raise many kinds for a damaged file.
        raise UnreadableImageError(first_line(error)) from error
    finally:
        Image.MAX_IMAGE_PIXELS = limit


class PillowPicture:
    """Every other image of 8 bits."""

    def __init__(self, data: bytes, is_verified: bool) -> None:
        self.data, self.is_verified = data, is_verified
        with _using_libraries():
            image = self._open()
        self.decodes_reduced = image.format in ("JPEG", "MPO")
        self.is_deep = image.mode.startswith(("I", "F")) or is_deep_png(data)
        self.stored_size = image.height, image.width
        # Pillow turns a TIFF by itself, and reports the turned size.
        self.orientation = UPRIGHT if image.format == "TIFF" else _orientation(image.info.get("exif"))
        self.height, self.width = _upright_size(*self.stored_size, self.orientation)

    def as_deep_file(self) -> DeepFile:
        def decode() -> DeepValues:
            if is_deep_png(self.data):
                return decode_deep_png(self.data)
            return DeepValues.of(np.asarray(self._open()))

        return DeepFile(*self.stored_size, self.orientation, decode)

    def _open(self) -> Image.Image:
        Image.init()
        if self.data[4:8] == b"ftyp" and "HEIF" not in Image.OPEN:
            from pi_heif import register_heif_opener

            register_heif_opener()
        return Image.open(io.BytesIO(self.data), formats=[name for name in FORMATS if name in Image.OPEN])

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        if not self.is_verified and self.data.startswith(START_OF_IMAGE):
            _refuse_if(plain_damage(self.data) or decoding_damage(self.data))
            self.is_verified = True
        with _using_libraries():
            image = self._open()
            shrink = shrink if self.decodes_reduced else 1
            if shrink > 1:
                image.draft(None, (image.width // shrink, image.height // shrink))
            if self.orientation != UPRIGHT:
                image = ImageOps.exif_transpose(image) or image
            return box.cut(from_pillow(to_rgb(image)), shrink)


class PngPicture:
    """An upright PNG of the usual kind, whose header Pillow has accepted."""

    decodes_reduced = False

    def __init__(self, slow: PillowPicture, png: PlainPng) -> None:
        self.slow, self.png, self.height, self.width = slow, png, png.height, png.width

    def rgb(self) -> np.ndarray:
        """All its pixels, without padding."""
        try:
            values = self.png.decode()
        except Exception:  # Pillow forgives more, and names the fault.
            return without_padding(self.slow.region(whole(self)))
        return values if self.png.channels == 3 else np.asarray(to_rgb(Image.fromarray(values)))

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        return with_padding(box.cut(self.rgb()))


class DeepPicture:
    """An image with more than 8 bits to a value. Its data set's range says which values are black and white."""

    decodes_reduced = False

    def __init__(self, file: DeepFile, pixel_range: PixelRange | None) -> None:
        self.file, self.pixel_range = file, pixel_range
        self.height, self.width = _upright_size(file.height, file.width, file.orientation)

    def values(self) -> DeepValues:
        with _using_libraries():
            return self.file.decode().turned(self.file.orientation)

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        if self.pixel_range is None:
            raise UnreadableImageError(
                "it is deeper than 8 bits, and no range is known. Train with --pixel_range, or convert it"
            )
        colour, opacity = self.values()
        inside = DeepValues(box.cut(colour), None if opacity is None else box.cut(opacity))
        return from_pillow(inside.in_8_bits(self.pixel_range))


def _upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    return (width, height) if orientation in ON_ITS_SIDE else (height, width)


def to_rgb(image: Image.Image) -> Image.Image:
    is_opaque = image.mode in ("LA", "RGBA") and image.getchannel("A").getextrema()[0] == 255
    if image.has_transparency_data and not is_opaque:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _orientation(exif: bytes | None) -> int:
    if not exif:
        return UPRIGHT
    tags = Image.Exif()
    try:
        with _using_libraries():
            tags.load(exif)
            orientation = tags.get(ExifTags.Base.Orientation)
    except UnreadableImageError:  # Damaged metadata does not spoil the pixels.
        return UPRIGHT
    return int(orientation) if orientation and orientation in ORIENTATIONS else UPRIGHT


class JpegLayout(NamedTuple):
    frame: int
    """The offset of the frame header, which holds the size."""
    scan: int
    """The offset of the first coded pixels."""


def jpeg_layout(data: bytes) -> JpegLayout | None:
    """None unless this is a file for JpegPicture."""
    if not (data.startswith(START_OF_IMAGE) and data.endswith(END_OF_IMAGE)):
        return None  # Only a full decode tells a cut-off file from one with a trailer.
    offset, frame = 2, 0
    while offset + 10 < len(data) and data[offset] == 0xFF:
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        end = offset + 2 + length
        if marker in FRAME_MARKERS and data[offset + CHANNELS_IN_FRAME] in (1, 3):
            frame = offset
        elif marker == EXIF_MARKER and data.startswith(b"Exif", offset + 4):
            if _orientation(data[offset + 4 : end]) != UPRIGHT:
                return None
        elif marker == SCAN_MARKER:
            return JpegLayout(frame, end) if frame else None
        offset = end
    return None


def _picture(data: bytes, pixel_range: PixelRange | None, is_verified: bool) -> Picture:
    if layout := jpeg_layout(data):
        return JpegPicture(data, layout.frame, is_verified)
    if data.startswith(TIFF_MAGICS):
        with _using_libraries():
            tiff = open_deep_tiff(data)
        if tiff:
            return DeepPicture(tiff, pixel_range)
    picture = PillowPicture(data, is_verified)
    if picture.orientation == UPRIGHT and (png := plain_png(data)):
        return PngPicture(picture, png)
    return DeepPicture(picture.as_deep_file(), pixel_range) if picture.is_deep else picture


def open_bytes(data: bytes, pixel_range: PixelRange | None = None, is_verified: bool = False) -> Picture:
    if not data:
        raise UnreadableImageError("the file is empty")
    picture = _picture(data, pixel_range, is_verified)
    if not 0 < picture.height * picture.width <= MAX_PIXELS:
        raise UnreadableImageError(
            f"{picture.width}x{picture.height} is outside the limits of 1 to {MAX_PIXELS:,} pixels"
        )
    return picture


# Tiled JPEGs, which a pack's training records are.
#
# Such a JPEG has a restart marker after every tile. Each tile is then coded on its own, so the tiles under a crop can
# be
# joined into a smaller JPEG, and the rest of the image is never decoded.


TILE_HEIGHT, TILE_WIDTH = 16, 32  # Two of 4:2:0's coding units, side by side.
TILED_MAGIC = b"IMTL"
TILED_HEADER = struct.Struct("<4sHHHH")  # Magic, height, width, and the offsets of the frame header and the scan.
MAX_SIDE = 8192
MARKER_CYCLE = np.resize(np.arange(0xD0, 0xD8, dtype=np.uint8), MAX_SIDE**2 // (TILE_HEIGHT * TILE_WIDTH))


def encode_tiled(pixels: np.ndarray, quality: int) -> bytes:
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, 0), (0, -width % TILE_WIDTH), (0, 0)), "edge")  # So that rows end with a tile.
    output = io.BytesIO()
    to_pillow(padded).save(output, "JPEG", quality=quality, subsampling="4:2:0", optimize=True, restart_marker_blocks=2)
    jpeg = output.getvalue()
    layout = jpeg_layout(jpeg)
    assert layout is not None
    return TILED_HEADER.pack(TILED_MAGIC, height, width, *layout) + jpeg


class TiledPicture:
    decodes_reduced = True

    def __init__(self, record: bytes) -> None:
        _, self.height, self.width, self.frame, self.scan = TILED_HEADER.unpack_from(record)
        self.jpeg = memoryview(record)[TILED_HEADER.size :]
        # In coded data, 0xFF is followed by zero unless it starts a marker. Finding them saves storing a table.
        coded = np.frombuffer(self.jpeg, np.uint8, offset=self.scan)
        after_ff = np.flatnonzero(coded[:-1] == 0xFF) + 1
        ends = after_ff[coded[after_ff] != 0] + (self.scan + 1)
        grid = ceil_div(self.height, TILE_HEIGHT), ceil_div(self.width, TILE_WIDTH)
        self.starts, self.ends = np.concatenate(([self.scan], ends[:-1])).reshape(grid), ends.reshape(grid)

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        top, left = box.top // TILE_HEIGHT, box.left // TILE_WIDTH
        bottom, right = ceil_div(box.top + box.height, TILE_HEIGHT), ceil_div(box.left + box.width, TILE_WIDTH)
        starts, ends = self.starts[top:bottom, left:right], self.ends[top:bottom, left:right]
        rows = [self.jpeg[start:end] for start, end in zip(starts[:, 0].tolist(), ends[:, -1].tolist(), strict=True)]
        joined = bytearray().join([self.jpeg[: self.scan], *rows])
        # The decoder wants the restart markers in their cycle, and an end-of-image marker last.
        np.frombuffer(joined, np.uint8)[(ends - starts).cumsum() + (self.scan - 1)] = MARKER_CYCLE[: ends.size]
        joined[-2:] = END_OF_IMAGE
        inner = box._replace(top=box.top % TILE_HEIGHT, left=box.left % TILE_WIDTH)
        size = (bottom - top) * TILE_HEIGHT, (right - left) * TILE_WIDTH
        # Interpolated chroma would need the neighbouring tiles.
        return inner.cut(decode_jpeg(joined, self.frame, *size, shrink, fast_chroma=True), shrink)


def open_tiled(record: bytes) -> TiledPicture:
    try:
        return TiledPicture(record)
    except (ValueError, struct.error) as error:
        raise UnreadableImageError("its record in the pack is damaged") from error


# Open an image in whichever form it comes: a file's bytes, a pack's record, a Pillow image or an array.


StoredImage = bytes | Image.Image | np.ndarray
"""An array is height x width, or height x width x channels."""


def open_image(stored: StoredImage, pixel_range: PixelRange | None = None, is_verified: bool = False) -> Picture:
    """`pixel_range` is for images deeper than 8 bits. One that `is_sound` has been decoded whole before."""
    if isinstance(stored, bytes):
        return open_tiled(stored) if stored.startswith(TILED_MAGIC) else open_bytes(stored, pixel_range, is_verified)
    try:
        if isinstance(stored, Image.Image):
            stored = ImageOps.exif_transpose(stored) or stored
            if not stored.mode.startswith(("I", "F")):
                return ArrayPicture(from_pillow(to_rgb(stored)))
        values = np.asarray(stored)
        if values.dtype == np.uint8:
            return ArrayPicture(from_pillow(to_rgb(Image.fromarray(values))))
    except (OSError, TypeError, ValueError) as error:
        raise UnreadableImageError(first_line(error)) from error
    height, width = values.shape[:2]
    return DeepPicture(DeepFile(height, width, 1, lambda: DeepValues.of(values)), pixel_range)
