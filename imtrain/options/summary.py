"""The lines with which a run says what it is about to do."""

import logging

from torch import nn

from imtrain.options.plan import Plan
from imtrain.system.hardware import device_name

log = logging.getLogger("imtrain")


def log_setting(plan: Plan) -> None:
    cluster = plan.cluster
    log.info("Device: %s, %s, %d loader workers", device_name(cluster.device), plan.precision.name, plan.workers)
    log.info("Back end: %s, %s", cluster.backend, "1 rank" if cluster.size == 1 else f"{cluster.size} ranks")
    log.info("Data: %s", plan.data.summary())


def log_training(plan: Plan, model: nn.Module) -> None:
    opt, batching = plan.opt, plan.batching
    weights = sum(weight.numel() for weight in model.parameters())
    log.info("Model: %s, %.2f M weights, %d px", opt.arch, weights / 1e6, opt.input_image_size)
    batch = f"effective batch {batching.effective_batch} ({batching.micro_batch} at a time on each rank)"
    log.info("Training: to epoch %d, %s, %s at a peak rate of %.4g", opt.epochs - 1, batch, opt.optimizer, opt.lr)
