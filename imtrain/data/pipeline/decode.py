"""The one decoder: file bytes to upright RGB pixels, doing no more work than the wanted region needs.

Pixels are uint8 arrays of shape (height, width, 4). The fourth byte is padding: libjpeg-turbo, Pillow and torch's
resize all work on four bytes a pixel, so keeping it saves a repacking at each hand-over.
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

from imtrain.system.arithmetic import divide_up
from imtrain.system.errors import first_line

MAX_PIXELS = 500_000_000  # The largest cameras make 400 million.
# Pillow would otherwise hand an EPS file with an image's name to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
EXIF_MARKER, SCAN_MARKER = 0xE1, 0xDA
SIZE_IN_FRAME, CHANNELS_IN_FRAME = 5, 9  # Offsets in the frame header.
UPRIGHT, ORIENTATIONS, ON_ITS_SIDE = 1, range(1, 9), range(5, 9)  # EXIF's numbers.


class Unreadable(Exception):
    """The file is missing, empty, cut off, too large or no image."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, pixels: np.ndarray, shrink: int = 1) -> np.ndarray:
        """This box out of an image that was decoded at 1/shrink of its size."""
        top, left = (self.top + shrink // 2) // shrink, (self.left + shrink // 2) // shrink
        bottom, right = divide_up(self.top + self.height, shrink), divide_up(self.left + self.width, shrink)
        return pixels[top:bottom, left:right]


class Picture(Protocol):
    """An image whose size is known and whose pixels are not yet decoded."""

    height: int
    width: int

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        """The box's pixels. Formats that can do it cheaply give them at 1/shrink (2, 4 or 8) of their size."""


def whole(picture: Picture) -> Box:
    return Box(0, 0, picture.height, picture.width)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.frombytes("RGB", pixels.shape[1::-1], np.ascontiguousarray(pixels).data, "raw", "RGBX")


def from_pillow(image: Image.Image) -> np.ndarray:
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, image.width, 4)


class ArrayPicture:
    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        return box.cut(self.pixels)


def decode_jpeg(
    data: bytearray, frame: int, height: int, width: int, shrink: int, fast_chroma: bool = False
) -> np.ndarray:
    """Decode `data` as if its frame header, at offset `frame`, gave this size. The decoder stops at that height."""
    struct.pack_into(">HH", data, frame + SIZE_IN_FRAME, height, width)
    size = {"min_height": divide_up(height, shrink), "min_width": divide_up(width, shrink)} if shrink > 1 else {}
    try:
        # The fast DCT would gain 2% and cost more than a grey level. Not strict,
        # because the rows that are left unread count as a fault.
        return simplejpeg.decode_jpeg(data, "RGBX", False, fast_chroma, strict=False, **size)
    except ValueError as error:
        raise Unreadable(first_line(error)) from error


class JpegPicture:
    """A whole, upright, grey or colour JPEG: nearly every file of a photo data set."""

    def __init__(self, data: bytes, frame: int) -> None:
        self.data, self.frame = data, frame
        self.height, self.width = struct.unpack_from(">HH", data, frame + SIZE_IN_FRAME)

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        # Colour is interpolated from the row below, so two more rows give the pixels of a full decode.
        rows = min(self.height, box.top + box.height + 2 * shrink)
        try:
            return box.cut(decode_jpeg(bytearray(self.data), self.frame, rows, self.width, shrink), shrink)
        except Unreadable:
            return PillowPicture(self.data).region(box, shrink)  # It knows more kinds of chroma sampling.


@contextlib.contextmanager
def _using_pillow() -> Iterator[None]:
    """Without its warnings about metadata, and without its limit on pixels, which refuses real photographs."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UnidentifiedImageError as error:
        raise Unreadable("not an image in a known format") from error
    except Exception as error:  # Pillow's plug-ins raise many kinds for a damaged file.
        raise Unreadable(first_line(error)) from error
    finally:
        Image.MAX_IMAGE_PIXELS = limit


class PillowPicture:
    """Every other image."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        with _using_pillow():
            image = self._open()
        self.width, self.height = image.size
        # Pillow turns a TIFF by itself, and reports the turned size.
        if image.format != "TIFF" and _orientation(image.info.get("exif")) in ON_ITS_SIDE:
            self.width, self.height = self.height, self.width

    def _open(self) -> Image.Image:
        Image.init()
        return Image.open(io.BytesIO(self.data), formats=[name for name in FORMATS if name in Image.OPEN])

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        with _using_pillow():
            image = self._open()
            full_width, exif = image.width, image.info.get("exif")
            if shrink > 1:
                image.draft(None, (image.width // shrink, image.height // shrink))
            shrink = round(full_width / image.width)
            if image.format != "TIFF" and _orientation(exif) != UPRIGHT:
                image = ImageOps.exif_transpose(image) or image
            return box.cut(from_pillow(to_rgb(image)), shrink)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's convert clips these at 255.
        deep = np.asarray(image)
        white = 65535 if image.mode != "F" else 1 if deep.max() <= 1 else 255
        grey = np.clip(deep * (255 / white) + 0.5, 0, 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _orientation(exif: bytes | None) -> int:
    if not exif:
        return UPRIGHT
    tags = Image.Exif()
    try:
        with _using_pillow():
            tags.load(exif)
            orientation = tags.get(ExifTags.Base.Orientation)
    except Unreadable:  # Damaged metadata does not spoil the pixels.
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


def open_bytes(data: bytes) -> Picture:
    if not data:
        raise Unreadable("the file is empty")
    layout = jpeg_layout(data)
    picture: Picture = JpegPicture(data, layout.frame) if layout else PillowPicture(data)
    if not 0 < picture.height * picture.width <= MAX_PIXELS:
        raise Unreadable(f"{picture.width}x{picture.height} is outside the limits of 1 to {MAX_PIXELS:,} pixels")
    return picture


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise Unreadable(error.strerror) from error
