"""The data loader that train.py iterates over. It joins the sampler, the worker processes and the cache."""

import contextlib
import functools
import logging
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from imtrain.config.options import Options
from imtrain.data import prefetch
from imtrain.data.cache import Footprint, ImageCache, node_budget, table_bytes
from imtrain.data.dataset import ImageDataset, UnreadableFiles
from imtrain.data.mixup import Normalizer, multi_hot
from imtrain.data.readers.split import Split
from imtrain.data.sampler import BatchIndices, TrainingSampler, evaluation_batches, seeded_rngs
from imtrain.data.transforms import Preprocessing, build_augmentation
from imtrain.data.workers import LoaderTimeoutError, WorkerError
from imtrain.distributed.comm import ProcessGroup
from imtrain.distributed.signals import AsyncFlagSync, ControlFlags, StopSignal
from imtrain.system.errors import DataError, Stopped, UserError
from imtrain.system.files import atomic_write
from imtrain.system.hardware import job_memory, mappable_bytes, worker_count
from imtrain.system.settings import seed_everything
from imtrain.system.sizes import RESIZE_STAGES, Size, ceil_div

log = logging.getLogger("imtrain")

STOP_GRACE_SECONDS = 2  # How long a run that was asked to stop still waits for its batch.
PREVIEW_COLUMNS = 8


class Batch(NamedTuple):
    """A training batch on the device."""

    images: Tensor
    targets: Tensor
    """A class index for each image or, with --multi_label, a row of 0 and 1."""
    indices: np.ndarray
    """Each image's index in the training split."""
    weights: Tensor
    """Each image's weight in the loss. Weighted sums, added over an update and averaged over ranks, give its mean."""
    unpadded_size: int
    """The images after this many are padding, which keeps a short batch at full size. Their weight is zero."""
    rng: random.Random
    """Depends only on the seed, epoch, position and rank, so a resumed run gets the same random numbers."""
    ends_update: bool
    """Whether an optimizer step follows. With gradient accumulation, an update has several batches."""
    update_samples: int
    """The number of images in the whole update, over all ranks."""


class EvalBatch(NamedTuple):
    images: Tensor
    targets: Tensor
    indices: np.ndarray


class DataLoader:
    """Loads the batches of all splits.

    A rank that cannot load a batch continues with blank ones, so that all ranks reach `sync_errors` together.
    """

    def __init__(
        self,
        opt: Options,
        splits: dict[str, Split],
        train_size: Size,
        comm: ProcessGroup,
        stop: StopSignal,
        unreadable_list: Path,
    ) -> None:
        """`train_size` is the largest size at which training images are loaded."""
        self.opt, self.splits, self.comm, self.stop = opt, splits, comm, stop
        self.unreadable = UnreadableFiles(splits, comm, unreadable_list)
        self.error: Exception | None = None
        self.cache: ImageCache | None = None
        self.percent_cached = 100

        preprocessing = opt.to_dataclass(Preprocessing)
        # Separate, because only training batches have the fixed shape that is worth compiling for.
        self.train_normalizer = Normalizer(preprocessing, comm.device)
        self.eval_normalizer = Normalizer(preprocessing, comm.device)
        self.datasets = {
            name: ImageDataset(split, preprocessing, preprocessing.val_size)
            for name, split in splits.items()
            if name != "train"
        }
        workers = worker_count(comm.node.cores, opt.workers_per_gpu)
        with contextlib.ExitStack() as stack:
            if "train" in splits:
                augmentation = build_augmentation(opt, preprocessing)
                train = ImageDataset(splits["train"], preprocessing, train_size, augmentation, opt.run_seed)
                self.datasets["train"] = train
                if cache := _create_cache(opt, train, self.datasets["val"], workers, comm):
                    self.cache = stack.enter_context(contextlib.closing(cache))
            self.prefetcher = prefetch.Prefetcher(self.datasets, opt.micro_batch, workers, comm.device)
            stack.callback(self.prefetcher.close)
            self.close = stack.pop_all().close
        self.prefetcher.pool.should_give_up = self._has_timed_out

    def _has_timed_out(self, seconds: float) -> bool:
        """A worker can hang forever on a dead mount, and that must not keep the run from saving."""
        if self.stop.received:
            return seconds > STOP_GRACE_SECONDS
        return seconds > (self.opt.dist_timeout / 2 if self.stop.world.size > 1 else math.inf)

    @property
    def has_errors(self) -> bool:
        """Whether this rank has a failure or unreadable files to report to the others."""
        return bool(self.unreadable.unsynced) or self.error is not None

    def sync_errors(self, is_stopping: bool = False) -> None:
        """All ranks call this if any of them `has_errors`. If the run cannot continue, all raise the same error."""
        for error in filter(None, self.comm.gather(self.error)):
            if not isinstance(error, LoaderTimeoutError):
                raise DataError(str(error))
            if is_stopping:
                raise Stopped
            raise DataError(f"{error}. Check the disk that holds the data, or raise --dist_timeout.")
        self.unreadable.sync_ranks()

    def _load(
        self, split: str, wanted: list[BatchIndices], size: Size, epoch: int = 0
    ) -> Iterator[prefetch.PixelBatch]:
        batches = self.prefetcher.batches(split, wanted, size, epoch)
        for each in wanted:
            try:
                batch = None if self.error else next(batches)
            except (UserError, WorkerError, LoaderTimeoutError) as error:
                batch, self.error = None, error
            if batch:
                self.unreadable.record_batch(split, each.indices, batch.failures)
            yield batch or self._blank_batch(split, each.indices, size)

    def _blank_batch(self, split: str, indices: np.ndarray, size: Size) -> prefetch.PixelBatch:
        pixels = torch.zeros(len(indices), *size, 4, dtype=torch.uint8, device=self.comm.device)
        boxes = torch.zeros(len(indices), 4, dtype=torch.int64, device=self.comm.device)
        labels = boxes.new_zeros(len(indices), *self.splits[split].labels.shape[1:])
        return prefetch.PixelBatch(pixels, labels, boxes, indices, {})

    def _targets(self, labels: Tensor) -> Tensor:
        return labels if labels.ndim == 1 else multi_hot(labels, self.opt.num_classes)

    @functools.cached_property
    def sampler(self) -> TrainingSampler:
        return TrainingSampler(
            labels=self.splits["train"].rarest_labels(),
            seed=self.opt.run_seed,
            batch_size=self.opt.micro_batch,
            effective_batch=self.opt.effective_batch,
            rank=self.comm.rank,
            ranks=self.comm.size,
            repeats=self.opt.repeated_augment,
            class_balanced=self.opt.class_balanced,
        )

    def _log_cache_coverage(self) -> None:
        percent = round(100 * self.cache.cached_fraction(len(self.splits["train"]))) if self.cache else 100
        if percent != self.percent_cached and self.comm.is_main:
            log.info("Memory is limited, so the cache holds %d%% of the training images.", percent)
        self.percent_cached = percent

    def train_batches(self, epoch: int, position: int, size: Size) -> Iterator[Batch]:
        """Yield the epoch's batches, starting after `position` images."""
        opt, comm, wanted = self.opt, self.comm, self.sampler.batches(epoch, position)
        self._log_cache_coverage()
        self.datasets["train"].sync_verified(comm)
        for each, batch in zip(wanted, self._load("train", wanted, size, epoch), strict=True):
            [rng] = seeded_rngs((opt.run_seed, epoch, int(each.positions[0])), [comm.rank])
            # With the global generators seeded for each batch, dropout has no state that a checkpoint must save.
            seed_everything(rng.getrandbits(63), comm.device)
            weights = torch.full((len(each.indices),), comm.size / each.update_samples, device=comm.device)
            if each.unpadded_size < len(weights):
                weights[each.unpadded_size :].zero_()
            yield Batch(
                images=self.train_normalizer(batch.pixels, batch.boxes if opt.random_erase else None),
                targets=self._targets(batch.labels),
                indices=batch.indices,
                weights=weights,
                unpadded_size=each.unpadded_size,
                rng=rng,
                ends_update=each.ends_update,
                update_samples=each.update_samples,
            )

    def eval_batches(self, split: str) -> Iterator[EvalBatch]:
        """Yield this rank's part of the validation or test images. Ranks do not wait for each other until the end."""
        wanted = evaluation_batches(len(self.splits[split]), self.opt.micro_batch, self.comm.rank, self.comm.size)
        flag_sync = AsyncFlagSync(self.comm)

        def local_flags() -> ControlFlags:
            return ControlFlags(stop=self.stop.is_requested(self.comm), loader_errors=self.has_errors)

        def handle(results: Iterator[ControlFlags]) -> None:
            for flags in results:
                if flags.loader_errors:
                    self.sync_errors(flags.stop)
                if flags.stop:
                    raise Stopped

        for batch in self._load(split, wanted, Size.of(self.opt.val_image_size)):
            if len(batch.indices):  # Unreadable images are skipped, which can leave a batch empty.
                yield EvalBatch(self.eval_normalizer(batch.pixels), self._targets(batch.labels), batch.indices)
            handle(flag_sync.poll(local_flags))
        handle(flag_sync.finish(local_flags))

    def measure_throughput(self, epoch: int, size: Size) -> float:
        """Load an epoch without training on it, and return the images per second of all ranks together."""
        wanted = self.sampler.batches(epoch)
        self._log_cache_coverage()
        started = time.perf_counter()
        for _ in self._load("train", wanted, size, epoch):
            if self.error:
                break
        self.sync_errors()
        return len(wanted) * self.opt.micro_batch * self.comm.size / (time.perf_counter() - started)

    def save_preview(self, images: Tensor, file: Path) -> None:
        """Save the first images of a training batch as a grid."""
        self.sync_errors()
        if not self.comm.is_main:
            return
        tiles = self.train_normalizer.inverse(images[: PREVIEW_COLUMNS**2]).cpu().numpy()
        height, width = tiles.shape[1] + 2, tiles.shape[2] + 2
        columns, rows = min(PREVIEW_COLUMNS, len(tiles)), ceil_div(len(tiles), PREVIEW_COLUMNS)
        grid = Image.new("RGB", (columns * width, rows * height), "white")
        for number, tile in enumerate(tiles):
            row, column = divmod(number, PREVIEW_COLUMNS)
            grid.paste(Image.fromarray(tile), (column * width + 1, row * height + 1))
        with atomic_write(file) as output:
            grid.save(output, "PNG")
        log.info("One augmented batch: %s", file)


def _create_cache(
    opt: Options, train: ImageDataset, val: ImageDataset, workers: int, comm: ProcessGroup
) -> ImageCache | None:
    """Give both datasets a cache of decoded images, if that helps and there is memory. All ranks decide alike."""
    reads_images_once = opt.epochs - opt.start_epoch == 1 and opt.repeated_augment == 1 and not opt.class_balanced
    if opt.cache == "off" or (opt.cache == "auto" and reads_images_once):
        return None
    sizes, images = RESIZE_STAGES if opt.progressive_resize else 1, len(train.split) + len(val.split)
    needed = comm.on_main(lambda: Footprint(*np.add(train.footprint(sizes), val.footprint()).tolist()))
    budget = node_budget(needed, job_memory().free, comm.node.ranks * workers)
    available = min(comm.gather(min(budget, mappable_bytes() - table_bytes(images))))
    if opt.cache == "on" and needed.decoded > available:
        raise UserError(
            f"--cache on needs about {needed.decoded / 2**30:.1f} GiB, but only {max(0, available) / 2**30:.1f} GiB "
            "is available for it. Remove the flag to cache as many images as fit."
        )
    if available <= 0:
        return None
    try:
        train.cache = val.cache = ImageCache(images, available // comm.node.ranks, comm)
    except OSError as error:
        if opt.cache == "on":
            raise UserError(f"this system has no shared memory for --cache on ({error}). Remove the flag.") from error
        log.warning("This system has no shared memory for the cache (%s), so every epoch decodes its images.", error)
        return None
    val.cache_offset = len(train.split)
    return train.cache
