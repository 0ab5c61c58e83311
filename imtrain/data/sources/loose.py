"""Images without labels, as a user hands them over to be predicted."""

import os
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from imtrain.data.pipeline.decode import Unreadable, read_file
from imtrain.data.pipeline.opening import StoredImage
from imtrain.data.sources.folders import walk_images
from imtrain.data.sources.split import Split
from imtrain.system.errors import UserError

CHANNEL_COUNTS = (1, 3, 4)


def images_below(paths: list[str]) -> Split:
    """Files, and the images at any depth in folders."""
    names = []
    for path in paths:
        if not os.path.exists(path):
            raise UserError(f"there is no file or folder {path}. Check the path.")
        names += walk_images(path, os.path.join(path, ""), []) if os.path.isdir(path) else [path]
    if not names:
        raise UserError(f"there are no images in {', '.join(paths)}. Give image files, or folders of them.")
    return Split.of("", names, [""] * len(names))


def loose_images(images: Any) -> Split:
    """One image or several. Each is a path, a Pillow image, an array (channels last) or a tensor (channels first)."""
    is_one_array = isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3)
    items = [images] if is_one_array or isinstance(images, str | os.PathLike | Image.Image) else list(images)
    if not items:
        raise UserError("no images were given. Give paths, Pillow images or arrays.")
    names = []
    for number, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            items[number] = os.path.expanduser(item)
        elif isinstance(item, Tensor):
            items[number] = item.detach().cpu()  # A forked worker cannot use the GPU.
        elif isinstance(item, Image.Image):
            item.load()  # Forked workers would share the position in its file.
        elif not isinstance(item, np.ndarray):
            raise UserError(f"image {number} is a {type(item).__name__}. Give a path, a Pillow image or an array.")
        names.append(items[number] if isinstance(items[number], str) else f"image {number}")
    return Split.of("", names, [""] * len(names), lambda row: _stored(items[row]))


def _stored(item: str | Image.Image | np.ndarray | Tensor) -> StoredImage:
    if isinstance(item, str):
        return read_file(item)
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, Tensor):
        channels_last = item.movedim(0, -1) if item.ndim == 3 else item
        item = (channels_last.float() if item.is_floating_point() else channels_last).numpy()
    if item.ndim == 2:
        item = item[:, :, None]
    if item.ndim != 3 or item.shape[2] not in CHANNEL_COUNTS or not item.size:
        raise Unreadable("it must have 1, 3 or 4 channels, which come last in an array and first in a tensor")
    pixels = _as_bytes(item)
    return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    white = {"f": 1, "b": 1}.get(values.dtype.kind, 65535 if values.dtype == np.uint16 else 255)
    if not (0 <= values.min() and values.max() <= white * 1.001):
        raise Unreadable(f"its {values.dtype} values must lie from 0 to {white}, without normalising")
    return np.rint(values * (255 / white)).astype(np.uint8)
