"""Transforms of a whole batch on the device: normalisation, random erasing, mixup and CutMix."""

import math
import random

import torch
from torch import Tensor

from imtrain.data.transforms import Preprocessing


def _normalize(pixels: Tensor, scale: Tensor, shift: Tensor, erase_boxes: Tensor | None) -> Tensor:
    images = pixels[..., :3].float().mul_(scale).add_(shift)
    if erase_boxes is not None:
        rows, columns = (torch.arange(side, device=pixels.device) for side in pixels.shape[1:3])
        top, left, height, width = erase_boxes[:, :, None].unbind(1)
        in_rows, in_columns = (rows >= top) & (rows < top + height), (columns >= left) & (columns < left + width)
        images.masked_fill_(in_rows[:, :, None, None] & in_columns[:, None, :, None], 0)  # Zero is the mean colour.
    return images.permute(0, 3, 1, 2)


class Normalizer:
    """Turns uint8 pixels of shape (N, H, W, 3 or 4) into the model's input: (N, 3, H, W) floats in channels_last."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        mean = torch.tensor(preprocessing.mean, device=device)
        std = torch.tensor(preprocessing.std, device=device)
        self.scale, self.shift = 1 / (255 * std), -mean / std
        self.kernel = _normalize

    def compile(self) -> None:
        self.kernel = torch.compile(_normalize, dynamic=False)

    def __call__(self, pixels: Tensor, erase_boxes: Tensor | None = None) -> Tensor:
        """`erase_boxes` has a row of (top, left, height, width) for each image."""
        return self.kernel(pixels, self.scale, self.shift, erase_boxes)

    def inverse(self, images: Tensor) -> Tensor:
        return ((images.permute(0, 2, 3, 1) - self.shift) / self.scale).round().clamp(0, 255).byte()


def multi_hot(labels: Tensor, num_classes: int) -> Tensor:
    """Encode class indices as rows of 0 and 1. Each image has one index, or a row of them that is padded with -1."""
    columns = (labels if labels.ndim == 2 else labels[:, None]) + 1  # The padding goes to a column that is dropped.
    encoded = torch.zeros(len(labels), num_classes + 1, device=labels.device).scatter_(1, columns, 1.0)
    return encoded[:, 1:].contiguous()


def partners(batch: Tensor) -> Tensor:
    """Pair each sample with the one half a batch away. With repeated augmentation, neighbours are the same image."""
    return batch.roll(len(batch) // 2, 0)


def _blend(images: Tensor, mask: Tensor) -> Tensor:
    pixels = images.permute(0, 2, 3, 1)
    return pixels.lerp(partners(pixels), mask).permute(0, 3, 1, 2)


class Mixup:
    """Mixup and CutMix. An alpha of 0 turns a method off, and with both on, each batch gets one of them at random."""

    def __init__(self, mixup_alpha: float, cutmix_alpha: float, num_classes: int) -> None:
        self.mixup_alpha, self.cutmix_alpha, self.num_classes = mixup_alpha, cutmix_alpha, num_classes
        self.blend = _blend

    def compile(self) -> None:
        self.blend = torch.compile(_blend, dynamic=False)

    def __call__(self, images: Tensor, targets: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
        """Return the mixed images and soft targets, or the inputs unchanged if both methods are off."""
        if not (self.mixup_alpha or self.cutmix_alpha):
            return images, targets
        height, width = images.shape[2:]
        # The partner's weight at each pixel. As a tensor, it does not make torch.compile recompile for each batch.
        mask = torch.zeros(height, width, 1, device=images.device)
        if self.mixup_alpha and (not self.cutmix_alpha or rng.random() < 0.5):
            partner_weight = rng.betavariate(self.mixup_alpha, self.mixup_alpha)
            mask.fill_(partner_weight)
        else:
            side_fraction = math.sqrt(rng.betavariate(self.cutmix_alpha, self.cutmix_alpha))
            half_height, half_width = int(height * side_fraction) // 2, int(width * side_fraction) // 2
            y, x = rng.randrange(height), rng.randrange(width)
            box = mask[max(0, y - half_height) : y + half_height, max(0, x - half_width) : x + half_width]
            partner_weight = box.fill_(1.0).numel() / mask.numel()  # The area after clipping at the border.
        if targets.ndim == 1:
            targets = multi_hot(targets, self.num_classes)
        return self.blend(images, mask), targets.lerp(partners(targets), partner_weight)
