"""Which image comes when: a pure function of seed, epoch and position, cut into batches for each rank."""

import dataclasses
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imtrain.system.sizes import ceil_div

MIN_TRAINING_BATCH = 2  # Batch norm cannot train on one value.


def seeded_rngs(key: Sequence[int], endings: list[int]) -> list[random.Random]:
    """For each ending, a generator that depends on the key and that ending alone."""
    seed = 1
    for part in key:
        seed = seed << 64 | part
    return [random.Random(seed << 64 | ending) for ending in endings]


class BatchIndices(NamedTuple):
    """One batch for the loader to make."""

    indices: np.ndarray
    positions: np.ndarray
    """Each image's place in the epoch, which decides its augmentation."""
    counted: int
    """How many of the images count. Any others fill a short batch up, and have no weight in the loss."""


class Update(NamedTuple):
    """This rank's batches for one step of the optimizer."""

    batches: list[BatchIndices]
    samples: int
    """Over all ranks."""


@dataclasses.dataclass(frozen=True)
class TrainingSampler:
    labels: np.ndarray
    seed: int
    batch_size: int
    effective_batch: int
    rank: int = 0
    ranks: int = 1
    repeats: int = 1
    class_balanced: bool = False

    @property
    def updates_per_epoch(self) -> int:
        return ceil_div(len(self.labels), self.effective_batch)

    def fullness(self, update: Update) -> float:
        """Below 1 for an epoch's short last update."""
        return update.samples / min(self.effective_batch, len(self.labels))

    def order(self, epoch: int) -> np.ndarray:
        """The image at each position of the epoch."""
        rng = np.random.default_rng([self.seed, epoch])
        total = len(self.labels)
        distinct = ceil_div(total, self.repeats)
        order = rng.permutation(total)
        if self.class_balanced:
            by_class = order[np.argsort(self.labels[order], kind="stable")]
            _, counts = np.unique(self.labels, return_counts=True)
            class_starts = np.cumsum(counts) - counts
            # Classes take turns, and each goes through all its images before it repeats one.
            turn, place = np.divmod(np.arange(distinct), len(counts))
            chosen = rng.permutation(len(counts))[place]
            order = rng.permutation(by_class[class_starts[chosen] + turn % counts[chosen]])
        return np.repeat(order[:distinct], self.repeats)[:total]

    def updates(self, epoch: int, start: int = 0) -> list[Update]:
        """The epoch from position `start` on. Every position counts once, and every batch has the same size."""
        order, total = self.order(epoch), len(self.labels)
        updates = []
        for first in range(start, total, self.effective_batch):
            end = min(first + self.effective_batch, total)
            batches = []
            for rank_0_start in range(first, end, self.batch_size * self.ranks):
                own_start = rank_0_start + self.rank * self.batch_size
                positions = np.arange(own_start, own_start + self.batch_size)
                counted = max(0, min(end - own_start, self.batch_size))
                batches.append(BatchIndices(order[positions % total], positions, counted))
            updates.append(Update(batches, end - first))
        return updates


def evaluation_batches(total: int, batch_size: int, rank: int = 0, ranks: int = 1) -> list[BatchIndices]:
    """Each image once, with no padding. A rank's last batch may be empty."""
    requests = []
    for rank_0_start in range(0, total, batch_size * ranks):
        own_start = rank_0_start + rank * batch_size
        indices = np.arange(own_start, min(own_start + batch_size, total))
        requests.append(BatchIndices(indices, indices, len(indices)))
    return requests
