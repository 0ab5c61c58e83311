"""Choose the values of black and white for a dataset whose images have more than 8 bits per channel.

The dtype does not give the range: 16-bit files often hold 12-bit values, and floats may end at 1 or at 255. Scaling
each image by its own maximum would be wrong too, because a dark image must stay dark. So the readers record each
image's `Extent` when they index the dataset, and `find_pixel_range` derives one range from all of them. The decoder
then uses that range to convert every image to 8 bits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from imtrain.data.decode import HighDepthImage, StoredImage, UnreadableImageError, open_image
from imtrain.data.formats import START_OF_IMAGE, PixelRange
from imtrain.system.errors import UserError

STANDARD_WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16, 24, 31, 32))
FULL_16_BIT_RANGE = PixelRange(0, 65535)
OUTLIER_PIXELS = 0.002  # The fraction of an image's values, at each end, that may be hot or dead pixels.
OUTLIER_IMAGES = 0.02  # The fraction of the images that may be outside the range.
OVERSHOOT = 0.1  # Resampling leaves floats slightly outside their nominal range.
MAX_SAMPLED_VALUES = 100_000


class Extent(NamedTuple):
    """The lowest and highest value of one image, without outliers. All fields are NaN for an 8-bit image."""

    low: float = math.nan
    high: float = math.nan
    is_float: float = math.nan


def extent_of(stored: StoredImage) -> Extent:
    # The common 8-bit cases are recognised without opening the image.
    if isinstance(stored, bytes) and stored.startswith(START_OF_IMAGE):
        return Extent()
    if isinstance(stored, np.ndarray) and stored.dtype == np.uint8:
        return Extent()
    if isinstance(stored, Image.Image) and stored.mode in ("L", "RGB", "RGBA"):
        return Extent()
    try:
        image = open_image(stored)
        if not isinstance(image, HighDepthImage):
            return Extent()
        values = image.values().colour.reshape(-1)
    except UnreadableImageError:
        return Extent()
    values = values[:: 1 + len(values) // MAX_SAMPLED_VALUES]
    finite = np.sort(values[np.isfinite(values)])
    if not len(finite):
        return Extent(0, 0, True)
    outliers = min(math.ceil(OUTLIER_PIXELS * len(finite)), len(finite) // 8)
    return Extent(float(finite[outliers]), float(finite[-1 - outliers]), values.dtype.kind == "f")


def find_pixel_range(
    extents: np.ndarray, name_of: Callable[[int], str], integers_are_16_bit: bool
) -> PixelRange | None:
    """Return one range for all images, given an `Extent` per row, or None if all images have 8 bits."""
    rows = np.flatnonzero(~np.isnan(extents[:, 0]))
    if not len(rows):
        return None
    lows, highs, are_floats = extents[rows].T
    is_float = bool(are_floats.any())
    if integers_are_16_bit and not is_float:
        return FULL_16_BIT_RANGE
    low = float(np.quantile(lows, OUTLIER_IMAGES, method="lower"))
    high = float(np.quantile(highs, 1 - OUTLIER_IMAGES, method="higher"))
    white = _white_level(high, is_float)
    if low >= -OVERSHOOT * white:
        pixel_range = PixelRange(0, white)
    elif white == 1 and -1 - OVERSHOOT <= low:
        pixel_range = PixelRange(-1, 1)
    else:
        pixel_range = PixelRange(low, max(high, low + 1e-6))

    grey_level = (pixel_range.white - pixel_range.black) / 255
    becomes_black = (highs > lows) & (highs < pixel_range.black + 2 * grey_level)
    becomes_white = lows > pixel_range.white
    becomes_blank = becomes_black | becomes_white
    if becomes_blank.mean() > OUTLIER_IMAGES:
        blank, brightest = becomes_blank.argmax(), highs.argmax()
        raise UserError(
            f"the images have no common range: {name_of(rows[blank])} has values up to {highs[blank]:g}, and "
            f"{name_of(rows[brightest])} up to {highs[brightest]:g}. "
            "Save all images on the same scale, or pass --pixel_range LOW HIGH."
        )
    return pixel_range


def _white_level(high: float, is_float: bool) -> float:
    """Round the dataset's highest value up to a standard white level, if there is a plausible one."""
    tolerance = 1 + OVERSHOOT if is_float else 1
    if is_float and 1 / 16 < high <= tolerance:
        return 1
    if is_float and 0 < high <= 16:
        return high
    return next((white for white in STANDARD_WHITE_LEVELS if high <= white * tolerance), high)


def describe_range(pixel_range: PixelRange | list[float]) -> str:
    black, white = pixel_range
    return f"In images with more than 8 bits per channel, {black:g} is black and {white:g} is white."
