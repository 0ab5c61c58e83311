"""Everything that knows about older stored formats. Files are converted when they are loaded, and never on disk."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from imtrain.config.options import DATA_DEFAULTS
from imtrain.data.decode import TILED_MAGIC
from imtrain.data.readers.holdout import ALWAYS_TRAINED, DataHistory, FoldAssignment
from imtrain.data.readers.split import Split, normal_name
from imtrain.metrics import format_log


def migrate_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's content in the current format."""
    if content["format_version"] == 1:
        content = _checkpoint_from_version_1(content)
    options = {name: value for name, value in content["options"].items() if name != "first_format"}
    return content | {"options": options}


def _checkpoint_from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    training = dict(content["training"])
    projections = training.pop("projections")
    training["objective"] = {f"distillation.projections.{name}": value for name, value in projections.items()}
    progress = training["progress"] = dict(training["progress"])
    best_top1 = progress.pop("best_top1")
    progress["best_scores"] = {"top1": best_top1} if best_top1 >= 0 else {}
    updater = training["updater"] = dict(training["updater"])
    updater["failures_in_a_row"], updater["skipped_updates"] = updater.pop("failures")
    training["logger"] = {"table": format_log(training["logger"]["rows"])}
    training["unreadable"] = {}  # Such files are reported again if they fail again.

    options = content["options"]
    # A run that started from weights counts as fine-tuning, so that a resume keeps its stored hyperparameters.
    recipe = "finetune" if options["pretrained"] or options["load_parameters_from"] else "scratch"
    return content | {
        "training": training,
        "options": DATA_DEFAULTS | {"recipe": recipe} | options,
        "history": None,  # `recover_history` rebuilds it from the data.
        "names_hash": content["held_out_of"],
        "has_16_bit_scale": True,
    }


def recover_history(options: dict[str, Any], pool: Split, names_hash: str) -> DataHistory:
    """Rebuild the hold-out or folds of a format 1 run, which assigned them class by class from a hash of each path."""
    folds, fraction = options["num_cv_folds"], options["val_fraction"]
    hashes = b"".join(hashlib.blake2b(os.fsencode(normal_name(name)), digest_size=8).digest() for name in pool.names)
    order, counts = np.lexsort((np.frombuffer(hashes, ">u8"), pool.labels)), pool.counts()
    assigned = np.empty(len(pool), np.int32)
    if folds:
        assigned[order] = np.arange(len(pool)) % folds
    else:
        quota = np.minimum(np.maximum(1, np.rint(counts * fraction)), counts - 1)
        rank_in_class = np.arange(len(pool)) - np.repeat(np.cumsum(counts) - counts, counts)
        assigned[order] = np.where(rank_in_class < quota[pool.labels[order]], 0, ALWAYS_TRAINED)
    assignment = FoldAssignment(pool.digests, assigned, folds, fraction, names_hash)
    return DataHistory.from_training_split(pool.subset(assigned != (options["cv_id"] or 0)), assignment)


def migrate_pack_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Update a pack manifest of format 1 in place. Such a pack reduced deep training images with 65535 as white."""
    for info in manifest["splits"].values():
        info |= {"index_checksum": None, "declares_classes": False}
    if "train" in manifest["splits"]:
        with open(folder / manifest["splits"]["train"]["shards"][0], "rb") as shard:
            manifest["has_16_bit_scale"] = shard.read(len(TILED_MAGIC)) == TILED_MAGIC


def migrate_done_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of train.done in the current format. Release 0.1.0 had only the `scratch` recipe."""
    return record if "chosen" in record else record | {"chosen": {"recipe": "scratch"}}
