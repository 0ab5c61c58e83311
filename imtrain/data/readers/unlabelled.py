"""Wrap unlabelled files, Pillow images, arrays and tensors in a `Split`, for prediction."""

import os
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from imtrain.data.decode import StoredImage, UnreadableImageError
from imtrain.data.readers.folders import walk_images
from imtrain.data.readers.split import FileReader, Split
from imtrain.system.errors import UserError

CHANNEL_COUNTS = (1, 3, 4)


def find_images(paths: list[str]) -> Split:
    """Collect the given files, and the images at any depth in the given folders."""
    names = []
    for path in paths:
        if not os.path.exists(path):
            raise UserError(f"there is no file or folder {path}. Check the path.")
        names += walk_images(path, os.path.join(path, ""), []) if os.path.isdir(path) else [path]
    if not names:
        raise UserError(f"there are no images in {', '.join(paths)}. Pass image files, or folders of them.")
    return Split.of("", names, [""] * len(names))


def unlabelled_images(images: Any, has_range: bool) -> Split:
    """Wrap one or more images: paths, Pillow images, arrays (channels last) or tensors (channels first).

    White is 1 for floats and 255 for integers, unless the model has its own pixel range (`has_range`).
    uint16 values are treated like those of a 16-bit file.
    """
    is_one_array = isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3)
    items = [images] if is_one_array or isinstance(images, str | os.PathLike | Image.Image) else list(images)
    if not items:
        raise UserError("no images were given. Pass paths, Pillow images or arrays.")
    names = []
    for number, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            items[number] = os.path.expanduser(item)
            if not os.path.isfile(items[number]):
                raise UserError(f"there is no file {item}. Pass the path of each image.")
        elif isinstance(item, Tensor):
            items[number] = item.detach().cpu()  # A forked worker cannot use the GPU.
        elif isinstance(item, Image.Image):
            item.load()  # Forked workers would share its file position.
        elif not isinstance(item, np.ndarray):
            raise UserError(f"image {number} is a {type(item).__name__}. Pass a path, a Pillow image or an array.")
        names.append(items[number] if isinstance(items[number], str) else f"image {number}")
    files = FileReader()

    def read(row: int) -> StoredImage:
        item = items[row]
        if isinstance(item, str):
            return files.read(item)
        if isinstance(item, Image.Image):
            return item
        values = _channels_last(item)
        return values if has_range or values.dtype in (np.uint8, np.uint16) else _to_uint8(values)

    return Split.of("", names, [""] * len(names), read)


def _channels_last(item: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(item, Tensor):
        channels_last = item.movedim(0, -1) if item.ndim == 3 else item
        item = (channels_last.float() if item.is_floating_point() else channels_last).numpy()
    if item.ndim == 2:
        item = item[:, :, None]
    if item.ndim != 3 or item.shape[2] not in CHANNEL_COUNTS or not item.size:
        raise UnreadableImageError("it must have 1, 3 or 4 channels, which come last in an array and first in a tensor")
    return item[:, :, 0] if item.shape[2] == 1 else item


def _to_uint8(values: np.ndarray) -> np.ndarray:
    white = 1 if values.dtype.kind in "fb" else 255
    if not (0 <= values.min() and values.max() <= white * 1.001):
        raise UnreadableImageError(f"its {values.dtype} values must be between 0 and {white}, without normalisation")
    return np.rint(values * (255 / white)).astype(np.uint8)
