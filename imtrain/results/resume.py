"""Which options a resumed run may change, and train.done, which marks a run as finished."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from imtrain.config.options import Options
from imtrain.data.readers.holdout import DataHistory
from imtrain.migrations import migrate_done_record
from imtrain.models.user_file import is_model_file, split_reference
from imtrain.results.checkpoint import Checkpoint, Metadata
from imtrain.results.run_dir import DONE, LATEST, RunDir
from imtrain.system.errors import UserError
from imtrain.system.files import load_pyobj, save_pyobj, with_lists
from imtrain.tasks import task_of_result

log = logging.getLogger("imtrain")

# These affect how a run is carried out, but not what it computes.
INCIDENTAL_OPTIONS = frozenset(
    "save_dir resume auto_resume save_freq print_freq checkpoint_format keep_checkpoints save_minutes dist_mode "
    "world_size rank gpu dist_timeout compile cache workers_per_gpu num_job_splits job_id run_seed top_dir "
    "wandb asked_batch most_at_once".split()
)
# The saved state would not fit a run that changes one of these.
FIXED_OPTIONS = (
    *("arch", "num_classes", "model_kwargs", "model_argv", "optimizer", "no_bn_wd_skip", "epoch_offset"),
    *("freeze", "layer_decay", "multi_label"),
    *("num_cv_folds", "cv_id", "val_fraction"),  # The model would be validated on images that it was trained on.
)
# Unless they are given, these follow from the machine, the ranks, the data and the teacher.
DERIVED_OPTIONS = frozenset(
    "backend ranks images micro_batch effective_batch batch_size batch_size_per_gpu lr target_lr precision "
    "pixel_range teacher_input_image_size".split()
)


def _essential(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in INCIDENTAL_OPTIONS}


def _comparable(name: str, value: Any) -> Any:
    """A model file may have moved with its checkout, and a config file may give a tuple as a list."""
    if name.endswith("arch") and value and is_model_file(value):
        file, attribute = split_reference(value)
        return f"{file.name}:{attribute}"
    return with_lists(value)


def changed_options(before: Mapping[str, Any], now: Mapping[str, Any], given: Collection[str] = ()) -> dict[str, str]:
    """Map each changed option to `old -> new`. An option that `before` lacks counts only if it is `given`."""
    return {
        name: f"{before.get(name)} -> {value}"
        for name, value in _essential(now).items()
        if (name in before or name in given) and _comparable(name, before.get(name)) != _comparable(name, value)
    }


def format_changes(changes: dict[str, str]) -> str:
    return ", ".join(f"{name} {how}" for name, how in changes.items())


def log_changed_options(checkpoint: Checkpoint, run: Metadata) -> None:
    if changes := changed_options(checkpoint.options, run.options):
        log.warning("Changed since the checkpoint: %s", format_changes(changes))


def _has_updates_left(progress: Mapping[str, Any], opt: Options) -> bool:
    if opt.early_stop and progress["epochs_without_gain"] >= opt.early_stop:
        return False
    is_epoch_over = progress["position"] >= opt.images["train"]
    return progress["epoch"] + is_epoch_over < opt.epochs


def _finished_with_other_options(path: Path | str, changes: dict[str, str]) -> UserError:
    return UserError(
        f"{path} holds a finished run with other options ({format_changes(changes)}), and nothing is left to train. "
        "Start a new run in another --save_dir, or raise --epochs, and also --early_stop if it stopped early."
    )


def check_resume(checkpoint: Checkpoint, opt: Options, classes: list[str], given: Collection[str]) -> None:
    """Reject changes that the saved state cannot follow."""
    if checkpoint.classes != classes:
        differing = sorted(set(checkpoint.classes) ^ set(classes))[:5] or "their order"
        raise UserError(
            f"the data's classes differ from the checkpoint's in {differing}. "
            "To fine-tune, pass the checkpoint as --load_parameters_from, with a new --save_dir."
        )
    changes = changed_options(checkpoint.options, vars(opt))
    for name in FIXED_OPTIONS:
        if name in changes:
            raise UserError(
                f"a resumed run cannot change {name} ({changes[name]}). Use the original value, or a new --save_dir."
            )
    changes = changed_options(checkpoint.options, vars(opt), given)
    requested = {name: how for name, how in changes.items() if name in given or name not in DERIVED_OPTIONS}
    if requested and not _has_updates_left(checkpoint.training["progress"], opt):
        raise _finished_with_other_options(checkpoint.file, requested)


def write_done_record(
    run_dir: RunDir, result: dict[str, Any], epochs: int, args: Options, opt: Options, history: DataHistory
) -> None:
    """It stores the options as parsed, so that running the command again can compare them before any work."""
    chosen = {name: getattr(opt, name) for name in opt.chosen}
    record = {"status": "finished", "epochs": epochs, **result, "options": _essential(vars(args)), "chosen": chosen}
    if history.assignment:
        record["experiment"] = history.assignment.experiment
    save_pyobj(run_dir / DONE, record)


def read_done_record(folder: Path) -> dict[str, Any]:
    return migrate_done_record(load_pyobj(folder / DONE))


def finished_result(run_dir: RunDir, args: Options) -> dict[str, Any] | None:
    """Return the stored result if this same run has already finished, or None if there is training to do."""
    if not (run_dir / DONE).exists():
        return None
    done = read_done_record(run_dir.path)
    if run_dir.resumes_own_file and Path(args.resume).name != LATEST and not args.auto_resume:
        return None  # The user is going back to an earlier checkpoint.
    before = done["options"] | {name: value for name, value in done["chosen"].items() if name in args.given}
    if changes := changed_options(before, vars(args), args.given):
        if args.auto_resume and done["epochs"] >= args.epochs:
            raise _finished_with_other_options(run_dir.path, changes)
        return None
    name = task_of_result(done).main_metric
    log.info("%s is already finished, with a %s of %.2f.", run_dir.path, name, done.get(f"best_{name}", done[name]))
    return {key: x for key, x in done.items() if key not in ("status", "epochs", "options", "chosen", "experiment")}
