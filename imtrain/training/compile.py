"""Decide whether to use torch.compile, and compile the parts of the training step."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import nn

from imtrain.config.options import Options
from imtrain.data.loader import DataLoader
from imtrain.data.mixup import Mixup

log = logging.getLogger("imtrain")

# Compiling takes half a minute or more, and saves a few milliseconds per batch (docs/performance.md).
MIN_BATCHES_TO_COMPILE = 10_000


def _should_compile(opt: Options, device: torch.device) -> bool:
    """`auto` compiles only where that was measured to be worthwhile: in a long run on one GPU."""
    if opt.compile != "auto":
        return opt.compile == "on"
    batches = (opt.epochs - opt.start_epoch) * opt.images["train"] // opt.micro_batch
    return device.type == "cuda" and opt.ranks == 1 and batches >= MIN_BATCHES_TO_COMPILE and not opt.deterministic


@contextlib.contextmanager
def maybe_compile(
    opt: Options, model: nn.Module, teacher: nn.Module | None, mixup: Mixup, loader: DataLoader
) -> Iterator[None]:
    """Compile in place, so that state dicts keep their keys. Evaluation, whose batch sizes vary, stays eager."""
    device = loader.comm.device
    if not _should_compile(opt, device):
        yield
        return
    log.info("Compiling the model, so the first step will be slow.")
    # A CUDA graph reuses the memory of its gradients, which gradient accumulation and DDP's hooks still need.
    accumulates = opt.effective_batch > opt.micro_batch * opt.ranks
    use_cuda_graphs = device.type == "cuda" and opt.backend == "single" and not accumulates
    model.compile(dynamic=False, mode="reduce-overhead" if use_cuda_graphs else None)
    if teacher:
        teacher.compile(dynamic=False)  # The student's CUDA graph would overwrite the outputs of a teacher's graph.
    mixup.compile()
    loader.train_normalizer.compile()
    with torch._dynamo.config.patch(suppress_errors=opt.compile == "auto"):
        yield
