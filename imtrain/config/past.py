"""Gather what the files that a run starts from have seen, and how the run's images were divided before."""

import dataclasses
import logging

import numpy as np

from imtrain.config.options import Options, data_options
from imtrain.config.start import Start
from imtrain.data.readers import builtin
from imtrain.data.readers.holdout import DataHistory, FoldAssignment
from imtrain.data.readers.load import DataSplits
from imtrain.data.readers.old_history import recover_history
from imtrain.results.checkpoint import Checkpoint
from imtrain.system.errors import UserError

log = logging.getLogger("imtrain")


def _history_of(checkpoint: Checkpoint, flags: Options, is_continued: bool) -> DataHistory:
    if checkpoint.history is not None:
        return checkpoint.history
    trained = Options(data_options().__dict__ | checkpoint.options)
    is_in_place = (trained.dataset, trained.data_dir) == (flags.dataset, flags.data_dir)
    places = [flags] if checkpoint.names_hash or is_continued else []
    if is_in_place or trained.dataset not in builtin.TORCHVISION_CLASSES:  # Nothing is downloaded for this.
        places = [trained, *places]
    if history := recover_history(trained, checkpoint.names_hash, places):
        return history
    if checkpoint.names_hash and (is_continued or is_in_place):
        raise UserError(
            f"{checkpoint.file} has format 1, which knows its hold-out only by the names of all the files, and those "
            "have changed. Put the files back as they were for one resume, or use other data."
        )
    log.warning(
        "%s has format 1 and its data is gone, so images that it has seen cannot be told apart.", checkpoint.file
    )
    return DataHistory()


def past_of(start: Start, flags: Options, evaluates: bool) -> DataHistory:
    """Its draw is that of the run which is resumed or evaluated, and of that run's other folds."""
    own = (start.export and start.export.history) or DataHistory()
    if start.checkpoint:
        own = _history_of(start.checkpoint, flags, start.resumes)
    draw = own.draw if start.resumes or evaluates else None
    if start.other_fold:
        theirs = _history_of(start.other_fold, flags, True).draw
        if theirs is None or theirs.folds != flags.num_cv_folds:
            raise UserError(f"{start.other_fold.file} is not one of {flags.num_cv_folds} folds. Use a new --save_dir.")
        draw = draw.extended_by(theirs) if draw else theirs

    others = []
    if start.best and start.best.history:  # It may be from later than the checkpoint that is resumed.
        others.append(start.best.history)
    if start.teacher and start.teacher.checkpoint:
        others.append(_history_of(start.teacher.checkpoint, flags, False))
    elif start.teacher and start.teacher.export and start.teacher.export.history:
        others.append(start.teacher.export.history)
    return dataclasses.replace(own.joined(others), draw=draw)


def check_same_images(data: DataSplits, other_folds: FoldAssignment, file: str) -> None:
    """Folds that most images are new to are not folds of this data."""
    digests = np.concatenate([data.train.digests, data.val.digests])
    if np.isin(digests, other_folds.digests).mean() < 0.5:
        raise UserError(f"{file} is a fold of a different experiment, on other images. Use a new --save_dir.")
