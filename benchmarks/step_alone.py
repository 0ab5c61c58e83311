"""train.py with a loader that repeats its first batch, to measure the throughput of the training step alone."""

from collections.abc import Iterable, Iterator
from unittest import mock

import train
from imtrain.data.prefetch import PixelBatch, Prefetcher
from imtrain.data.sampler import BatchIndices
from imtrain.system.errors import run_command
from imtrain.system.sizes import Size


class RepeatingPrefetcher(Prefetcher):
    def batches(self, split: str, requests: Iterable[BatchIndices], size: Size, epoch: int = 0) -> Iterator[PixelBatch]:
        if split != "train":
            return super().batches(split, requests, size, epoch)
        wanted = list(requests)
        return iter(list(super().batches(split, wanted[:1], size, epoch)) * len(wanted))


if __name__ == "__main__":
    with mock.patch("imtrain.data.prefetch.Prefetcher", RepeatingPrefetcher):
        run_command(train.main)
