"""The sampler and the data pipeline that a plan calls for."""

import contextlib
from collections.abc import Iterator

from imtrain.data.pipeline.augment import build_augmentation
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
from imtrain.system.sizes import Size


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


@contextlib.contextmanager
def open_feed(plan: Plan, train_size: Size) -> Iterator[Feed]:
    """`train_size` is the largest size at which training loads its images."""
    opt, cluster, preprocessing = plan.opt, plan.cluster, plan.preprocessing
    views = {"val": Views(plan.data.val, preprocessing, preprocessing.val_size)}
    if not opt.evaluate_only:  # An evaluation reads each image once, so a cache would not help it.
        augmentation = build_augmentation(opt.record(AugmentFlags), preprocessing)
        views = {
            "train": Views(plan.data.train, preprocessing, train_size, augmentation, plan.assignment.seed),
            **views,
        }
        views = {name: each.cached(opt.cache, cluster) for name, each in views.items()}
    if plan.data.test:
        views["test"] = Views(plan.data.test, preprocessing, preprocessing.val_size)
    unreadable = UnreadableFiles(plan.data.splits, cluster, plan.folder / UNREADABLE)
    normaliser = Normaliser(preprocessing, cluster.device, opt.random_erase)
    with contextlib.closing(Loader(views, plan.batching.micro_batch, plan.workers, cluster.device)) as loader:
        yield Feed(loader, normaliser, opt.record(MixFlags), unreadable, cluster)
