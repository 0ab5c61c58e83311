"""The sampler and the data pipeline that a plan calls for."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np

from imtrain.data.pipeline.augment import build_augmentation
from imtrain.data.pipeline.cache import ImageCache, table_bytes
from imtrain.data.pipeline.cache_budget import Footprint, node_budget
from imtrain.data.pipeline.feed import Feed
from imtrain.data.pipeline.loader import Loader
from imtrain.data.pipeline.mixing import MixFlags
from imtrain.data.pipeline.normalising import Normaliser
from imtrain.data.pipeline.policies import AugmentFlags
from imtrain.data.pipeline.sampler import TrainingSampler
from imtrain.data.pipeline.unreadable import UnreadableFiles
from imtrain.data.pipeline.views import Views
from imtrain.options.plan import Plan
from imtrain.results.run_folder import UNREADABLE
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
        rank=plan.cluster.rank,
        ranks=plan.cluster.size,
        repeats=plan.opt.repeated_augment,
        class_balanced=plan.opt.class_balanced,
    )


def _open_cache(plan: Plan, train: Views, val: Views) -> ImageCache | None:
    """All ranks decide alike."""
    opt, cluster = plan.opt, plan.cluster
    reads_images_once = opt.epochs - opt.start_epoch == 1 and opt.repeated_augment == 1 and not opt.class_balanced
    if opt.cache == "off" or (opt.cache == "auto" and reads_images_once):
        return None
    sizes, images = RESIZE_STAGES if opt.progressive_resize else 1, len(train.split) + len(val.split)
    needed = cluster.on_main(lambda: Footprint(*np.add(train.footprint(sizes), val.footprint()).tolist()))
    budget = node_budget(needed, job_memory().free, cluster.node.ranks * plan.workers)
    room = min(cluster.gather(min(budget, mappable_bytes() - table_bytes(images))))
    if opt.cache == "on" and needed.decoded > room:
        raise UserError(
            f"--cache on needs about {needed.decoded / 2**30:.1f} GiB, and may take {max(0, room) / 2**30:.1f} GiB. "
            "Drop the flag, to keep as many images as fit."
        )
    if room <= 0:
        return None
    try:
        train.cache = val.cache = ImageCache(images, room // cluster.node.ranks, cluster)
    except OSError as error:
        if opt.cache == "on":
            raise UserError(f"this system gives no shared memory for --cache on ({error}). Drop the flag.") from error
        log.warning("This system gives no shared memory for the cache (%s), so each epoch decodes its images.", error)
        return None
    val.first_in_cache = len(train.split)
    return train.cache


@contextlib.contextmanager
def open_feed(plan: Plan, train_size: Size) -> Iterator[Feed]:
    """`train_size` is the largest size at which training loads its images."""
    opt, cluster, preprocessing = plan.opt, plan.cluster, plan.preprocessing
    scored = {name: split for name, split in plan.data.splits.items() if name != "train"}
    views = {name: Views(split, preprocessing, preprocessing.val_size) for name, split in scored.items()}
    unreadable = UnreadableFiles(plan.data.splits, cluster, plan.folder / UNREADABLE)
    normaliser = Normaliser(preprocessing, cluster.device, opt.random_erase)
    with contextlib.ExitStack() as held:
        if not opt.evaluate_only:
            augmentation = build_augmentation(opt.record(AugmentFlags), preprocessing, plan.first_format)
            views["train"] = Views(plan.data.train, preprocessing, train_size, augmentation, plan.assignment.seed)
            if cache := _open_cache(plan, views["train"], views["val"]):
                held.callback(cache.close)
        loader = Loader(views, plan.batching.micro_batch, plan.workers, cluster.device)
        held.callback(loader.close)
        yield Feed(loader, normaliser, opt.record(MixFlags), unreadable, cluster)
