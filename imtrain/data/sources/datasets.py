"""Make a run's training and validation splits out of what `--data_dir` holds."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.data.sources.contents import with_contents
from imtrain.data.sources.data import Data
from imtrain.data.sources.dividing import draw_parts
from imtrain.data.sources.folders import subfolders
from imtrain.data.sources.history import ALWAYS_TRAINED, Draw, History
from imtrain.data.sources.layouts import TRAIN_NAMES, Source, find_source
from imtrain.data.sources.separating import LeftOut, separate
from imtrain.data.sources.split import Split, normal_name, sorted_classes
from imtrain.system.errors import UserError, some_of

log = logging.getLogger("imtrain")

MAX_GIVEN_IMAGES = 200_000  # A given split with more is not read through before training.


@dataclasses.dataclass(frozen=True)
class DataFlags:
    dataset: str
    data_dir: str | None
    train_list: str | None
    val_list: str | None
    val_fraction: float
    num_cv_folds: int | None
    cv_id: int | None
    num_classes: int | None
    group_column: str | None = None
    evaluate_train: bool = False
    given: tuple[str, ...] = ()
    """The flags that the user set."""


class TrainedOn(NamedTuple):
    """What a checkpoint tells about its run."""

    data_dir: str | None
    classes: list[str]
    fold: int


def source_of(flags: DataFlags) -> Source:
    return find_source(flags.dataset, flags.data_dir, flags.train_list, flags.val_list, flags.group_column)


def _checked_source(flags: DataFlags, past: History) -> Source:
    source = source_of(flags)
    if source.val and "val_fraction" in flags.given and past.draw is None:
        raise UserError("--val_fraction has no effect, as the data has a validation split. Drop the flag.")
    return source


def _imagenet_classes(split: Split) -> list[str]:
    from timm.data import ImageNetInfo

    if all(map(str.isdigit, split.classes)):
        return [str(index) for index in range(1000)]
    return list(ImageNetInfo("imagenet-1k").label_names())


def _given(split: Split) -> Split:
    return with_contents(split) if len(split) <= MAX_GIVEN_IMAGES else split


def _with_final_classes(train: Split, dataset: str) -> Split:
    classes = train.occupied_classes()
    if dataset == "imagenet":
        classes = _imagenet_classes(train)
    elif empty := sorted(set(train.classes) - set(classes)):
        log.warning("These folders in %s hold no images and are not classes: %s", train.root, some_of(empty, 10))
    if len(classes) < 2:
        raise UserError(f"{train.root} has only the class {classes[0]!r}. Point --data_dir at two or more classes.")
    return train.relabel(classes, "ImageNet")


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
        raise UserError(f"{flags.data_dir} has no train/ folder. Add one, give --train_list, or use --evaluate_only.")
    pool, draw = _with_final_classes(source.train(), flags.dataset), None
    if source.val is None or flags.num_cv_folds or _keeps_its_hold_out(pool, past):
        pool = with_contents(pool)
        draw, is_val = _draw(pool, flags, past)
        splits, others = {"train": pool.subset(~is_val), "val": pool.subset(is_val)}, [source.test, source.val]
    else:
        val = _given(source.val()).relabel(pool.classes, "the training split")
        splits, others = {"train": _given(pool), "val": val}, [source.test]
        if flags.group_column and val.stored_groups is None:
            raise UserError(f"{val.root} has no groups for --group_column. Give a --val_list with that column.")
    beside = [split for read in others if read and len(split := read())]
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
            left_out.append(LeftOut("test", test.subset(~is_known), "its class is not one of the training split's"))
        if is_known.any():
            kept["test"] = test.subset(is_known).relabel(pool.classes, "the training split")
    return Data(
        splits=kept,
        history=History.of_training_on(kept["train"], draw).joined([past]),
        left_out=[each for each in left_out if each.split != "spare"],
        is_drawn=draw is not None,
        has_16_bit_scale=source.has_16_bit_scale,
    )


def _labelled_for_weights(split: Split, is_val: bool, source: Source, flags: DataFlags, run: TrainedOn | None) -> Split:
    if run:
        return split.relabel(run.classes, "the checkpoint")
    if flags.dataset == "imagenet":
        return split.relabel(_imagenet_classes(split), "ImageNet")
    if is_val and source.train_folder:  # The folders' names tell the classes, without a scan of their images.
        return split.relabel(sorted_classes(map(normal_name, subfolders(source.train_folder))), "the training split")
    if is_val and source.train:
        return split.relabel(source.train().occupied_classes(), "the training split")
    if flags.num_classes and all(name.isdigit() for name in split.classes):
        return split.relabel([str(label) for label in range(flags.num_classes)], f"--num_classes {flags.num_classes}")
    return split


def _names_training_folder(flags: DataFlags, past: History, run: TrainedOn | None) -> bool:
    """Whether --data_dir is the train/ of a run that had a validation split beside it."""
    if run is None or past.draw is not None or flags.data_dir is None:
        return False
    return Path(flags.data_dir).name.lower() in TRAIN_NAMES and str(Path(flags.data_dir).parent) == run.data_dir


def evaluation_data(flags: DataFlags, past: History, run: TrainedOn | None) -> Data:
    """The images to score, labelled as the weights expect, less those that the weights have seen."""
    source = _checked_source(flags, past)
    scores_training = flags.evaluate_train or _names_training_folder(flags, past, run)
    asks_for_part = "val_fraction" in flags.given or "cv_id" in flags.given
    has_own_part = run is not None and run.data_dir == flags.data_dir and not flags.val_list and past.draw is not None
    wants_pool = scores_training or asks_for_part or has_own_part or source.val is None
    read = source.train if source.train and wants_pool else source.val
    assert read is not None
    split = read()
    if len(past.seen) or asks_for_part:
        split = with_contents(split)
    split = _labelled_for_weights(split, read is source.val, source, flags, run)

    if scores_training:
        is_seen = past.has_seen(split)
        if read is source.val and not is_seen.any():
            raise UserError(f"{flags.data_dir} has no training split. Drop --evaluate_train, or check --data_dir.")
        return Data({"val": split.subset(is_seen) if is_seen.any() else split}, past, scores_training=True)

    is_chosen = np.ones(len(split), bool)
    if read is source.train and asks_for_part:
        is_same_draw = past.draw and (past.draw.folds, past.draw.fraction) == (flags.num_cv_folds, flags.val_fraction)
        _, is_chosen = _draw(split, flags, past if is_same_draw else dataclasses.replace(past, draw=None))
    elif run and past.draw:  # The run's own validation images, and any that are new.
        is_chosen = past.draw.parts_of(split.digests, run.fold) == run.fold
    # With the rest beside them, a new image of a group that has been trained on is known as such.
    kept, left_out = separate({"val": split.subset(is_chosen), "rest": split.subset(~is_chosen)}, past)
    if not len(kept["val"]):
        raise _nothing_honest(split)
    left_out = [each for each in left_out if each.split == "val"]
    return Data({"val": kept["val"]}, past, left_out, is_drawn=not is_chosen.all())
