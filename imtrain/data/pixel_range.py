"""Find the values of black and white for all the deep images of a data set.

A file's type says little: 16-bit files often hold 12-bit values, and floats may end at 1 or at 255. An image's own
brightest value says too much, since a dark image must stay dark.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from imtrain.data.decode import DeepPicture, StoredImage, UnreadableImageError, open_image
from imtrain.data.formats import START_OF_IMAGE, PixelRange
from imtrain.system.errors import UserError

USUAL_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16, 24, 31, 32))
WHOLE_16_BITS = PixelRange(0, 65535)
ODD_VALUES = 0.002  # The share of an image's values, at each end, that may be hot or dead pixels.
ODD_IMAGES = 0.02
OVERSHOOT = 0.1  # Resampling leaves floats a little outside their range.
MAX_VALUES = 100_000


class Extent(NamedTuple):
    """Of one image's values, less the odd ones. All is NaN for an image of 8 bits."""

    low: float = math.nan
    high: float = math.nan
    is_float: float = math.nan


def extent_of(stored: StoredImage) -> Extent:
    if isinstance(stored, bytes) and stored.startswith(START_OF_IMAGE):
        return Extent()
    if isinstance(stored, np.ndarray) and stored.dtype == np.uint8:
        return Extent()
    if isinstance(stored, Image.Image) and stored.mode in ("L", "RGB", "RGBA"):
        return Extent()
    try:
        picture = open_image(stored)
        if not isinstance(picture, DeepPicture):
            return Extent()
        values = picture.values().colour.reshape(-1)
    except UnreadableImageError:
        return Extent()
    values = values[:: 1 + len(values) // MAX_VALUES]
    finite = np.sort(values[np.isfinite(values)])
    if not len(finite):
        return Extent(0, 0, True)
    odd = min(math.ceil(ODD_VALUES * len(finite)), len(finite) // 8)
    return Extent(float(finite[odd]), float(finite[-1 - odd]), values.dtype.kind == "f")


def _usual_white(high: float, is_float: bool) -> float:
    slack = 1 + OVERSHOOT if is_float else 1
    if is_float and 1 / 16 < high <= slack:
        return 1
    if is_float and 0 < high <= 16:
        return high
    return next((white for white in USUAL_WHITES if high <= white * slack), high)


def find_pixel_range(
    extents: np.ndarray, name_of: Callable[[int], str], integers_are_16_bit: bool
) -> PixelRange | None:
    """`extents` has an Extent in each row. None if no image is deep."""
    deep = np.flatnonzero(~np.isnan(extents[:, 0]))
    if not len(deep):
        return None
    lows, highs, are_floats = extents[deep].T
    is_float = bool(are_floats.any())
    if integers_are_16_bit and not is_float:
        return WHOLE_16_BITS
    low = float(np.quantile(lows, ODD_IMAGES, method="lower"))
    high = float(np.quantile(highs, 1 - ODD_IMAGES, method="higher"))
    white = _usual_white(high, is_float)
    if low >= -OVERSHOOT * white:
        found = PixelRange(0, white)
    elif white == 1 and -1 - OVERSHOOT <= low:
        found = PixelRange(-1, 1)
    else:
        found = PixelRange(low, max(high, low + 1e-6))

    grey_level = (found.white - found.black) / 255
    is_blackened = (highs > lows) & (highs < found.black + 2 * grey_level)
    is_whitened = lows > found.white
    is_ruined = is_blackened | is_whitened
    if is_ruined.mean() > ODD_IMAGES:
        ruined, other = is_ruined.argmax(), highs.argmax()
        raise UserError(
            f"the images have no common range: {name_of(deep[ruined])} has values up to {highs[ruined]:g}, and "
            f"{name_of(deep[other])} up to {highs[other]:g}. Save them all alike, or give --pixel_range LOW HIGH."
        )
    return found


def describe_range(pixel_range: PixelRange | list[float]) -> str:
    black, white = pixel_range
    return f"In images deeper than 8 bits, {black:g} is black and {white:g} is white."
