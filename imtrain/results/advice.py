"""What the log tells the user to do next."""

import logging
import shlex
import sys
from typing import Any

from imtrain.models.model_files import names_python_file
from imtrain.results.run_folder import BEST, RunFolder

log = logging.getLogger("imtrain")

HIGH_DATA_WAIT = 0.2


def after_epoch(row: dict[str, float], row_before: dict[str, float], expects_skips: bool) -> None:
    """The rows are log.csv's. A dynamic loss scale expects to skip some updates."""
    if skipped := row["skipped_updates"] - row_before.get("skipped_updates", 0):
        level = logging.INFO if expects_skips else logging.WARNING
        log.log(level, "%d updates were skipped, as their loss or gradients were not finite.", skipped)
    if row["data_wait"] > HIGH_DATA_WAIT and row["train_time"] > 2 and row_before.get("epoch", 0) == 0:
        log.info("The device waits for data: raise --workers_per_gpu, or train from a pack (python -m imtrain.pack).")


def after_stop(place: str, top_dir: str, resumes_by_itself: bool) -> None:
    how = "" if resumes_by_itself else f" with --save_dir {shlex.quote(top_dir)} --auto_resume"
    log.warning("Stopped and saved at %s. To go on, run it again%s.", place, how)


def after_training(folder: RunFolder, arch: str, result: dict[str, Any]) -> None:
    command = [sys.executable, "-m", "imtrain.predict", str(folder / BEST), "IMAGES"]
    if names_python_file(arch):
        command += ["--arch", arch]
    log.info("Best top1 %.2f, in epoch %d. Next, try:", result["best_top1"], result["best_epoch"])
    log.info("  %s", shlex.join(command))
