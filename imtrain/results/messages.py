"""Log messages about a run: its set-up, problems in an epoch, what its metrics hide, and what to do next."""

import logging
import shlex
import statistics
import sys

import numpy as np
from torch import nn

from imtrain.config.options import Options
from imtrain.data.pixel_range import describe_range
from imtrain.data.readers.holdout import conflicting_labels
from imtrain.data.readers.load import DataSplits
from imtrain.data.readers.split import SPLIT_LONG_NAMES
from imtrain.distributed.comm import ProcessGroup
from imtrain.distributed.launch import may_be_restarted
from imtrain.metrics import Metrics, class_metrics, format_metric, wilson_interval
from imtrain.models.user_file import is_model_file
from imtrain.results.evaluation import Evaluation, Results
from imtrain.results.run_dir import BEST, LEFT_OUT, LOG, RunDir
from imtrain.system.devices import device_name
from imtrain.system.errors import join_first_few
from imtrain.system.hardware import worker_count
from imtrain.system.sizes import Size
from imtrain.tasks import get_task

log = logging.getLogger("imtrain")

CONFLICTS_SHOWN = 5
HIGH_DATA_WAIT = 0.2
SLOW_RANK_RATIO, SLOW_RANK_SECONDS = 1.3, 1.0
MISLEADING_GAP = 10  # Points by which top-1 may exceed balanced top-1 before the log points that out.
WIDE_INTERVAL = 20
IMBALANCED = 2  # The ratio of the largest class to the smallest, from which on advice on rare classes applies.


def log_setup(opt: Options, data: DataSplits, comm: ProcessGroup) -> None:
    workers = worker_count(comm.node.cores, opt.workers_per_gpu)
    log.info("Device: %s, %s, %d loader workers", device_name(comm.device), opt.precision, workers)
    log.info("Back end: %s, %s", comm.backend, "1 rank" if comm.size == 1 else f"{comm.size} ranks")
    log.info("Data: %s", data.summary())
    for note in data.notes:
        log.info("%s", note)
    for split, images, reason in data.left_out:
        count = f"{len(images):,}"
        log.info("Left out: %s %s images. For each, %s (see %s).", count, SPLIT_LONG_NAMES[split], reason, LEFT_OUT)
    if opt.pixel_range:
        log.info("%s Use --pixel_range to change that.", describe_range(opt.pixel_range))
    if comm.is_main:
        conflicts = conflicting_labels([*data.splits.values(), *(each.images for each in data.left_out)])
        if conflicts:
            log.warning("Identical files have different labels in %d cases. %s lists them all.", len(conflicts), LOG)
        for number, files in enumerate(conflicts):
            log.log(logging.WARNING if number < CONFLICTS_SHOWN else logging.DEBUG, "  %s", " = ".join(files))


def _as_flags(opt: Options, names: tuple[str, ...]) -> str:
    words = []
    for name in names:
        value = getattr(opt, name)
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no_{name}")
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return " ".join(words)


def log_training_setup(opt: Options, model: nn.Module, teacher: str | None, comm: ProcessGroup) -> None:
    total = sum(param.numel() for param in model.parameters())
    frozen = sum(param.numel() for param in model.parameters() if not param.requires_grad)
    frozen_note = f" ({frozen / 1e6:.2f} M frozen)" if frozen else ""
    size = Size.of(opt.input_image_size)
    log.info("Model: %s, %.2f M parameters%s, %s px", opt.arch, total / 1e6, frozen_note, size)
    if teacher:
        log.info("Teacher: %s", teacher)
    if opt.chosen:
        purpose = "fine-tuning" if opt.recipe == "finetune" else f"{get_task(vars(opt)).name} training"
        log.info("Chosen for %s: %s", purpose, _as_flags(opt, opt.chosen))
    if may_be_restarted() and not opt.auto_resume and comm.is_main:
        log.warning("torchrun may restart this run, but it can only resume with --save_dir and --auto_resume.")
    count = opt.epochs - opt.start_epoch
    epochs = "1 epoch" if count == 1 else f"{count} epochs"
    batch = f"effective batch {opt.effective_batch} ({opt.micro_batch} at a time on each rank)"
    log.info("Training: %s, %s, %s with a peak learning rate of %.4g", epochs, batch, opt.optimizer, opt.lr)


def log_epoch_problems(row: Metrics, previous_row: Metrics, expects_skipped_updates: bool) -> None:
    """The rows are those of log.csv. Skipped updates are normal with a dynamic loss scale."""
    if skipped := row["skipped_updates"] - previous_row.get("skipped_updates", 0):
        level = logging.INFO if expects_skipped_updates else logging.WARNING
        log.log(level, "%d updates were skipped, because their loss or gradients were not finite.", skipped)
    is_second_epoch = previous_row.get("epoch") == 0  # The first epoch is slow, because it fills the cache.
    if row["data_wait"] > HIGH_DATA_WAIT and row["train_time"] > 2 and is_second_epoch:
        log.info("The device waits for data. Add CPU cores or memory, or use a pack (python -m imtrain.pack).")


def log_slow_rank(hosts: list[str], busy_seconds: list[float], data_seconds: list[float]) -> None:
    """Name the slowest rank if it keeps the others waiting. Each list has one value per rank."""
    rank = int(np.argmax(busy_seconds))
    slowest, usual = busy_seconds[rank], statistics.median(np.delete(busy_seconds, rank))
    if slowest >= SLOW_RANK_RATIO * usual and slowest - usual >= SLOW_RANK_SECONDS:
        log.warning(
            "Rank %d on %s slows the others down. It was busy for %.1f s, including %.1f s of waiting for data, "
            "and the others for %.1f s.",
            *(rank, hosts[rank], slowest, data_seconds[rank], usual),
        )


def log_stopped(opt: Options, position: str) -> None:
    how = "" if opt.auto_resume else f" with --save_dir {shlex.quote(opt.top_dir)} --auto_resume"
    log.warning("Stopped and saved at %s. To resume, run the command again%s.", position, how)


def log_finished(opt: Options, run_dir: RunDir, results: Results) -> None:
    command = [sys.executable, "-m", "imtrain.predict", str(run_dir / BEST), "IMAGES"]
    if is_model_file(opt.arch):
        command += ["--arch", opt.arch]
    value = format_metric(opt.best_metric, results.reported.metrics[opt.best_metric])
    log.info("Best %s %s, in epoch %d. To predict with it, run:", opt.best_metric, value, results.best_epoch + 1)
    log.info("  %s", shlex.join(command))


def divergence_message(evaluation: Evaluation) -> str:
    return (
        f"outputs are not finite for {evaluation.non_finite:,} of the {evaluation.count:,} validation images, which "
        "count as wrong. Train with a lower learning rate (--lr), with --warmup, or with --precision fp32."
    )


def diagnose(evaluation: Evaluation, opt: Options, data: DataSplits) -> list[str]:
    """Return sentences on what the main metric hides, and on what to try."""
    if evaluation.non_finite:
        return [f"The model's {divergence_message(evaluation)}"]
    metrics, classes = evaluation.metrics, evaluation.split.classes
    by_class = class_metrics(evaluation.outputs, len(classes))
    never = [classes[label] for label in np.flatnonzero((by_class.images > 0) & np.isnan(by_class.precision))]
    findings = [f"These classes were never predicted: {join_first_few(never)}."] if never else []
    is_rebalanced = opt.class_weights or opt.class_balanced
    if "top1" not in metrics:
        remedy = "Lower --threshold when predicting, or try more --epochs"
        return [*findings, f"{remedy}." if is_rebalanced else f"{remedy} or --class_weights."] if never else []

    top1, majority = metrics["top1"], 100 * by_class.images.max() / evaluation.count
    if top1 - metrics["balanced_top1"] > MISLEADING_GAP:
        findings.append(
            f"Top-1 is {top1:.1f} only because common classes count more. "
            f"With classes counted equally, it is {metrics['balanced_top1']:.1f}."
        )
    counts = data.splits.get("train", data.val).counts()
    if top1 <= majority < 100:
        findings.append(f"Always predicting the most common class would give {majority:.1f}, which is no worse.")
        findings.append("Try --pretrained, more --epochs or a lower learning rate, and check the labels.")
    elif findings and counts.max() < IMBALANCED * counts[counts > 0].min():
        findings.append("Try more --epochs, and check the labels of the weakest classes.")
    elif findings:
        remedy = "more --epochs" if is_rebalanced else "--class_weights with --best_metric balanced_top1"
        findings.append(f"Try {remedy}, or add images of the rare classes.")
    low, high = wilson_interval(top1, evaluation.count)
    if high - low > WIDE_INTERVAL:
        findings.append(
            f"With only {evaluation.count} images, the 95% confidence interval of top-1 is {low:.0f} to {high:.0f}. "
            "To narrow it, add validation images or use --num_cv_folds 5."
        )
    return findings
