"""Mixup and CutMix: which share of which partner each image takes, and the targets that follow."""

import dataclasses
import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from imtrain.data.pipeline.decode import Box
from imtrain.system.sizes import Size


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
