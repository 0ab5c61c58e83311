"""Open an image in whichever form it comes: a file's bytes, a pack's record, a Pillow image or an array."""

import numpy as np
from PIL import Image, ImageOps

from imtrain.data.pipeline.decode import ArrayPicture, Picture, Unreadable, from_pillow, open_bytes, to_rgb
from imtrain.data.pipeline.tiles import TILED_MAGIC, open_tiled
from imtrain.system.errors import first_line

StoredImage = bytes | Image.Image | np.ndarray
"""An array is height x width, or height x width x channels."""


def open_image(stored: StoredImage) -> Picture:
    if isinstance(stored, bytes):
        return open_tiled(stored) if stored.startswith(TILED_MAGIC) else open_bytes(stored)
    try:
        image = Image.fromarray(stored) if isinstance(stored, np.ndarray) else ImageOps.exif_transpose(stored) or stored
        return ArrayPicture(from_pillow(to_rgb(image)))
    except (OSError, TypeError, ValueError) as error:
        raise Unreadable(first_line(error)) from error
