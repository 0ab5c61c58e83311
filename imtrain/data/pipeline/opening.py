"""Open an image in whichever form it comes: a file's bytes, a pack's record, a Pillow image or an array."""

import numpy as np
from PIL import Image, ImageOps

from imtrain.data.pipeline.decode import ArrayPicture, DeepPicture, Picture, Unreadable, open_bytes, to_rgb
from imtrain.data.pipeline.deep import DeepFile, DeepValues, PixelRange
from imtrain.data.pipeline.pixels import from_pillow
from imtrain.data.pipeline.tiles import TILED_MAGIC, open_tiled
from imtrain.system.errors import first_line

StoredImage = bytes | Image.Image | np.ndarray
"""An array is height x width, or height x width x channels."""


def open_image(stored: StoredImage, pixel_range: PixelRange | None = None, is_sound: bool = False) -> Picture:
    """`pixel_range` is for images deeper than 8 bits. One that `is_sound` has been decoded whole before."""
    if isinstance(stored, bytes):
        return open_tiled(stored) if stored.startswith(TILED_MAGIC) else open_bytes(stored, pixel_range, is_sound)
    try:
        if isinstance(stored, Image.Image):
            stored = ImageOps.exif_transpose(stored) or stored
            if not stored.mode.startswith(("I", "F")):
                return ArrayPicture(from_pillow(to_rgb(stored)))
        values = np.asarray(stored)
        if values.dtype == np.uint8:
            return ArrayPicture(from_pillow(to_rgb(Image.fromarray(values))))
    except (OSError, TypeError, ValueError) as error:
        raise Unreadable(first_line(error)) from error
    height, width = values.shape[:2]
    return DeepPicture(DeepFile(height, width, 1, lambda: DeepValues.of(values)), pixel_range)
