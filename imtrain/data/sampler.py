"""The order of the images, as a pure function of seed, epoch and position, cut into batches for each rank."""

import dataclasses
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imtrain.system.sizes import ceil_div

MIN_TRAINING_BATCH = 2  # Batch norm cannot train on a single value.


def seeded_rngs(key: Sequence[int], suffixes: list[int]) -> list[random.Random]:
    """Return one generator for each suffix, seeded by the key and that suffix alone."""
    seed = 1
    for number in key:
        seed = seed << 64 | number
    return [random.Random(seed << 64 | suffix) for suffix in suffixes]


class BatchIndices(NamedTuple):
    """The images of one batch on this rank."""

    indices: np.ndarray
    positions: np.ndarray
    """Each image's position in the epoch, which seeds its augmentation."""
    unpadded_size: int
    """How many of the images count. The rest pad a short training batch, and have zero weight in the loss."""
    update_samples: int = 0
    """In training, the number of images in this batch's optimizer update, over all its batches and all ranks."""
    ends_update: bool = True


@dataclasses.dataclass(frozen=True)
class TrainingSampler:
    labels: np.ndarray
    seed: int
    batch_size: int
    """The images in one forward pass on one rank."""
    effective_batch: int
    """The images in one optimizer update, over all ranks."""
    rank: int = 0
    ranks: int = 1
    repeats: int = 1
    class_balanced: bool = False

    def order(self, epoch: int) -> np.ndarray:
        """Return the index of the image at each position of the epoch."""
        rng = np.random.default_rng([self.seed, epoch])
        total = len(self.labels)
        distinct = ceil_div(total, self.repeats)
        order = rng.permutation(total)
        if self.class_balanced:
            by_class = order[np.argsort(self.labels[order], kind="stable")]
            _, counts = np.unique(self.labels, return_counts=True)
            class_starts = np.cumsum(counts) - counts
            # Classes take turns, and each goes through all its images before it repeats one.
            turn, slot = np.divmod(np.arange(distinct), len(counts))
            classes = rng.permutation(len(counts))[slot]
            order = rng.permutation(by_class[class_starts[classes] + turn % counts[classes]])
        return np.repeat(order[:distinct], self.repeats)[:total]

    def batches(self, epoch: int, start: int = 0) -> list[BatchIndices]:
        """Return the epoch's batches from position `start` on. They all have the same size, so shapes never change."""
        order, total = self.order(epoch), len(self.labels)
        stride = self.batch_size * self.ranks
        batches = []
        for update_start in range(start, total, self.effective_batch):
            update_end = min(update_start + self.effective_batch, total)
            for rank_0_start in range(update_start, update_end, stride):
                first = rank_0_start + self.rank * self.batch_size
                positions = np.arange(first, first + self.batch_size)
                batch = BatchIndices(
                    indices=order[positions % total],
                    positions=positions,
                    unpadded_size=max(0, min(update_end - first, self.batch_size)),
                    update_samples=update_end - update_start,
                    ends_update=rank_0_start + stride >= update_end,
                )
                batches.append(batch)
        return batches


def evaluation_batches(total: int, batch_size: int, rank: int = 0, ranks: int = 1) -> list[BatchIndices]:
    """Return each image once, without padding. A rank's last batch may be empty."""
    batches = []
    for rank_0_start in range(0, total, batch_size * ranks):
        first = rank_0_start + rank * batch_size
        indices = np.arange(first, min(first + batch_size, total))
        batches.append(BatchIndices(indices, indices, len(indices)))
    return batches
