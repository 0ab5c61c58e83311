"""The evaluation transform and the training augmentations, which run in the loader workers.

A transform takes an opened image (decode.py), decodes the region that it needs, and resizes it to the input size.
`Preprocessing` does that deterministically, for evaluation. `Augmentation` takes a random crop instead, and then
applies flips and policies such as RandAugment. The result is still uint8: normalisation, random erasing and mixup are
applied to the whole batch on the device (mixup.py).
"""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from imtrain.config.options import Options
from imtrain.data.decode import Box, LazyImage, full_box
from imtrain.data.formats import as_uint32, from_pillow, to_pillow
from imtrain.system.errors import UserError, first_line
from imtrain.system.settings import seed_libraries
from imtrain.system.sizes import PlainSize, Size

SMALL_IMAGE = 64  # Inputs with sides up to this length get the CIFAR defaults.
MAX_ELONGATION = 4  # Evaluation trims longer images before resizing, so that a 1x10000 strip is not enlarged in full.
PADDING = 4  # For --crop pad.
BLACK = (0, 0, 0)
EMPTY_BOX = Box(0, 0, 0, 0)
# The defaults of torchvision's RandomResizedCrop and RandomErasing: a fraction of the area, and an aspect ratio.
CROP_SCALE, CROP_RATIO = (0.08, 1), (3 / 4, 4 / 3)
ERASE_SCALE, ERASE_RATIO = (0.02, 0.33), (0.3, 3.3)
COMMON_CROP_QUANTILES = (0.03, 0.7)  # Of the crop area. The cache stores the scales that crops in this range need.

Colour = tuple[int, ...]
Policy = Callable[[Image.Image, random.Random], Image.Image]
"""An augmentation that returns an RGB image of the same size. Its generator is seeded by seed, epoch and position."""


# Resizing


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """Resize with antialiasing as Pillow does, using torch's faster uint8 kernels where they exist."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if interpolation not in ("bilinear", "bicubic"):
        return from_pillow(to_pillow(pixels).resize((width, height), Image.Resampling[interpolation.upper()]))
    # The kernel repacks any input that is not a contiguous channels_last tensor.
    image = torch.from_numpy(np.ascontiguousarray(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(image, (height, width), mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def resized_crop(image: LazyImage, box: Box, size: Size, interpolation: str) -> np.ndarray:
    return resize(image.region(box, _box_reduction(box, size)), *size, interpolation)


def max_reduction(length: int, min_length: int) -> int:
    """Return the largest of libjpeg-turbo's fast reduction factors that leaves at least `min_length` pixels."""
    for reduction in (8, 4, 2):
        if length >= reduction * min_length:
            return reduction
    return 1


def _box_reduction(box: Box, min_size: Size) -> int:
    return min(max_reduction(box.height, min_size.height), max_reduction(box.width, min_size.width))


def _pad(pixels: np.ndarray, size: Size, top: int, left: int, fill: Colour) -> np.ndarray:
    """Paste an image, or each image of a batch, onto a background of the given size."""
    *batch, height, width, _ = pixels.shape
    padded = np.full((*batch, *size, 1), int.from_bytes(fill, "little"), "<u4").view(np.uint8)  # Fills whole pixels.
    padded[..., top : top + height, left : left + width, :] = pixels
    return padded


# Evaluation


class EvalCrop(NamedTuple):
    """The evaluation crop, in the terms of timm's pretrained configurations."""

    crop_mode: str
    crop_pct: float


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The settings that turn an image into a model's input. The fields are named after their flags."""

    input_image_size: PlainSize
    val_image_size: PlainSize
    input_image_crop: float
    crop: str
    interpolation: str
    mean: list[float]
    std: list[float]
    pixel_range: list[float] | None = None
    """The values of black and white in images with more than 8 bits per channel."""
    crop_mode: str = "center"
    """How evaluation resizes with `--crop resized`: timm's "center", "squash" or "border"."""

    @property
    def size(self) -> Size:
        return Size.of(self.input_image_size)

    @property
    def val_size(self) -> Size:
        return Size.of(self.val_image_size)

    @property
    def eval_crop(self) -> EvalCrop:
        if self.crop == "resized":
            return EvalCrop(self.crop_mode, self.input_image_crop)
        return EvalCrop("squash" if self.crop == "pad" else "border", 1.0)  # `pad` and `fit` keep the whole image.

    @functools.cached_property
    def mean_colour(self) -> Colour:
        return tuple(round(255 * channel) for channel in self.mean)

    def eval_transform(self, image: LazyImage, size: Size) -> np.ndarray:
        """Resize to size / crop_pct and take the centre crop, with the same rounding as torchvision and timm."""
        crop_mode, crop_pct = self.eval_crop
        target = Size(*(max(1, int(side / crop_pct)) for side in size))
        if crop_mode == "border":
            return _centre_crop(self.resize_to_fit(image, target), size, self.mean_colour)
        if crop_mode == "squash":
            return _centre_crop(self._resize(image, full_box(image), target), size, BLACK)
        box = _trim_elongated(image, target)
        return _centre_crop(self._resize(image, box, _size_to_cover(box, target)), size, BLACK)

    def resize_to_fit(self, image: LazyImage, target: Size) -> np.ndarray:
        """Resize the whole image to the largest size that fits into `target`, keeping its aspect ratio."""
        ratio = max(image.height / target.height, image.width / target.width)
        size = Size(max(1, round(image.height / ratio)), max(1, round(image.width / ratio)))
        return self._resize(image, full_box(image), size)

    def _resize(self, image: LazyImage, box: Box, size: Size) -> np.ndarray:
        # Decode at least twice the output size, so that the resize filter determines the result and not the decoder's.
        reduction = _box_reduction(box, Size(2 * size.height, 2 * size.width))
        return resize(image.region(box, reduction), *size, self.interpolation)


def _trim_elongated(image: LazyImage, target: Size) -> Box:
    height = min(image.height, max(1, int(MAX_ELONGATION * image.width / target.aspect)))
    width = min(image.width, max(1, int(MAX_ELONGATION * image.height * target.aspect)))
    return Box((image.height - height) // 2, (image.width - width) // 2, height, width)


def _size_to_cover(box: Box, target: Size) -> Size:
    """Return the smallest size that has the box's aspect ratio and covers `target`."""
    if target.height == target.width:
        short_side = min(box.height, box.width)
        return Size(target.height * box.height // short_side, target.width * box.width // short_side)
    ratio = min(box.height / target.height, box.width / target.width)
    return Size(round(box.height / ratio), round(box.width / ratio))


def _centre_crop(pixels: np.ndarray, size: Size, fill: Colour) -> np.ndarray:
    height, width = pixels.shape[:2]
    if height < size.height or width < size.width:
        padded_size = Size(max(height, size.height), max(width, size.width))
        pixels = _pad(pixels, padded_size, (padded_size.height - height) // 2, (padded_size.width - width) // 2, fill)
        height, width = padded_size
    return Box(round((height - size.height) / 2), round((width - size.width) / 2), *size).crop(pixels)


# Training


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The random training transform. Each sample has its own generator, from which all its random choices come."""

    preprocessing: Preprocessing
    hflip: bool = True
    policies: list[Policy] = dataclasses.field(default_factory=list)
    erase_probability: float = 0
    crop_scale: Sequence[float] = CROP_SCALE
    crop_ratio: Sequence[float] = CROP_RATIO
    """The range of the crop's aspect ratio, relative to that of the input size."""

    def random_resized_crop(self, image: LazyImage, size: Size, rng: random.Random) -> np.ndarray:
        ratio = [limit * size.aspect for limit in self.crop_ratio]
        box = random_crop_box(rng, image.height, image.width, self.crop_scale, ratio)
        return resized_crop(image, box, size, self.preprocessing.interpolation)

    def common_reductions(self, image: LazyImage, size: Size) -> list[int]:
        """Return the reduction factors at which most random crops of this image are decoded, in ascending order."""
        min_scale, max_scale = self.crop_scale
        limit = _box_reduction(full_box(image), size)
        if limit == 1:
            return [1]

        def reduction_at(quantile: float) -> int:
            area = image.height * image.width * (min_scale + quantile * (max_scale - min_scale))
            return min(limit, max_reduction(int(math.sqrt(area * size.aspect)), size.width))

        lowest, highest = map(reduction_at, COMMON_CROP_QUANTILES)
        if not image.supports_reduction:
            return [lowest]
        return [reduction for reduction in (1, 2, 4, 8) if lowest <= reduction <= highest]

    def random_pad(self, pixels: np.ndarray, size: Size, rng: random.Random) -> np.ndarray:
        """Paste the image at a random position onto a background of the mean colour, for `--crop fit`."""
        top = int(rng.random() * (size.height - pixels.shape[0] + 1))
        left = int(rng.random() * (size.width - pixels.shape[1] + 1))
        return _pad(pixels, size, top, left, self.preprocessing.mean_colour)

    def apply_after_crop(self, images: np.ndarray, rngs: list[random.Random], erase_boxes: np.ndarray) -> None:
        """Augment a batch of cropped images in place, and fill `erase_boxes` with what the device should erase."""
        if self.preprocessing.crop == "pad":
            # The padding is zero after normalisation. Black padding costs three points in a short CIFAR-10 run.
            _pad_and_crop(images, rngs, self.preprocessing.mean_colour)
        if self.hflip:
            pixels, flipped = as_uint32(images), np.flatnonzero([rng.random() < 0.5 for rng in rngs])
            pixels[flipped] = pixels[flipped, :, ::-1]
        if self.policies:
            for pixels, rng in zip(images, rngs, strict=True):
                self._apply_policies(pixels, rng)
        if self.erase_probability:
            erase_boxes[:] = [self._erase_box(Size(*images.shape[1:3]), rng) for rng in rngs]

    def _apply_policies(self, pixels: np.ndarray, rng: random.Random) -> None:
        seed_libraries(rng.getrandbits(32))  # The transforms of torchvision and timm use the global generators.
        image = to_pillow(pixels)
        for policy in self.policies:
            image = policy(image, rng)
        # `from_pillow` would make one more copy.
        pixels[:] = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(pixels.shape)

    def _erase_box(self, size: Size, rng: random.Random) -> Box:
        if rng.random() >= self.erase_probability:
            return EMPTY_BOX
        return _random_box(rng, *size, ERASE_SCALE, [limit * size.aspect for limit in ERASE_RATIO]) or EMPTY_BOX


def random_crop_box(
    rng: random.Random,
    height: int,
    width: int,
    scale: Sequence[float] = CROP_SCALE,
    ratio: Sequence[float] = CROP_RATIO,
) -> Box:
    """Sample a box from the same distribution as torchvision's RandomResizedCrop."""
    box = _random_box(rng, height, width, scale, ratio)
    if box is not None:
        return box
    min_ratio, max_ratio = ratio
    box_height = min(height, max(1, round(width / min_ratio)))
    box_width = min(width, max(1, round(height * max_ratio)))
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)


def _random_box(
    rng: random.Random, height: int, width: int, scale: Sequence[float], ratio: Sequence[float]
) -> Box | None:
    """Sample a box with a uniform area and a log-uniform aspect ratio. Return None if ten attempts do not fit."""
    min_ratio, max_ratio = ratio
    for _ in range(10):
        area = height * width * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(min_ratio), math.log(max_ratio)))
        box_height, box_width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = int(rng.random() * (height - box_height + 1))
            left = int(rng.random() * (width - box_width + 1))
            return Box(top, left, box_height, box_width)
    return None


def _pad_and_crop(images: np.ndarray, rngs: list[random.Random], fill: Colour) -> None:
    """Shift each image in place by up to PADDING pixels, as torchvision's RandomCrop does with padding."""
    count, height, width = images.shape[:3]
    padded = as_uint32(_pad(images, Size(height + 2 * PADDING, width + 2 * PADDING), PADDING, PADDING, fill))
    uniform = np.array([rng.random() for rng in rngs for _ in range(2)])
    tops, lefts = (uniform * (2 * PADDING + 1)).astype(int).reshape(count, 2).T
    as_uint32(images)[:] = sliding_window_view(padded, (height, width), (1, 2))[np.arange(count), tops, lefts]


# Building the augmentation from the options


def build_augmentation(opt: Options, preprocessing: Preprocessing) -> Augmentation | None:
    if opt.no_data_augment:
        return None
    return Augmentation(
        preprocessing,
        hflip=not opt.no_hflip,
        policies=build_policies(opt, preprocessing),
        erase_probability=opt.random_erase_prob if opt.random_erase else 0,
        crop_scale=opt.crop_scale,
        crop_ratio=opt.crop_ratio,
    )


def build_policies(opt: Options, preprocessing: Preprocessing) -> list[Policy]:
    """Return the augmentations that follow the crop and the horizontal flip, in the order in which they are applied."""
    fill = BLACK if opt.augment_fill == "black" else preprocessing.mean_colour
    # Pillow cannot rotate or shear with Lanczos.
    resample = Image.Resampling[preprocessing.interpolation.replace("lanczos", "bicubic").upper()]
    policies: list[Policy] = []
    if opt.vflip:
        policies.append(_random_vflip)
    if degrees := opt.rotate:
        policies.append(lambda image, rng: image.rotate(rng.uniform(-degrees, degrees), resample, fillcolor=fill))
    if opt.auto_augment or opt.trivial_augment or opt.rand_augment or opt.color_jitter:
        policies.append(_library_policy(opt, preprocessing.size, resample, fill))
    return policies


def _random_vflip(image: Image.Image, rng: random.Random) -> Image.Image:
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if rng.random() < 0.5 else image


def _library_policy(opt: Options, size: Size, resample: Image.Resampling, fill: Colour) -> Policy:
    """Combine the requested transforms of torchvision and timm. They are imported late because that takes a second."""
    from torchvision.transforms import v2

    transforms: list[Callable[[Image.Image], Image.Image]] = []
    interpolation = v2.InterpolationMode[resample.name]
    if opt.auto_augment:
        dataset = "CIFAR10" if max(size) <= SMALL_IMAGE else "IMAGENET"
        transforms.append(v2.AutoAugment(v2.AutoAugmentPolicy[dataset], interpolation, fill))
    if opt.trivial_augment:
        transforms.append(v2.TrivialAugmentWide(interpolation=interpolation, fill=fill))
    if opt.rand_augment:
        transforms.append(_rand_augment(opt.rand_augment, resample, fill))
    if strength := opt.color_jitter:
        transforms.append(v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength))

    def policy(image: Image.Image, rng: random.Random) -> Image.Image:
        for transform in transforms:
            image = transform(image)
        return image

    return policy


def _rand_augment(setting: str, resample: Image.Resampling, fill: Colour) -> Callable[[Image.Image], Image.Image]:
    from timm.data import rand_augment_transform

    config = f"rand-m{setting}-mstd0.5-inc1" if setting.isdigit() else setting
    try:
        return rand_augment_transform(config, {"img_mean": fill, "interpolation": resample})
    except (AssertionError, ValueError) as error:
        raise UserError(
            f"timm cannot parse --rand_augment {config} ({first_line(error)}). "
            "Pass a magnitude such as 9, or a policy such as rand-m9-mstd0.5-inc1."
        ) from error
