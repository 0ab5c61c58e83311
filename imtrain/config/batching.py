"""Work out the batch sizes, and the rates that grow with them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from imtrain.config.options import Options
from imtrain.data.sampler import MIN_TRAINING_BATCH
from imtrain.distributed.launch import is_under_torchrun
from imtrain.system.sizes import ceil_div

SGD_FAMILY = ("sgd", "momentum", "nesterov", "lars", "larc")
ADAPTIVE_RATES = {"adadelta": 1.0, "adagrad": 1e-2, "lamb": 5e-3, "lion": 1e-4}
ADAPTIVE_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Batching:
    batch_size: int
    """Over all ranks."""
    batch_size_per_gpu: int
    micro_batch: int
    """What a rank runs at once."""
    most_at_once: int
    """What is known to fit in a rank's memory."""
    effective_batch: int
    """The images of one update."""
    lr: float
    target_lr: float


def is_batch_open(opt: Options) -> bool:
    """Whether --auto_batch_size is to choose the batch, and not only to split it."""
    return opt.auto_batch_size and "batch_size" not in opt.given and "batch_size_per_gpu" not in opt.given


def asked_batch(asked: Options) -> list[int | None]:
    return [asked.batch_size, asked.batch_size_per_gpu]


def is_elastic(asked: Options, before: Mapping[str, Any]) -> bool:
    """Whether torchrun may have changed the ranks by itself: the command asks for the batch that it did `before`."""
    return is_under_torchrun() and before.get("asked_batch") == asked_batch(asked)


def with_batch_of(opt: Options, before: Mapping[str, Any]) -> tuple[Options, int | None]:
    """The same batch over all ranks, and the most that a rank runs at once. Batch norm sees what it saw before."""
    opt = opt.replaced(batch_size=before["batch_size"], batch_size_per_gpu=None)
    return opt, None if opt.sync_bn else before["most_at_once"]


def plan_batching(opt: Options, images: int, ranks: int, fitting: int | None = None) -> Batching:
    """`fitting` is the most images that a rank has the memory for."""
    total = opt.batch_size_per_gpu * ranks if opt.batch_size_per_gpu else opt.batch_size
    per_rank = ceil_div(total, ranks)
    micro_batch = min(per_rank, ceil_div(images, ranks))
    if fitting:
        parts = ceil_div(micro_batch, fitting)
        micro_batch = ceil_div(micro_batch, parts)
    if not opt.evaluate_only:
        micro_batch = max(micro_batch, MIN_TRAINING_BATCH)
    effective = total * opt.batches_per_allreduce
    target_lr = opt.target_lr_per_256 * effective / 256 if opt.target_lr is None else opt.target_lr
    return Batching(
        total, per_rank, micro_batch, fitting or micro_batch, effective, _peak_rate(opt, effective), target_lr
    )


def _peak_rate(opt: Options, effective_batch: int) -> float:
    if opt.lr is not None:
        return opt.lr
    if "lr_per_256" in opt.given or any(name in opt.optimizer for name in SGD_FAMILY):
        return opt.lr_per_256 * effective_batch / 256
    return next((rate for name, rate in ADAPTIVE_RATES.items() if name in opt.optimizer), ADAPTIVE_RATE)
