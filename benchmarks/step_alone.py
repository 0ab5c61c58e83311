"""train.py with a loader that hands out its first batch again and again: the rate that no loader could better."""

from collections.abc import Iterable, Iterator
from unittest import mock

import train
from imtrain.data.pipeline.loader import Batch, Loader
from imtrain.data.pipeline.sampler import Request
from imtrain.system.errors import run_command
from imtrain.system.sizes import Size


class RepeatingLoader(Loader):
    def batches(self, split: str, requests: Iterable[Request], size: Size, epoch: int = 0) -> Iterator[Batch]:
        if split != "train":
            return super().batches(split, requests, size, epoch)
        wanted = list(requests)
        return iter(list(super().batches(split, wanted[:1], size, epoch)) * len(wanted))


if __name__ == "__main__":
    with mock.patch("imtrain.options.feeding.Loader", RepeatingLoader):
        run_command(train.main)
