"""The augmentations that follow the crop and the flip. Each is a function of a picture and a generator."""

import dataclasses
import random
from collections.abc import Callable
from functools import partial

from PIL import Image

from imtrain.data.pipeline.preprocessing import BLACK, SMALL_IMAGE, Preprocessing
from imtrain.system.errors import UserError, first_line

Policy = Callable[[Image.Image, random.Random], Image.Image]
"""It gives an RGB image of the size that it got. Its generator depends on the seed, epoch and position alone."""
Colour = tuple[int, ...]
Transform = Callable[[Image.Image], Image.Image]


@dataclasses.dataclass(frozen=True)
class AugmentFlags:
    no_data_augment: bool
    crop_scale: list[float]
    crop_ratio: list[float]
    no_hflip: bool
    vflip: bool
    rotate: float | None
    auto_augment: bool
    trivial_augment: bool
    rand_augment: str | None
    color_jitter: float | None
    augment_fill: str
    random_erase: bool
    random_erase_prob: float


def build_policies(flags: AugmentFlags, preprocessing: Preprocessing, samples_nearest: bool) -> list[Policy]:
    """In the order in which they are applied."""
    fill = BLACK if flags.augment_fill == "black" else preprocessing.mean_colour
    # Pillow cannot rotate or shear with Lanczos.
    resample = Image.Resampling[preprocessing.interpolation.replace("lanczos", "bicubic").upper()]
    policies: list[Policy] = []
    if flags.vflip:
        policies.append(_sometimes_upside_down)
    if flags.rotate:
        policies.append(partial(_rotated, degrees=flags.rotate, resample=resample, fill=fill))
    is_small = max(preprocessing.size) <= SMALL_IMAGE
    transforms = _library_transforms(flags, is_small, Image.Resampling.NEAREST if samples_nearest else resample, fill)
    policies += [_as_policy(transform) for transform in transforms]
    return policies


def _sometimes_upside_down(image: Image.Image, rng: random.Random) -> Image.Image:
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if rng.random() < 0.5 else image


def _rotated(
    image: Image.Image, rng: random.Random, degrees: float, resample: Image.Resampling, fill: Colour
) -> Image.Image:
    return image.rotate(rng.uniform(-degrees, degrees), resample, fillcolor=fill)


def _as_policy(transform: Transform) -> Policy:
    return lambda image, rng: transform(image)


def _library_transforms(
    flags: AugmentFlags, is_small: bool, resample: Image.Resampling, fill: Colour
) -> list[Transform]:
    if not (flags.auto_augment or flags.trivial_augment or flags.rand_augment or flags.color_jitter):
        return []  # Importing torchvision takes a second.
    from torchvision.transforms import v2

    transforms: list[Transform] = []
    interpolation = v2.InterpolationMode[resample.name]
    if flags.auto_augment:
        transforms.append(
            v2.AutoAugment(v2.AutoAugmentPolicy["CIFAR10" if is_small else "IMAGENET"], interpolation, fill)
        )
    if flags.trivial_augment:
        transforms.append(v2.TrivialAugmentWide(interpolation=interpolation, fill=fill))
    if flags.rand_augment:
        transforms.append(_rand_augment(flags.rand_augment, resample, fill))
    if strength := flags.color_jitter:
        transforms.append(v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength))
    return transforms


def _rand_augment(setting: str, resample: Image.Resampling, fill: Colour) -> Transform:
    from timm.data import rand_augment_transform

    config = f"rand-m{setting}-mstd0.5-inc1" if setting.isdigit() else setting
    try:
        return rand_augment_transform(config, {"img_mean": fill, "interpolation": resample})
    except (AssertionError, ValueError) as error:
        example = "Give a magnitude such as 9, or a policy such as rand-m9-mstd0.5-inc1."
        raise UserError(f"timm refuses --rand_augment {config} ({first_line(error)}). {example}") from error
