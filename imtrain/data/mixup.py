"""Transforms of a whole batch on the device: normalisation, random erasing, mixup and CutMix."""

import dataclasses
import math
import random
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from imtrain.data.decode import Box
from imtrain.data.transforms import Preprocessing
from imtrain.system.sizes import Size, ceil_div

# Mixup and CutMix: which share of which partner each image takes, and the targets that follow.


@dataclasses.dataclass(frozen=True)
class MixFlags:
    mixup: bool
    mixup_alpha: float
    cutmix: bool
    cutmix_alpha: float
    num_classes: int


class Mix(NamedTuple):
    """Each image takes this share of its partner: all over, or by taking the whole of a box."""

    share: float
    box: Box | None = None


def draw_mix(rng: random.Random, size: Size, flags: MixFlags) -> Mix | None:
    if flags.mixup and (not flags.cutmix or rng.random() < 0.5):
        return Mix(rng.betavariate(flags.mixup_alpha, flags.mixup_alpha))
    if not flags.cutmix:
        return None
    share_of_side = math.sqrt(rng.betavariate(flags.cutmix_alpha, flags.cutmix_alpha))
    half_height, half_width = (int(side * share_of_side) // 2 for side in size)
    y, x = rng.randrange(size.height), rng.randrange(size.width)
    top, left = max(0, y - half_height), max(0, x - half_width)
    box = Box(top, left, min(size.height, y + half_height) - top, min(size.width, x + half_width) - left)
    return Mix(box.height * box.width / size.pixels, box)  # The share that is left after clipping at the border.


def partners(batch: Tensor) -> Tensor:
    """Half a batch away, since with repeated augmentation an image's neighbour is the same image."""
    return batch.roll(len(batch) // 2, 0)


def partner_shares(mix: Mix, pixels: Tensor) -> Tensor:
    """The partner's share of each pixel, of shape (height, width, 1)."""
    _, height, width, _ = pixels.shape
    if mix.box is None:
        return torch.full((height, width, 1), mix.share, device=pixels.device)
    shares, box = torch.zeros((height, width, 1), device=pixels.device), mix.box
    shares[box.top : box.top + box.height, box.left : box.left + box.width].fill_(1.0)
    return shares


def as_rows(labels: Tensor, num_classes: int) -> Tensor:
    """A column for each class, with 1 for each of an image's labels."""
    columns = (labels if labels.ndim == 2 else labels[:, None]) + 1  # The filling of -1 goes to a spare column.
    return torch.zeros(len(labels), num_classes + 1, device=labels.device).scatter_(1, columns, 1.0)[:, 1:]


def mix_targets(labels: Tensor, mix: Mix | None, num_classes: int) -> Tensor:
    """A class for each image, or with a mix or several labels, rows of probabilities."""
    if mix is None and labels.ndim == 1:
        return labels
    own = as_rows(labels, num_classes)
    return own.lerp(partners(own), mix.share) if mix else own.contiguous()


def leading_labels(labels: Tensor, mix: Mix | None) -> Tensor | None:
    if labels.ndim == 2:
        return None
    return partners(labels) if mix and mix.share > 0.5 else labels


# What the device does to a whole batch of pixels: normalise it and, in training, erase and mix.


SHEET_COLUMNS = 8


class Normalizer:
    """uint8 batches to the model's input, in channels_last."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device, erases: bool = False) -> None:
        mean = torch.tensor(preprocessing.mean, device=device)
        std = torch.tensor(preprocessing.std, device=device)
        self.scale, self.shift = 1 / (255 * std), -mean / std
        self.erases = erases
        self.training_kernel = _normalise

    def compile(self) -> None:
        """Make one pass of the training batches' steps. Evaluation stays as it is, since its batches vary in size."""
        self.training_kernel = torch.compile(_normalise, dynamic=False)

    def plain(self, pixels: Tensor) -> Tensor:
        return _normalise(pixels, self.scale, self.shift, None, None)

    def augmented(self, pixels: Tensor, boxes: Tensor, mix: Mix | None) -> Tensor:
        # As a tensor, so that each new mix is not a new program to compile.
        shares = None if mix is None else partner_shares(mix, pixels)
        return self.training_kernel(pixels, self.scale, self.shift, boxes if self.erases else None, shares)

    def contact_sheet(self, images: Tensor) -> Image.Image:
        """The first of the normalised images as one picture."""
        shown = images[: SHEET_COLUMNS**2].permute(0, 2, 3, 1)
        tiles = ((shown - self.shift) / self.scale).round().clamp(0, 255).byte().cpu().numpy()
        height, width = tiles.shape[1] + 2, tiles.shape[2] + 2
        columns, rows = min(SHEET_COLUMNS, len(tiles)), ceil_div(len(tiles), SHEET_COLUMNS)
        sheet = Image.new("RGB", (columns * width, rows * height), "white")
        for number, tile in enumerate(tiles):
            row, column = divmod(number, SHEET_COLUMNS)
            sheet.paste(Image.fromarray(tile), (column * width + 1, row * height + 1))
        return sheet


def _normalise(pixels: Tensor, scale: Tensor, shift: Tensor, boxes: Tensor | None, shares: Tensor | None) -> Tensor:
    images = pixels[..., :3].float().mul_(scale).add_(shift)
    if boxes is not None:
        rows, columns = (torch.arange(side, device=pixels.device) for side in pixels.shape[1:3])
        top, left, height, width = boxes[:, :, None].unbind(1)
        in_rows, in_columns = (rows >= top) & (rows < top + height), (columns >= left) & (columns < left + width)
        images.masked_fill_(in_rows[:, :, None, None] & in_columns[:, None, :, None], 0)  # The mean colour.
    if shares is not None:
        images.lerp_(partners(images), shares)
    return images.permute(0, 3, 1, 2)
