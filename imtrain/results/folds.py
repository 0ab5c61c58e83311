"""The folds of a cross-validation: that they belong together, and their summary."""

import json
import logging
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from imtrain.config.options import PATH_FLAGS
from imtrain.results.checkpoint import Checkpoint, read_checkpoint
from imtrain.results.out_of_fold import join_folds
from imtrain.results.resume import changed_options, describe_changes
from imtrain.results.run_dir import DONE, LATEST, RESULT, RunDir, fold_name
from imtrain.results.scores import headline, score_table
from imtrain.system.errors import UserError
from imtrain.system.files import write_json

log = logging.getLogger("imtrain")

# Each job may have its own copy of the data. The images themselves are compared.
MAY_DIFFER = ("cv_id", "independent_training", "data_dir", "classes", *PATH_FLAGS)
ReadDone = Callable[[Path], dict[str, Any]]


def _other_folds(folder: RunDir, asked: Mapping[str, Any]) -> list[Path]:
    if not asked["num_cv_folds"] or folder.path.name != fold_name(asked["cv_id"]):
        return []
    return [folder.path.with_name(fold_name(fold)) for fold in range(asked["num_cv_folds"]) if fold != asked["cv_id"]]


def latest_other_fold(folder: RunDir, asked: Mapping[str, Any]) -> Checkpoint | None:
    """Its draw knows every image that the folds before it knew, so following it keeps the folds apart."""
    files = [fold / LATEST for fold in _other_folds(folder, asked) if (fold / LATEST).exists()]
    return read_checkpoint(max(files, key=lambda file: file.stat().st_mtime_ns)).outline() if files else None


def _refuse_other_options(first: Path, before: Mapping[str, Any], second: Path, now: Mapping[str, Any]) -> None:
    changes = {name: how for name, how in changed_options(before, now).items() if name not in MAY_DIFFER}
    if changes:
        raise UserError(
            f"{first} and {second.name} are folds of different experiments ({describe_changes(changes)}). "
            "Run all folds with the same options, or choose another --save_dir."
        )


def begin_fold(folder: RunDir, asked: Mapping[str, Any], read_done: ReadDone) -> None:
    """Refuse a new fold that does not fit the finished ones, before it trains."""
    if not folder.checkpoints():
        for other in _other_folds(folder, asked):
            if (other / DONE).exists():
                _refuse_other_options(other, read_done(other / DONE)["options"], folder.path, asked)


def _choices(options: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults that do not depend on the fold. Another release of imtrain may choose them otherwise."""
    return {
        "optimizer": options["optimizer"],
        "weight_decay": options["weight_decay"],
        "teacher_input_image_size": options["teacher_input_image_size"] or options["input_image_size"],
        "head_lr_scale above 1": options.get("head_lr_scale", 1) > 1,
    }


def check_same_choices(other_fold: Checkpoint, options: Mapping[str, Any]) -> None:
    """The same flags are not enough to make two folds one experiment. `options` are the resolved ones."""
    _refuse_other_options(
        Path(other_fold.file).parent, _choices(other_fold.options), Path(options["save_dir"]), _choices(options)
    )


def summarise_folds(top_dir: str, count: int, read_done: ReadDone) -> dict[str, Any]:
    """Of several jobs, the one that finds all folds finished writes the summary. The others get an empty one."""
    folds = [Path(top_dir, fold_name(fold)) for fold in range(count)]
    if not all((fold / DONE).exists() for fold in folds):
        return {}
    records = [read_done(fold / DONE) for fold in folds]
    for fold, record in zip(folds, records, strict=True):
        _refuse_other_options(folds[0], records[0]["options"], fold, record["options"])
    if len({record["experiment"] for record in records if "experiment" in record}) > 1:
        raise UserError(f"the folds in {top_dir} were drawn from different images. Train them anew in another folder.")
    results = [json.loads((fold / RESULT).read_bytes()) for fold in folds]
    # The last epoch's scores: each fold's best epoch is chosen by that fold, which flatters it.
    summary: dict[str, Any] = {}
    for name in score_table("map" in results[0]):
        scores = [result.get(name) for result in results]
        if None not in scores:
            summary |= {name: statistics.mean(scores), f"{name}_std": statistics.stdev(scores)}
    summary["folds"] = results
    write_json(Path(top_dir, RESULT), summary)
    names = [name for name in summary if f"{name}_std" in summary and (name != "top5" or summary[name] < 100)]
    if (name := headline(results[0])) in summary:
        log.info("%d folds: %s %.2f +- %.2f", count, name, summary[name], summary[f"{name}_std"])
    join_folds(Path(top_dir), folds, summary, names)
    log.info("To predict with all folds, give %s to imtrain.predict as its checkpoint.", top_dir)
    return summary
