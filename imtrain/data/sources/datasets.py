"""Make a run's training and validation splits out of what `--data_dir` holds."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.data.sources import archives, naming
from imtrain.data.sources.contents import with_contents
from imtrain.data.sources.data import Data
from imtrain.data.sources.dividing import draw_parts
from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.folders import has_open_order
from imtrain.data.sources.history import ALWAYS_TRAINED, Draw, History
from imtrain.data.sources.layouts import find_source
from imtrain.data.sources.separating import UNKNOWN_CLASS, LeftOut, separate
from imtrain.data.sources.source import Source
from imtrain.data.sources.split import Split
from imtrain.data.sources.split_names import split_of
from imtrain.system.errors import UserError

MAX_GIVEN_IMAGES = 200_000  # A given split with more is not read through before training.


@dataclasses.dataclass(frozen=True)
class DataFlags(SourceFlags):
    val_fraction: float = 0.1
    num_cv_folds: int | None = None
    cv_id: int | None = None
    num_classes: int | None = None
    evaluate_train: bool = False


class TrainedOn(NamedTuple):
    """What a checkpoint tells about its run."""

    data_dir: str | None
    classes: list[str]
    fold: int


def _checked_source(flags: DataFlags, past: History, only_scores: bool = False) -> Source:
    source = find_source(flags, only_scores)
    if source.val and "val_fraction" in flags.given and past.draw is None:
        raise UserError("--val_fraction has no effect, as the data has a validation split. Drop the flag.")
    return source


def _given(split: Split) -> Split:
    return with_contents(split) if len(split) <= MAX_GIVEN_IMAGES else split


def _draw(pool: Split, flags: DataFlags, past: History) -> tuple[Draw, np.ndarray]:
    """The draw, and a mask of this run's validation images."""
    if flags.num_cv_folds and flags.num_cv_folds > len(pool):
        raise UserError(f"{len(pool)} images cannot fill {flags.num_cv_folds} folds. Lower --num_cv_folds.")
    draw = draw_parts(pool, flags.num_cv_folds, flags.val_fraction, past)
    parts = draw.parts[: len(pool)]
    is_val = parts == (flags.cv_id or 0)
    filled = len(np.unique(parts[parts != ALWAYS_TRAINED]))
    if not is_val.any() or (past.draw is None and filled < (flags.num_cv_folds or 1)):
        if past.has_seen(pool).any():
            raise _nothing_honest(pool)
        if flags.num_cv_folds:
            raise UserError(f"{pool.root} has too few different images or groups for the folds. Lower --num_cv_folds.")
        raise UserError(f"no class in {pool.root} has an image or a group to spare for validation. Add images.")
    return draw, is_val


def _nothing_honest(split: Split) -> UserError:
    return UserError(
        f"{split.root} has too few images that the weights or their teacher have not been trained on, so no honest "
        "score is left. Give new images, or other weights. For a score on seen images, use --evaluate_only "
        "--evaluate_train."
    )


def _keeps_its_hold_out(pool: Split, past: History) -> bool:
    """A resumed run does, also if the data has been given a validation split since."""
    return past.draw is not None and (past.draw.parts_of(with_contents(pool).digests, ALWAYS_TRAINED) == 0).any().item()


def training_data(flags: DataFlags, past: History) -> Data:
    """`past` is what the starting weights and the teacher have seen, and the draw of a run that is resumed."""
    source = _checked_source(flags, past)
    if source.train is None:
        raise UserError(
            "the data has no training split. Name it with --train_dir or --train_list, or use --evaluate_only."
        )
    whole = naming.as_flagged(source.read_all(), flags)
    pool, draw = naming.with_final_classes(whole["train"], flags), None
    if source.val is None or flags.num_cv_folds or _keeps_its_hold_out(pool, past):
        pool = with_contents(pool)
        # Images that are test images too are not held out, as those would have a part in choosing best.pth.
        tests = [_given(whole[name]) for name in ("test", "val") if name in whole][:1]
        draw, is_val = _draw(pool, flags, past.joined(History(t.digests) for t in tests if t.contents is not None))
        splits, others = {"train": pool.subset(~is_val), "val": pool.subset(is_val)}, ["test", "val"]
    else:
        val = _given(whole["val"]).relabel(pool.classes, "the training split")
        splits, others = {"train": _given(pool), "val": val}, ["test"]
        if flags.group_column and val.stored_groups is None:
            raise UserError(f"{val.root} has no groups for --group_column. Give a --val_list with that column.")
    beside = [whole[name] for name in others if name in whole]
    splits |= dict(zip(("test", "spare"), map(_given, beside), strict=False))

    kept, left_out = separate(splits, past)
    if not len(kept["val"]):
        raise _nothing_honest(splits["val"])
    if not len(kept["train"]):
        raise UserError(
            "every training image is a validation or test image too, or in a group with one. Check the data."
        )
    kept.pop("spare", None)
    if "test" in kept:
        test = kept.pop("test")
        is_known = test.has_class_in(pool.classes)
        if not is_known.all():
            left_out.append(LeftOut("test", test.subset(~is_known), UNKNOWN_CLASS))
        if is_known.any():
            kept["test"] = test.subset(is_known).relabel(pool.classes, "the training split")
    return Data(
        splits=kept,
        history=History.of_training_on(kept["train"], draw).joined([past]),
        left_out=[each for each in left_out if each.split != "spare"],
        is_drawn=draw is not None,
        has_16_bit_scale=source.has_16_bit_scale,
        notes=source.notes(list(whole.values())),
        has_open_order=has_open_order(pool) and not flags.classes,
    )


def _labelled_for_weights(split: Split, is_val: bool, source: Source, flags: DataFlags, run: TrainedOn | None) -> Split:
    if run:
        return split.relabel(run.classes, "the checkpoint")
    if flags.classes:
        return split.relabel(naming.read_classes(flags.classes), flags.classes)
    if flags.dataset == "imagenet":
        return split.relabel(naming.imagenet_classes(split), "ImageNet")
    are_outputs = flags.num_classes and all(name.isdigit() for name in split.classes)
    if split.declares_classes or (are_outputs and split.kind.startswith(archives.KIND)):
        is_val = False  # Reading all the training shards would tell no more.
    if is_val and source.train_classes:
        split = split.relabel(source.train_classes, "the training split")
    elif is_val and source.train:
        return split.relabel(naming.with_final_classes(source.train(), flags).classes, "the training split")
    elif flags.num_classes and are_outputs:
        return split.relabel([str(label) for label in range(flags.num_classes)], f"--num_classes {flags.num_classes}")
    if has_open_order(split):
        raise naming.open_order(split.classes, "the weights'")
    return split


def _names_training_folder(flags: DataFlags, past: History, run: TrainedOn | None) -> bool:
    """Whether --data_dir is the train/ of a run that had a validation split beside it."""
    if run is None or past.draw is not None or flags.data_dir is None:
        return False
    return split_of(Path(flags.data_dir).name) == "train" and str(Path(flags.data_dir).parent) == run.data_dir


def evaluation_data(flags: DataFlags, past: History, run: TrainedOn | None) -> Data:
    """The images to score, labelled as the weights expect, less those that the weights have seen."""
    source = _checked_source(flags, past, only_scores=True)
    scores_training = flags.evaluate_train or _names_training_folder(flags, past, run)
    asks_for_part = "val_fraction" in flags.given or "cv_id" in flags.given
    has_own_part = (
        run is not None and run.data_dir == flags.data_dir and not flags.names("val") and past.draw is not None
    )
    wants_pool = scores_training or asks_for_part or has_own_part or source.val is None
    read = source.train if source.train and wants_pool else source.val
    if read is None:
        raise UserError(f"there are no labelled images in {flags.data_dir}. Give --val_dir or --val_list.")
    whole = {"val": read()} | ({"test": source.test()} if source.test and flags.names("test") else {})
    whole = naming.as_flagged(whole, flags)
    split, test, notes = whole["val"], whole.get("test"), source.notes(list(whole.values()))
    if len(past.seen) or asks_for_part:
        split = with_contents(split)
    split = _labelled_for_weights(split, read is source.val, source, flags, run)

    if scores_training:
        is_seen = past.has_seen(split)
        if read is source.val and not is_seen.any():
            raise UserError(f"{flags.data_dir} has no training split. Drop --evaluate_train, or check --data_dir.")
        return Data({"val": split.subset(is_seen) if is_seen.any() else split}, past, scores_training=True, notes=notes)

    is_chosen = np.ones(len(split), bool)
    if read is source.train and asks_for_part:
        is_same_draw = past.draw and (past.draw.folds, past.draw.fraction) == (flags.num_cv_folds, flags.val_fraction)
        _, is_chosen = _draw(split, flags, past if is_same_draw else dataclasses.replace(past, draw=None))
    elif run and past.draw:  # The run's own validation images, and any that are new.
        is_chosen = past.draw.parts_of(split.digests, run.fold) == run.fold
    # With the rest beside them, a new image of a group that has been trained on is known as such.
    splits = {"val": split.subset(is_chosen), "rest": split.subset(~is_chosen)}
    if test:
        splits["test"] = _given(test).relabel(split.classes, "the model")
    kept, left_out = separate(splits, past)
    if not len(kept["val"]):
        raise _nothing_honest(split)
    left_out = [each for each in left_out if each.split != "rest"]
    scored = {name: each for name, each in kept.items() if name != "rest" and len(each)}
    return Data(scored, past, left_out, is_drawn=not is_chosen.all(), notes=notes)
