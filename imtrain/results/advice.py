"""What the log tells the user to do next."""

import logging
import shlex
import sys

import numpy as np

from imtrain.models.user_file import names_python_file
from imtrain.results.intervals import wilson_interval
from imtrain.results.run_dir import BEST, RunDir
from imtrain.results.scores import class_scores, format_score
from imtrain.results.validation import Validation
from imtrain.system.errors import some_of

log = logging.getLogger("imtrain")

HIGH_DATA_WAIT = 0.2
HIDDEN_GAP = 10  # Points by which top-1 may lie above the balanced score before it misleads.
WIDE_INTERVAL = 20


def after_epoch(
    row: dict[str, float], row_before: dict[str, float], expects_skips: bool, slow_rank: str | None
) -> None:
    """The rows are log.csv's. A dynamic loss scale expects to skip some updates."""
    if skipped := row["skipped_updates"] - row_before.get("skipped_updates", 0):
        level = logging.INFO if expects_skips else logging.WARNING
        log.log(level, "%d updates were skipped, as their loss or gradients were not finite.", skipped)
    if slow_rank:
        log.warning("%s", slow_rank)
    is_second_epoch = row_before.get("epoch") == 0  # The first one fills the cache.
    if row["data_wait"] > HIGH_DATA_WAIT and row["train_time"] > 2 and is_second_epoch:
        log.info("The device waits for data: give it more cores or memory, or use a pack (python -m imtrain.pack).")


def after_stop(place: str, top_dir: str, resumes_by_itself: bool) -> None:
    how = "" if resumes_by_itself else f" with --save_dir {shlex.quote(top_dir)} --auto_resume"
    log.warning("Stopped and saved at %s. To go on, run it again%s.", place, how)


def on_divergence(validation: Validation) -> str:
    return (
        f"outputs are not finite for {validation.non_finite:,} of the {validation.count:,} validation images, which "
        "count as wrong. Train with a lower learning rate (--lr), with --warmup, or with --precision fp32."
    )


def findings(validation: Validation, is_balanced: bool) -> list[str]:
    """What the headline score hides, and what to try. `is_balanced` is whether training gave classes equal weight."""
    if validation.non_finite:
        return [f"The model's {on_divergence(validation)}"]
    outputs, scores, classes = validation.outputs, validation.scores, validation.split.classes
    by_class = class_scores(outputs, len(classes))
    never = [classes[label] for label in np.flatnonzero((by_class.images > 0) & np.isnan(by_class.precision))]
    if validation.split.multi_label:
        remedy = "Lower predict's --threshold, or try more --epochs" + ("." if is_balanced else " or --class_weights.")
        return [f"These classes were never predicted: {some_of(never)}. {remedy}"] if never else []
    commonest = 100 * by_class.images.max() / validation.count
    low, high = wilson_interval(scores["top1"], validation.count)
    for_rare_classes = "Try --class_weights with --best_metric balanced_top1, or add images of the rare classes."
    if is_balanced:
        for_rare_classes = "Try more --epochs, or add images of the rare classes."

    found = []
    if never:
        found.append(f"These classes were never predicted: {some_of(never)}.")
    if scores["top1"] - scores["balanced_top1"] > HIDDEN_GAP:
        found.append(
            f"Top-1 is {scores['top1']:.1f} only because common classes count more. "
            f"With classes counted equally, it is {scores['balanced_top1']:.1f}."
        )
    if scores["top1"] <= commonest < 100:
        found.append(f"Always guessing the commonest class would score {commonest:.1f}, which is no worse.")
        found.append("Try --pretrained, more --epochs or a lower rate, and check the labels.")
    elif found:
        found.append(for_rare_classes)
    if high - low > WIDE_INTERVAL:
        found.append(
            f"On {validation.count} images, top-1 is known only to lie between {low:.0f} and {high:.0f}. "
            "For a surer score, add validation images or use --num_cv_folds 5."
        )
    return found


def after_training(folder: RunDir, arch: str, best: Validation, best_metric: str, best_epoch: int) -> None:
    command = [sys.executable, "-m", "imtrain.predict", str(folder / BEST), "IMAGES"]
    if names_python_file(arch):
        command += ["--arch", arch]
    score = format_score(best_metric, best.scores[best_metric])
    log.info("Best %s %s, in epoch %d. Next, try:", best_metric, score, best_epoch + 1)
    log.info("  %s", shlex.join(command))
