"""The sampler and the data pipeline that a plan calls for."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np

from imtrain.config.plan import Plan
from imtrain.data.cache import Footprint, ImageCache, node_budget, table_bytes
from imtrain.data.dataset import ImageDataset, UnreadableFiles
from imtrain.data.loader import DataLoader
from imtrain.data.mixup import MixFlags, Normalizer
from imtrain.data.prefetch import Prefetcher
from imtrain.data.sampler import TrainingSampler
from imtrain.data.transforms import build_augmentation
from imtrain.results.run_dir import UNREADABLE
from imtrain.system.errors import UserError
from imtrain.system.hardware import job_memory, mappable_bytes
from imtrain.system.sizes import RESIZE_STAGES, Size

log = logging.getLogger("imtrain")


def build_sampler(plan: Plan) -> TrainingSampler:
    return TrainingSampler(
        labels=plan.data.train.rarest_labels(),
        seed=plan.assignment.seed,
        batch_size=plan.batching.micro_batch,
        effective_batch=plan.batching.effective_batch,
        rank=plan.comm.rank,
        ranks=plan.comm.size,
        repeats=plan.opt.repeated_augment,
        class_balanced=plan.opt.class_balanced,
    )


def _open_cache(plan: Plan, train: ImageDataset, val: ImageDataset) -> ImageCache | None:
    """All ranks decide alike."""
    opt, comm = plan.opt, plan.comm
    reads_images_once = opt.epochs - opt.start_epoch == 1 and opt.repeated_augment == 1 and not opt.class_balanced
    if opt.cache == "off" or (opt.cache == "auto" and reads_images_once):
        return None
    sizes, images = RESIZE_STAGES if opt.progressive_resize else 1, len(train.split) + len(val.split)
    needed = comm.on_main(lambda: Footprint(*np.add(train.footprint(sizes), val.footprint()).tolist()))
    budget = node_budget(needed, job_memory().free, comm.node.ranks * plan.workers)
    room = min(comm.gather(min(budget, mappable_bytes() - table_bytes(images))))
    if opt.cache == "on" and needed.decoded > room:
        raise UserError(
            f"--cache on needs about {needed.decoded / 2**30:.1f} GiB, and may take {max(0, room) / 2**30:.1f} GiB. "
            "Drop the flag, to keep as many images as fit."
        )
    if room <= 0:
        return None
    try:
        train.cache = val.cache = ImageCache(images, room // comm.node.ranks, comm)
    except OSError as error:
        if opt.cache == "on":
            raise UserError(f"this system gives no shared memory for --cache on ({error}). Drop the flag.") from error
        log.warning("This system gives no shared memory for the cache (%s), so each epoch decodes its images.", error)
        return None
    val.first_in_cache = len(train.split)
    return train.cache


@contextlib.contextmanager
def open_feed(plan: Plan, train_size: Size) -> Iterator[DataLoader]:
    """`train_size` is the largest size at which training loads its images."""
    opt, comm, preprocessing = plan.opt, plan.comm, plan.preprocessing
    scored = {name: split for name, split in plan.data.splits.items() if name != "train"}
    views = {name: ImageDataset(split, preprocessing, preprocessing.val_size) for name, split in scored.items()}
    unreadable = UnreadableFiles(plan.data.splits, comm, plan.folder / UNREADABLE)
    normalizer = Normalizer(preprocessing, comm.device, opt.random_erase)
    with contextlib.ExitStack() as held:
        if not opt.evaluate_only:
            augmentation = build_augmentation(opt, preprocessing)
            views["train"] = ImageDataset(
                plan.data.train, preprocessing, train_size, augmentation, plan.assignment.seed
            )
            if cache := _open_cache(plan, views["train"], views["val"]):
                held.callback(cache.close)
        loader = Prefetcher(views, plan.batching.micro_batch, plan.workers, comm.device)
        held.callback(loader.close)
        yield DataLoader(loader, normalizer, opt.to_dataclass(MixFlags), unreadable, comm)
