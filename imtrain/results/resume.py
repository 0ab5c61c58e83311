"""What a resume may change, and what happens to a run that has finished."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from imtrain.data.readers.holdout import FoldAssignment
from imtrain.models.user_file import names_python_file, split_reference
from imtrain.results.checkpoint import Checkpoint, Description
from imtrain.results.run_dir import LATEST, RunDir
from imtrain.results.scores import headline
from imtrain.system.errors import UserError
from imtrain.system.files import with_lists

log = logging.getLogger("imtrain")

# These say how a run is carried out, and not which run it is.
INCIDENTAL = frozenset(
    "save_dir resume auto_resume save_freq print_freq checkpoint_format keep_checkpoints save_minutes dist_mode "
    "world_size rank gpu dist_timeout compile cache workers_per_gpu num_job_splits job_id run_seed top_dir "
    "wandb first_format asked_batch most_at_once".split()
)
# The saved state would not fit a run that changes one of these.
FIXED = (
    *("arch", "num_classes", "model_kwargs", "model_argv", "optimizer", "no_bn_wd_skip", "epoch_offset"),
    *("freeze", "layer_decay", "multi_label"),
    *("num_cv_folds", "cv_id", "val_fraction"),  # The model would be validated on images that it has trained on.
)
# These follow from the machine, the ranks, the data and the teacher, unless they are given.
WORKED_OUT = frozenset(
    "backend ranks images micro_batch effective_batch batch_size batch_size_per_gpu lr target_lr precision "
    "pixel_range teacher_input_image_size".split()
)


def essential(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in INCIDENTAL}


def _comparable(name: str, value: Any) -> Any:
    """A model file may have moved with its checkout, and a config file may give a tuple as a list."""
    if name.endswith("arch") and value and names_python_file(value):
        file, attribute = split_reference(value)
        return f"{file.name}:{attribute}"
    return with_lists(value)


def changed_options(before: Mapping[str, Any], now: Mapping[str, Any], given: Collection[str] = ()) -> dict[str, str]:
    """`old -> new` for each essential option that differs. One that an older release lacked counts if it is `given`."""
    return {
        name: f"{before.get(name)} -> {value}"
        for name, value in essential(now).items()
        if (name in before or name in given) and _comparable(name, before.get(name)) != _comparable(name, value)
    }


def describe_changes(changes: dict[str, str]) -> str:
    return ", ".join(f"{name} {how}" for name, how in changes.items())


def has_updates_left(progress: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    if options["early_stop"] and progress["epochs_without_gain"] >= options["early_stop"]:
        return False
    is_epoch_over = progress["position"] >= options["images"]["train"]
    return progress["epoch"] + is_epoch_over < options["epochs"]


def check_resume(checkpoint: Checkpoint, run: Description, given: Collection[str]) -> None:
    """Refuse the changes that the saved state cannot follow."""
    if checkpoint.classes != run.classes:
        differing = sorted(set(checkpoint.classes) ^ set(run.classes))[:5] or "their order"
        raise UserError(
            f"the data's classes differ from the checkpoint's in {differing}. "
            "To fine-tune, give it as --load_parameters_from, with a new --save_dir."
        )
    changes = changed_options({"multi_label": False} | checkpoint.options, run.options)
    for name in FIXED:
        if name in changes:
            raise UserError(f"a resume cannot change {name} ({changes[name]}). Put it back, or use a new --save_dir.")
    changes = changed_options(checkpoint.options, run.options, given)
    chosen = {name: how for name, how in changes.items() if name in given or name not in WORKED_OUT}
    if chosen and not has_updates_left(checkpoint.training["progress"], run.options):
        raise _would_relabel(checkpoint.file, chosen)


def _would_relabel(place: Path | str, changes: dict[str, str]) -> UserError:
    return UserError(
        f"{place} holds a finished run with other options ({describe_changes(changes)}), and nothing is left to train. "
        "Start a new run in another --save_dir, or continue this one with more --epochs (and --early_stop)."
    )


def report_changes(checkpoint: Checkpoint, run: Description) -> None:
    if changes := changed_options(checkpoint.options, run.options):
        log.warning("Changed since the checkpoint: %s", describe_changes(changes))


def done_record(
    result: dict[str, Any],
    epochs: int,
    asked: Mapping[str, Any],
    chosen: Mapping[str, Any],
    draw: FoldAssignment | None,
) -> dict[str, Any]:
    """What train.done holds. `asked` are the options as parsed, so that a rerun can compare them before any work.

    `chosen` are the values that the fine-tuning recipe has put in the place of defaults.
    """
    record = {"status": "finished", "epochs": epochs, **result, "options": essential(asked), "chosen": dict(chosen)}
    return record | {"experiment": draw.experiment} if draw else record


def earlier_result(
    done: dict[str, Any], asked: Mapping[str, Any], given: Collection[str], folder: RunDir
) -> dict[str, Any] | None:
    """The result, if this very run has ended before. None if there is training to do."""
    goes_back = folder.resumes_own_file and Path(str(folder.resume)).name != LATEST and not folder.auto_resume
    if goes_back:
        return None
    before = done["options"] | {name: value for name, value in done.get("chosen", {}).items() if name in given}
    if "recipe" in given:
        before.setdefault("recipe", "scratch")  # The only one that runs of format 1 had.
    if changes := changed_options(before, asked, given):
        if folder.auto_resume and done["epochs"] >= asked["epochs"]:
            raise _would_relabel(folder.path, changes)
        return None
    name = headline(done)
    log.info("%s is already finished, with a %s of %.2f.", folder.path, name, done.get(f"best_{name}", done[name]))
    return {
        name: value
        for name, value in done.items()
        if name not in ("status", "epochs", "options", "chosen", "experiment")
    }
