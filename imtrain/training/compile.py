"""Faster kernels for training: cuDNN's search, the allocator, and torch.compile where it pays."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import torch
from torch import nn

from imtrain.data.loader import DataLoader
from imtrain.data.sampler import TrainingSampler
from imtrain.distributed.comm import ProcessGroup
from imtrain.system.settings import keeping_freed_memory

log = logging.getLogger("imtrain")

# Compiling takes half a minute or more and saves a few milliseconds a batch (docs/performance.md).
MIN_BATCHES_TO_PAY = 10_000


@dataclasses.dataclass(frozen=True)
class KernelFlags:
    compile: str
    deterministic: bool
    epochs: int
    start_epoch: int


def _should_compile(flags: KernelFlags, sampler: TrainingSampler, comm: ProcessGroup) -> bool:
    """`auto` keeps to the case that was measured to pay: a long run on one GPU."""
    if flags.compile != "auto":
        return flags.compile == "on"
    batches = (flags.epochs - flags.start_epoch) * len(sampler.labels) // sampler.batch_size
    is_one_gpu = comm.device.type == "cuda" and comm.size == 1
    return is_one_gpu and batches >= MIN_BATCHES_TO_PAY and not flags.deterministic


@contextlib.contextmanager
def tuned_kernels(
    flags: KernelFlags, objective: nn.Module, feed: DataLoader, sampler: TrainingSampler, comm: ProcessGroup
) -> Iterator[None]:
    torch.backends.cudnn.benchmark = not flags.deterministic
    with contextlib.ExitStack() as tuning:
        tuning.enter_context(keeping_freed_memory(comm.device))
        if _should_compile(flags, sampler, comm):
            log.info("Compiling the step, which makes the first one slow.")
            # A CUDA graph reuses the memory of its gradients, which accumulation and reduction hooks still need.
            accumulates = sampler.effective_batch > sampler.batch_size * sampler.ranks
            graphs = comm.device.type == "cuda" and comm.backend == "single" and not accumulates
            # In place, so that names in the state dict stay, and evaluation, with its odd batches, stays eager.
            objective.compile(dynamic=False, mode="reduce-overhead" if graphs else None)
            feed.normalizer.compile()
            tuning.enter_context(torch._dynamo.config.patch(suppress_errors=flags.compile == "auto"))
        yield
