"""train.py with a loader that hands out its first batch again and again: the rate that no loader could better."""

from collections.abc import Iterable, Iterator
from unittest import mock

import train
from imtrain.data.prefetch import Batch, Prefetcher
from imtrain.data.sampler import BatchIndices
from imtrain.system.errors import run_command
from imtrain.system.sizes import Size


class RepeatingLoader(Prefetcher):
    def batches(self, split: str, requests: Iterable[BatchIndices], size: Size, epoch: int = 0) -> Iterator[Batch]:
        if split != "train":
            return super().batches(split, requests, size, epoch)
        wanted = list(requests)
        return iter(list(super().batches(split, wanted[:1], size, epoch)) * len(wanted))


if __name__ == "__main__":
    with mock.patch("imtrain.config.feeding.Prefetcher", RepeatingLoader):
        run_command(train.main)
