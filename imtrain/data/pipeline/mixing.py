"""Mixup and CutMix: which share of which partner each image takes, and the targets that follow."""

import dataclasses
import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from imtrain.data.pipeline.decode import Box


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


def draw_mix(rng: random.Random, size: int, flags: MixFlags) -> Mix | None:
    if flags.mixup and (not flags.cutmix or rng.random() < 0.5):
        return Mix(rng.betavariate(flags.mixup_alpha, flags.mixup_alpha))
    if not flags.cutmix:
        return None
    half = int(size * math.sqrt(rng.betavariate(flags.cutmix_alpha, flags.cutmix_alpha))) // 2
    y, x = rng.randrange(size), rng.randrange(size)
    top, left = max(0, y - half), max(0, x - half)
    box = Box(top, left, min(size, y + half) - top, min(size, x + half) - left)
    return Mix(box.height * box.width / size**2, box)  # The share that is left after clipping at the border.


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


def mix_targets(labels: Tensor, mix: Mix | None, num_classes: int) -> Tensor:
    """The labels as they are, or with a mix, rows of probabilities."""
    if mix is None:
        return labels
    own = torch.zeros(len(labels), num_classes, device=labels.device).scatter_(1, labels[:, None], 1.0)
    return own.lerp(partners(own), mix.share)


def leading_labels(labels: Tensor, mix: Mix | None) -> Tensor:
    return partners(labels) if mix and mix.share > 0.5 else labels
