"""The whole pipeline as a run uses it: ask for batches, and get the model's inputs on the device."""

import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.loader import Loader
from imtrain.data.pipeline.mixing import MixFlags, draw_mix, leading_labels, mix_targets
from imtrain.data.pipeline.normalising import Normaliser
from imtrain.data.pipeline.sampler import Update, evaluation_requests, keyed_random
from imtrain.data.pipeline.unreadable import UnreadableFiles
from imtrain.system.files import atomic_write
from imtrain.system.settings import seed_everything

log = logging.getLogger("imtrain")


class TrainingBatch(NamedTuple):
    images: Tensor
    targets: Tensor
    """A class for each image or, with mixing, a row of probabilities."""
    labels: Tensor
    """The class with the largest share of each image."""


class ValidationBatch(NamedTuple):
    """It may be empty: unreadable images are left out, and a rank may have none left."""

    images: Tensor
    labels: Tensor
    indices: np.ndarray


class Feed:
    def __init__(
        self, loader: Loader, normaliser: Normaliser, mixing: MixFlags, unreadable: UnreadableFiles, cluster: Cluster
    ) -> None:
        self.loader, self.normaliser, self.mixing = loader, normaliser, mixing
        self.unreadable, self.cluster = unreadable, cluster

    @property
    def has_news(self) -> bool:
        """Whether this rank has met unreadable files that the others do not know of."""
        return bool(self.unreadable.new)

    def training(self, updates: Iterable[Update], size: int, epoch: int) -> Iterator[TrainingBatch]:
        """Each batch also seeds the global generators by its position, so that dropout has no state to save."""
        requests = [request for update in updates for request in update.batches]
        seed = self.loader.views["train"].seed
        assert seed is not None
        for request, batch in zip(requests, self.loader.batches("train", requests, size, epoch), strict=True):
            self.unreadable.note("train", batch.failures)
            rng = keyed_random(seed, epoch, int(request.positions[0]), self.cluster.rank)
            seed_everything(rng.getrandbits(63), self.cluster.device)
            mix = draw_mix(rng, size, self.mixing)
            images = self.normaliser.augmented(batch.pixels, batch.boxes, mix)
            targets = mix_targets(batch.labels, mix, self.mixing.num_classes)
            yield TrainingBatch(images, targets, leading_labels(batch.labels, mix))

    def validation(self) -> Iterator[ValidationBatch]:
        """This rank's share of the validation images. All ranks get the same number of batches."""
        views = self.loader.views["val"]
        requests = evaluation_requests(len(views.split), self.loader.batch_size, self.cluster.rank, self.cluster.size)
        for batch in self.loader.batches("val", requests, views.max_size):
            self.unreadable.note("val", batch.failures)
            yield ValidationBatch(self.normaliser.plain(batch.pixels), batch.labels, batch.indices)

    def rate(self, updates: Iterable[Update], size: int, epoch: int) -> float:
        """The images per second that the loaders of all ranks make when nothing takes them."""
        requests = [request for update in updates for request in update.batches]
        started = time.perf_counter()
        for batch in self.loader.batches("train", requests, size, epoch):
            self.unreadable.note("train", batch.failures)
        self.unreadable.share()
        return len(requests) * self.loader.batch_size * self.cluster.size / (time.perf_counter() - started)

    def save_first_batch(self, updates: list[Update], size: int, epoch: int, file: Path) -> None:
        images = next(self.training(updates[:1], size, epoch)).images
        with atomic_write(file) as output:
            self.normaliser.contact_sheet(images).save(output, "PNG")
        log.info("One augmented batch: %s", file)
