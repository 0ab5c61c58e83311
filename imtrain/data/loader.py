"""The whole pipeline as a run uses it: ask for batches, and get the model's inputs on the device."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from imtrain.data.dataset import UnreadableFiles
from imtrain.data.mixup import MixFlags, Normalizer, draw_mix, leading_labels, mix_targets
from imtrain.data.prefetch import Batch, Prefetcher
from imtrain.data.sampler import BatchIndices, Update, evaluation_batches, seeded_rngs
from imtrain.data.workers import LoaderTimeoutError, WorkerError
from imtrain.distributed.comm import ProcessGroup
from imtrain.distributed.signals import RollingVote, StopSignal
from imtrain.system.errors import DataError, Stopped, UserError
from imtrain.system.files import atomic_write
from imtrain.system.settings import seed_everything
from imtrain.system.sizes import Size

log = logging.getLogger("imtrain")

STOP_GRACE_SECONDS = 2  # How long a run that is asked to stop still waits for its batch.


class TrainingBatch(NamedTuple):
    images: Tensor
    targets: Tensor
    """A class for each image or, with mixing or --multi_label, a row of probabilities."""
    labels: Tensor | None
    """The class with the largest share of each image. None with --multi_label."""


class ValidationBatch(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: np.ndarray


class DataLoader:
    """A rank that cannot get its batch goes on with blank ones, so that all ranks reach `share_news` together."""

    def __init__(
        self,
        loader: Prefetcher,
        normalizer: Normalizer,
        mixing: MixFlags,
        unreadable: UnreadableFiles,
        comm: ProcessGroup,
    ) -> None:
        self.loader, self.normalizer, self.mixing = loader, normalizer, mixing
        self.unreadable, self.comm = unreadable, comm
        self.trouble: Exception | None = None
        self.cache = loader.views["val"].cache
        self.percent_cached = 100

    def give_up_waiting(self, stop: StopSignal, dist_timeout: float) -> None:
        """A worker may hang for good, on a dead mount. Do not let that keep the run from being saved."""
        limit = dist_timeout / 2 if stop.world.size > 1 else math.inf  # Before the other ranks give up on this one.
        self.loader.pool.gives_up = lambda seconds: seconds > (STOP_GRACE_SECONDS if stop.received else limit)

    @property
    def has_news(self) -> bool:
        return bool(self.unreadable.news) or self.trouble is not None

    def share_news(self, is_stopping: bool = False) -> None:
        """All ranks call this if any has news. Where the run cannot go on, it raises the same on all of them."""
        for trouble in filter(None, self.comm.gather(self.trouble)):
            if not isinstance(trouble, LoaderTimeoutError):
                raise DataError(str(trouble))
            if is_stopping:
                raise Stopped
            raise DataError(f"{trouble}. Check the data's disk, or raise --dist_timeout.")
        self.unreadable.share()

    def _batches(self, split: str, requests: list[BatchIndices], size: Size, epoch: int = 0) -> Iterator[Batch]:
        if split == "train":
            self._tell_of_cache()
        batches = self.loader.batches(split, requests, size, epoch)
        for request in requests:
            try:
                batch = None if self.trouble else next(batches)
            except (UserError, WorkerError, LoaderTimeoutError) as error:
                batch, self.trouble = None, error
            if batch:
                self.unreadable.note(split, request.indices, batch.failures)
            yield batch or self._blank(split, request, size)

    def _blank(self, split: str, request: BatchIndices, size: Size) -> Batch:
        count, device = len(request.indices), self.comm.device
        pixels = torch.zeros(count, *size, 4, dtype=torch.uint8, device=device)
        boxes = torch.zeros(count, 4, dtype=torch.int64, device=device)
        labels = boxes.new_zeros(count, *self.loader.views[split].split.labels.shape[1:])
        return Batch(pixels, labels, boxes, request.indices, {})

    def _tell_of_cache(self) -> None:
        """After an epoch, if it does not hold all the training images."""
        percent = round(100 * self.cache.share_that_fits(len(self.loader.views["train"].split))) if self.cache else 100
        if percent != self.percent_cached and self.comm.is_main:
            log.info("Memory is short, so the cache holds %d%% of the training images.", percent)
        self.percent_cached = percent

    def training(self, updates: Iterable[Update], size: Size, epoch: int) -> Iterator[TrainingBatch]:
        """Each batch also seeds the global generators by its position, so that dropout has no state to save."""
        requests = [request for update in updates for request in update.batches]
        self.loader.views["train"].share_checks(self.comm)
        seed = self.loader.views["train"].seed
        assert seed is not None
        for request, batch in zip(requests, self._batches("train", requests, size, epoch), strict=True):
            [rng] = seeded_rngs((seed, epoch, int(request.positions[0])), [self.comm.rank])
            seed_everything(rng.getrandbits(63), self.comm.device)
            mix = draw_mix(rng, size, self.mixing)
            images = self.normalizer.augmented(batch.pixels, batch.boxes, mix)
            targets = mix_targets(batch.labels, mix, self.mixing.num_classes)
            yield TrainingBatch(images, targets, leading_labels(batch.labels, mix))

    def validation(self, split: str, stop: StopSignal) -> Iterator[ValidationBatch]:
        """This rank's share of the validation or test images. Each rank goes through its own at its own pace."""
        views, vote = self.loader.views[split], RollingVote(self.comm)
        requests = evaluation_batches(len(views.split), self.loader.batch_size, self.comm.rank, self.comm.size)

        def flags() -> tuple[bool, bool]:
            return stop.is_wanted(self.comm), self.has_news

        def follow(results: Iterator[list[bool]]) -> None:
            for stops, has_news in results:
                stop.agreed = stops
                if has_news:
                    self.share_news(stop.agreed)
                if stop.agreed:
                    raise Stopped

        for batch in self._batches(split, requests, views.max_size):
            if len(batch.indices):  # Unreadable images are left out, and a rank may have none left.
                yield ValidationBatch(self.normalizer.plain(batch.pixels), batch.labels, batch.indices)
            follow(vote.look(flags))
        follow(vote.finish(flags))

    def rate(self, updates: Iterable[Update], size: Size, epoch: int) -> float:
        """The images per second that the loaders of all ranks make when nothing takes them."""
        requests = [request for update in updates for request in update.batches]
        started = time.perf_counter()
        for _ in self._batches("train", requests, size, epoch):
            if self.trouble:
                break
        self.share_news()
        return len(requests) * self.loader.batch_size * self.comm.size / (time.perf_counter() - started)

    def save_first_batch(self, updates: list[Update], size: Size, epoch: int, file: Path) -> None:
        images = next(self.training(updates[:1], size, epoch)).images
        self.share_news()
        if self.comm.is_main:
            with atomic_write(file) as output:
                self.normalizer.contact_sheet(images).save(output, "PNG")
            log.info("One augmented batch: %s", file)
