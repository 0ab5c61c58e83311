"""The lines with which a run says what it is about to do."""

import logging

from imtrain.config.plan import Plan
from imtrain.config.recipes import as_flags
from imtrain.data.pixel_range import describe_range
from imtrain.data.readers.holdout import conflicting_labels
from imtrain.data.readers.split import SPLIT_WORDS
from imtrain.distributed.launch import may_be_restarted
from imtrain.results.run_dir import LEFT_OUT, LOG
from imtrain.system.devices import device_name
from imtrain.training.objective import Objective

log = logging.getLogger("imtrain")

CONFLICTS_SHOWN = 5


def log_setting(plan: Plan) -> None:
    comm = plan.comm
    log.info("Device: %s, %s, %d loader workers", device_name(comm.device), plan.precision.name, plan.workers)
    log.info("Back end: %s, %s", comm.backend, "1 rank" if comm.size == 1 else f"{comm.size} ranks")
    log.info("Data: %s", plan.data.summary())
    for note in plan.data.notes:
        log.info("%s", note)
    for split, images, reason in plan.data.left_out:
        log.info(
            "Left out: %s %s images. For each, %s (see %s).", f"{len(images):,}", SPLIT_WORDS[split], reason, LEFT_OUT
        )
    if plan.preprocessing.pixel_range:
        log.info("%s --pixel_range sets that.", describe_range(plan.preprocessing.pixel_range))
    if comm.is_main:
        _name_conflicts(plan)


def _name_conflicts(plan: Plan) -> None:
    conflicts = conflicting_labels([*plan.data.splits.values(), *(each.images for each in plan.data.left_out)])
    if conflicts:
        log.warning("Identical files have different labels, in %d cases. %s has them all.", len(conflicts), LOG)
    for number, files in enumerate(conflicts):
        log.log(logging.WARNING if number < CONFLICTS_SHOWN else logging.DEBUG, "  %s", " = ".join(files))


def log_training(plan: Plan, objective: Objective) -> None:
    opt, batching, model = plan.opt, plan.batching, objective.model
    weights = sum(weight.numel() for weight in model.parameters())
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    of_them = f" ({frozen / 1e6:.2f} M frozen)" if frozen else ""
    log.info("Model: %s, %.2f M weights%s, %s px", opt.arch, weights / 1e6, of_them, plan.preprocessing.size)
    if objective.distillation:
        log.info("Teacher: %s", objective.distillation.teacher.describe())
    if plan.chosen:
        purpose = "fine-tuning" if opt.recipe == "finetune" else "several labels"
        log.info("Chosen for %s: %s", purpose, as_flags(plan.chosen_values()))
    if may_be_restarted() and not opt.auto_resume and plan.comm.is_main:
        log.warning("torchrun may restart this run, which can then go on only with --save_dir and --auto_resume.")
    count = opt.epochs - opt.start_epoch
    epochs = "1 epoch" if count == 1 else f"{count} epochs"
    batch = f"effective batch {batching.effective_batch} ({batching.micro_batch} at a time on each rank)"
    log.info("Training: %s, %s, %s at a peak rate of %.4g", epochs, batch, opt.optimizer, opt.lr)
