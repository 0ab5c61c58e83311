"""The pipeline's form of an image, and the ways into and out of it.

Pixels are uint8 arrays of shape (height, width, 4). The fourth byte is padding: libjpeg-turbo, Pillow and torch's
resize all work on four bytes a pixel, so keeping it saves a repacking at each hand-over.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from PIL import Image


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
