"""Images with more than 8 bits to a value: 16-bit PNGs and TIFFs, and TIFFs of integers or floats."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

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
