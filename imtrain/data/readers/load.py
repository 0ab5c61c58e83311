"""Load a run's training, validation and test splits, with their final list of classes."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.config.options import Options
from imtrain.data.formats import PixelRange
from imtrain.data.pixel_range import find_pixel_range
from imtrain.data.readers import archives, folders
from imtrain.data.readers.discover import find_source
from imtrain.data.readers.folders import has_open_order
from imtrain.data.readers.holdout import (
    ALWAYS_TRAINED,
    UNKNOWN_CLASS,
    DataHistory,
    FoldAssignment,
    LeftOut,
    draw_parts,
    separate,
)
from imtrain.data.readers.index import survey_extents, with_contents
from imtrain.data.readers.split import (
    NO_CLASS,
    Source,
    Split,
    class_key,
    names_split,
    normal_name,
    plain_number,
    split_of,
)
from imtrain.data.readers.tables import read_text
from imtrain.system.errors import UserError, some_of

log = logging.getLogger("imtrain")


# Settle a split's classes: which there are, in what order, and whether an image may have several.


def read_classes(file: str) -> list[str]:
    lines = read_text(Path(file)).splitlines()
    classes = [name for line in lines if (name := normal_name(" ".join(line.strip(' \t,;"').split())))]
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise UserError(f"{file} must name two or more classes, each once and on a line of its own. Check --classes.")
    return classes


def imagenet_classes(split: Split) -> list[str]:
    from timm.data import ImageNetInfo

    if all(map(str.isdigit, split.classes)):
        return [str(index) for index in range(1000)]
    return list(ImageNetInfo("imagenet-1k").label_names())


def open_order(classes: list[str], whose: str) -> UserError:
    return UserError(
        f"tools put folders such as {some_of(classes, 4)} in different orders, and {whose} file does not tell its own. "
        "Give --classes, a text file with the folders' names in the order of the outputs."
    )


def _names_of_numbers(classes: set[str], file: str) -> dict[str, str]:
    """Labels that are numbers, and not among the file's names, count its lines."""
    names, numbers = read_classes(file), set(map(plain_number, classes))
    if not (numbers and all(map(str.isdecimal, numbers)) and numbers.isdisjoint(map(class_key, names))):
        return {}
    lowest, highest = min(map(int, numbers)), max(map(int, numbers))
    first = int(lowest > 0 and highest == len(names))
    if highest >= first + len(names) or (lowest == 1 and not first):
        raise UserError(
            f"the labels go from {lowest} to {highest}, and {file} has {len(names)} names. "
            "Give --classes a line for each number, or write the names in place of the numbers."
        )
    return {name: names[int(plain_number(name)) - first] for name in classes}


def _with_rows_of_classes(split: Split) -> Split:
    """A file that lies in several class folders has all of their classes."""
    if not split.kind.startswith(folders.KIND):
        return dataclasses.replace(split, labels=split.labels[:, None])
    split = with_contents(split)
    _, content = np.unique(split.digests, return_inverse=True)
    owners, negated = np.unique(np.stack([content, -split.labels], 1), axis=0).T
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    rows = np.full((owners[-1] + 1, places.max() + 1), NO_CLASS, np.int32)
    rows[owners, places] = -negated
    return dataclasses.replace(split, labels=rows[content])


def as_flagged(splits: dict[str, Split], opt: Options) -> dict[str, Split]:
    """Whole splits, after --classes and --multi_label."""
    classes = {name for split in splits.values() for name in split.classes}
    name_of = _names_of_numbers(classes, opt.classes) if opt.classes else {}

    def flagged(split: Split) -> Split:
        split = dataclasses.replace(split, classes=[name_of.get(name, name) for name in split.classes])
        return _with_rows_of_classes(split) if opt.multi_label and not split.multi_label else split

    return {name: flagged(split) for name, split in splits.items()}


def with_final_classes(train: Split, opt: Options) -> Split:
    classes, owner = train.classes if train.declares_classes else train.occupied_classes(), "the training split"
    if opt.classes:
        classes, owner = read_classes(opt.classes), opt.classes
    elif opt.dataset == "imagenet":
        classes, owner = imagenet_classes(train), "ImageNet"
    elif empty := sorted(set(train.classes) - set(classes)):
        log.warning("These hold no training images in %s, and are not classes: %s", train.root, some_of(empty, 10))
    if len(classes) < 2:
        raise UserError(
            f"{train.root} has only the class {classes[0]!r}. Point --data_dir at two or more class folders, "
            "or give a table of labels with --train_list."
        )
    return dataclasses.replace(train.relabel(classes, owner), declares_classes=True)


# A run's data: its splits, what was left out of them, and the history that its weights will have.


@dataclasses.dataclass(frozen=True)
class DataSplits:
    splits: dict[str, Split]
    """`train`, `val` and perhaps `test`. An evaluation has no `train`."""
    history: DataHistory
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)
    is_drawn: bool = False
    """Whether the validation images were taken from the training split."""
    evaluates_training_images: bool = False
    """Whether the user has asked for a score on images that the weights have seen."""
    has_16_bit_scale: bool = False
    """Whether some images were reduced to 8 bits beforehand, with 65535 as white."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """For the summary: the columns that were read, and the images that are not used."""
    has_open_order: bool = False
    """Whether other tools may have numbered the classes in another order."""

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def val(self) -> Split:
        return self.splits["val"]

    @property
    def test(self) -> Split | None:
        return self.splits.get("test")

    @property
    def classes(self) -> list[str]:
        return self.val.classes

    @property
    def multi_label(self) -> bool:
        return self.val.multi_label

    @property
    def tag_shares(self) -> np.ndarray | None:
        """With --multi_label, the share of the training images that has each class."""
        return self.train.counts() / len(self.train) if self.multi_label else None

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items() if name != "test"}

    def with_outputs(self, outputs: int) -> "DataSplits":
        """For a model with that many outputs. Those beyond the data's classes are named by their numbers."""
        classes = self.classes + [f"unused_{label}" for label in range(len(self.classes), outputs)]
        splits = {name: dataclasses.replace(split, classes=classes) for name, split in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def with_pixel_range(self, pixel_range: PixelRange | None) -> "DataSplits":
        splits = {name: dataclasses.replace(split, pixel_range=pixel_range) for name, split in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def summary(self) -> str:
        counts = self.splits.get("train", self.val).counts()
        occupied = np.flatnonzero(counts)
        names = some_of([self.classes[label] for label in occupied], 10)
        least, most = occupied[counts[occupied].argmin()], counts.argmax()
        balance = f"{counts[most]:,} per class"
        if counts[least] < counts[most]:
            balance = (
                f"from {counts[least]:,} ({self.classes[least]}) to {counts[most]:,} ({self.classes[most]}) per class, "
                f"imbalance {counts[most] / counts[least]:.1f}:1"
            )
        sizes = f"{len(self.train):,} training and " if "train" in self.splits else ""
        kind = (
            "training" if self.evaluates_training_images else "held-out validation" if self.is_drawn else "validation"
        )
        tested = f", {len(self.test):,} test images" if self.test else ""
        if self.multi_label:
            rows = self.splits.get("train", self.val).labels
            balance += (
                f"; {counts.sum() / len(rows):.1f} labels per image, and {(rows[:, 0] < 0).sum():,} images with none"
            )
        return f"{sizes}{len(self.val):,} {kind} images{tested}; {len(occupied)} classes ({names}); {balance}"


def pixel_range_of(splits: list[Split], integers_are_16_bit: bool) -> PixelRange | None:
    """One range for the deep images of all these splits. None if there are none."""
    surveys = [survey_extents(split) for split in splits]
    ends = np.cumsum([len(indices) for indices, _ in surveys])

    def name_of(row: int) -> str:
        number = int(np.searchsorted(ends, row, "right"))
        indices, _ = surveys[number]
        return splits[number].path(indices[row - ends[number]])

    return find_pixel_range(np.concatenate([extents for _, extents in surveys]), name_of, integers_are_16_bit)


# Make a run's training and validation splits out of what `--data_dir` holds.


MAX_GIVEN_IMAGES = 200_000  # A given split with more is not read through before training.


class TrainedOn(NamedTuple):
    """What a checkpoint tells about its run."""

    data_dir: str | None
    classes: list[str]
    fold: int


def _checked_source(opt: Options, past: DataHistory, only_scores: bool = False) -> Source:
    source = find_source(opt, only_scores)
    if source.val and "val_fraction" in opt.given and past.draw is None:
        raise UserError("--val_fraction has no effect, as the data has a validation split. Drop the flag.")
    return source


def _given(split: Split) -> Split:
    return with_contents(split) if len(split) <= MAX_GIVEN_IMAGES else split


def _draw(pool: Split, opt: Options, past: DataHistory) -> tuple[FoldAssignment, np.ndarray]:
    """The draw, and a mask of this run's validation images."""
    if opt.num_cv_folds and opt.num_cv_folds > len(pool):
        raise UserError(f"{len(pool)} images cannot fill {opt.num_cv_folds} folds. Lower --num_cv_folds.")
    draw = draw_parts(pool, opt.num_cv_folds, opt.val_fraction, past)
    parts = draw.parts[: len(pool)]
    is_val = parts == (opt.cv_id or 0)
    filled = len(np.unique(parts[parts != ALWAYS_TRAINED]))
    if not is_val.any() or (past.draw is None and filled < (opt.num_cv_folds or 1)):
        if past.has_seen(pool).any():
            raise _nothing_honest(pool)
        if opt.num_cv_folds:
            raise UserError(f"{pool.root} has too few different images or groups for the folds. Lower --num_cv_folds.")
        raise UserError(f"no class in {pool.root} has an image or a group to spare for validation. Add images.")
    return draw, is_val


def _nothing_honest(split: Split) -> UserError:
    return UserError(
        f"{split.root} has too few images that the weights or their teacher have not been trained on, so no honest "
        "score is left. Give new images, or other weights. For a score on seen images, use --evaluate_only "
        "--evaluate_train."
    )


def _keeps_its_hold_out(pool: Split, past: DataHistory) -> bool:
    """A resumed run does, also if the data has been given a validation split since."""
    return past.draw is not None and (past.draw.parts_of(with_contents(pool).digests, ALWAYS_TRAINED) == 0).any().item()


def training_data(opt: Options, past: DataHistory) -> DataSplits:
    """`past` is what the starting weights and the teacher have seen, and the draw of a run that is resumed."""
    source = _checked_source(opt, past)
    if source.train is None:
        raise UserError(
            "the data has no training split. Name it with --train_dir or --train_list, or use --evaluate_only."
        )
    whole = as_flagged(source.read_all(), opt)
    pool, draw = with_final_classes(whole["train"], opt), None
    if source.val is None or opt.num_cv_folds or _keeps_its_hold_out(pool, past):
        pool = with_contents(pool)
        # Images that are test images too are not held out, as those would have a part in choosing best.pth.
        tests = [_given(whole[name]) for name in ("test", "val") if name in whole][:1]
        draw, is_val = _draw(pool, opt, past.joined(DataHistory(t.digests) for t in tests if t.contents is not None))
        splits, others = {"train": pool.subset(~is_val), "val": pool.subset(is_val)}, ["test", "val"]
    else:
        val = _given(whole["val"]).relabel(pool.classes, "the training split")
        splits, others = {"train": _given(pool), "val": val}, ["test"]
        if opt.group_column and val.stored_groups is None:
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
    return DataSplits(
        splits=kept,
        history=DataHistory.of_training_on(kept["train"], draw).joined([past]),
        left_out=[each for each in left_out if each.split != "spare"],
        is_drawn=draw is not None,
        has_16_bit_scale=source.has_16_bit_scale,
        notes=source.notes(list(whole.values())),
        has_open_order=has_open_order(pool) and not opt.classes,
    )


def _labelled_for_weights(split: Split, is_val: bool, source: Source, opt: Options, run: TrainedOn | None) -> Split:
    if run:
        return split.relabel(run.classes, "the checkpoint")
    if opt.classes:
        return split.relabel(read_classes(opt.classes), opt.classes)
    if opt.dataset == "imagenet":
        return split.relabel(imagenet_classes(split), "ImageNet")
    are_outputs = opt.num_classes and all(name.isdigit() for name in split.classes)
    if split.declares_classes or (are_outputs and split.kind.startswith(archives.KIND)):
        is_val = False  # Reading all the training shards would tell no more.
    if is_val and source.train_classes:
        split = split.relabel(source.train_classes, "the training split")
    elif is_val and source.train:
        return split.relabel(with_final_classes(source.train(), opt).classes, "the training split")
    elif opt.num_classes and are_outputs:
        return split.relabel([str(label) for label in range(opt.num_classes)], f"--num_classes {opt.num_classes}")
    if has_open_order(split):
        raise open_order(split.classes, "the weights'")
    return split


def _names_training_folder(opt: Options, past: DataHistory, run: TrainedOn | None) -> bool:
    """Whether --data_dir is the train/ of a run that had a validation split beside it."""
    if run is None or past.draw is not None or opt.data_dir is None:
        return False
    return split_of(Path(opt.data_dir).name) == "train" and str(Path(opt.data_dir).parent) == run.data_dir


def evaluation_data(opt: Options, past: DataHistory, run: TrainedOn | None) -> DataSplits:
    """The images to score, labelled as the weights expect, less those that the weights have seen."""
    source = _checked_source(opt, past, only_scores=True)
    evaluates_training_images = opt.evaluate_train or _names_training_folder(opt, past, run)
    asks_for_part = "val_fraction" in opt.given or "cv_id" in opt.given
    has_own_part = (
        run is not None and run.data_dir == opt.data_dir and not names_split(opt, "val") and past.draw is not None
    )
    wants_pool = evaluates_training_images or asks_for_part or has_own_part or source.val is None
    read = source.train if source.train and wants_pool else source.val
    if read is None:
        raise UserError(f"there are no labelled images in {opt.data_dir}. Give --val_dir or --val_list.")
    whole = {"val": read()} | ({"test": source.test()} if source.test and names_split(opt, "test") else {})
    whole = as_flagged(whole, opt)
    split, test, notes = whole["val"], whole.get("test"), source.notes(list(whole.values()))
    if len(past.seen) or asks_for_part:
        split = with_contents(split)
    split = _labelled_for_weights(split, read is source.val, source, opt, run)

    if evaluates_training_images:
        is_seen = past.has_seen(split)
        if read is source.val and not is_seen.any():
            raise UserError(f"{opt.data_dir} has no training split. Drop --evaluate_train, or check --data_dir.")
        return DataSplits(
            {"val": split.subset(is_seen) if is_seen.any() else split},
            past,
            evaluates_training_images=True,
            notes=notes,
        )

    is_chosen = np.ones(len(split), bool)
    if read is source.train and asks_for_part:
        is_same_draw = past.draw and (past.draw.folds, past.draw.fraction) == (opt.num_cv_folds, opt.val_fraction)
        _, is_chosen = _draw(split, opt, past if is_same_draw else dataclasses.replace(past, draw=None))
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
    return DataSplits(scored, past, left_out, is_drawn=not is_chosen.all(), notes=notes)
