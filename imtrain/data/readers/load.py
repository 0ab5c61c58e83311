"""Load a run's training, validation and test splits, with their final list of classes."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.config.options import Options
from imtrain.data.decode import UnreadableImageError
from imtrain.data.formats import PixelRange
from imtrain.data.pixel_range import Extent, extent_of, find_pixel_range
from imtrain.data.readers.archives import ARCHIVES_KIND
from imtrain.data.readers.discover import find_source
from imtrain.data.readers.folders import is_class_folders, is_order_ambiguous
from imtrain.data.readers.holdout import (
    ALWAYS_TRAINED,
    UNKNOWN_CLASS,
    DataHistory,
    FoldAssignment,
    LeftOut,
    assign_folds,
    remove_leaks,
)
from imtrain.data.readers.index import with_contents
from imtrain.data.readers.split import NO_CLASS, Source, Split, class_key, normal_name, normal_number, split_of
from imtrain.data.readers.tables import read_text
from imtrain.system.errors import UserError, join_first_few

log = logging.getLogger("imtrain")

MAX_HASHED_IMAGES = 200_000  # A larger split is hashed only if a hold-out or folds are taken from it.
PIXEL_RANGE_SAMPLES = 256  # For a split that has not been hashed.


@dataclasses.dataclass(frozen=True)
class DataSplits:
    """A run's data: its splits, the images left out of them, and the history to store in its checkpoints."""

    splits: dict[str, Split]
    """`train` (except in an evaluation), `val` and optionally `test`."""
    history: DataHistory
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)
    has_holdout: bool = False
    """Whether the validation images were held out from the training split."""
    evaluates_training_images: bool = False
    """Whether the user asked to evaluate on images that the model was trained on."""
    has_16_bit_scale: bool = False
    """Whether some images were stored as 8 bits after scaling 65535 to white."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Summary lines about the table columns that were read and the images that are not used."""
    has_ambiguous_class_order: bool = False
    """Whether other libraries may number the classes in a different order."""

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
    def sizes(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items() if name != "test"}

    def with_outputs(self, outputs: int) -> "DataSplits":
        """Add placeholder classes for a model that has more outputs than the data has classes."""
        classes = self.classes + [f"unused_{label}" for label in range(len(self.classes), outputs)]
        splits = {name: dataclasses.replace(split, classes=classes) for name, split in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def with_pixel_range(self, pixel_range: PixelRange | None) -> "DataSplits":
        splits = {name: dataclasses.replace(split, pixel_range=pixel_range) for name, split in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def summary(self) -> str:
        """One line with the sizes of the splits, the classes and their balance."""
        main = self.splits.get("train", self.val)
        counts = main.counts()
        present = np.flatnonzero(counts)
        names = join_first_few([self.classes[label] for label in present], 10)
        least, most = present[counts[present].argmin()], counts.argmax()
        balance = f"{counts[most]:,} per class"
        if counts[least] < counts[most]:
            balance = (
                f"from {counts[least]:,} ({self.classes[least]}) to {counts[most]:,} ({self.classes[most]}) per class, "
                f"imbalance {counts[most] / counts[least]:.1f}:1"
            )
        if self.multi_label:
            unlabelled = (main.labels[:, 0] == NO_CLASS).sum()
            balance += f"; {counts.sum() / len(main):.1f} labels per image, and {unlabelled:,} images with none"
        train = f"{len(self.train):,} training and " if "train" in self.splits else ""
        test = f", {len(self.test):,} test images" if self.test else ""
        kind = "held-out validation" if self.has_holdout else "validation"
        if self.evaluates_training_images:
            kind = "training"
        return f"{train}{len(self.val):,} {kind} images{test}; {len(present)} classes ({names}); {balance}"


class RunDataInfo(NamedTuple):
    """What a checkpoint or an export records about the data of its run."""

    data_dir: str | None
    classes: list[str]
    fold: int


def _read_classes(file: str) -> list[str]:
    """Read the --classes file."""
    lines = read_text(Path(file)).splitlines()
    classes = [name for line in lines if (name := normal_name(" ".join(line.strip(' \t,;"').split())))]
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise UserError(f"{file} must list at least two classes, one per line and without repeats. Check --classes.")
    return classes


def _imagenet_classes(split: Split) -> list[str]:
    from timm.data import ImageNetInfo

    if all(map(str.isdigit, split.classes)):
        return [str(index) for index in range(1000)]
    return list(ImageNetInfo("imagenet-1k").label_names())


def class_order_error(classes: list[str], whose: str) -> UserError:
    """The error for a weights file without class names, where the order of the class folders is ambiguous."""
    return UserError(
        f"libraries sort folders such as {join_first_few(classes, 4)} differently, "
        f"and {whose} file does not record its "
        "class order. Pass --classes, a text file that lists the folder names in the order of the model's outputs."
    )


def _names_for_numbers(classes: set[str], file: str) -> dict[str, str]:
    """Map numeric labels to the lines of the --classes file, unless the file lists those numbers itself."""
    names, numbers = _read_classes(file), set(map(normal_number, classes))
    if not (numbers and all(map(str.isdecimal, numbers)) and numbers.isdisjoint(map(class_key, names))):
        return {}
    lowest, highest = min(map(int, numbers)), max(map(int, numbers))
    first = int(lowest > 0 and highest == len(names))
    if highest >= first + len(names) or (lowest == 1 and not first):
        raise UserError(
            f"the labels range from {lowest} to {highest}, but {file} has {len(names)} names. "
            "Write one line per number in --classes, or use the names as labels."
        )
    return {name: names[int(normal_number(name)) - first] for name in classes}


def _to_multi_label(split: Split) -> Split:
    """Convert single labels to rows of labels. A file that is in several class folders gets all of their classes."""
    if not is_class_folders(split):
        return dataclasses.replace(split, labels=split.label_rows)
    split = with_contents(split)
    _, content_ids = np.unique(split.digests, return_inverse=True)
    owners, negated_labels = np.unique(np.stack([content_ids, -split.labels], 1), axis=0).T
    columns = np.arange(len(owners)) - np.searchsorted(owners, owners)
    rows = np.full((owners[-1] + 1, columns.max() + 1), NO_CLASS, np.int32)
    rows[owners, columns] = -negated_labels
    return dataclasses.replace(split, labels=rows[content_ids])


def apply_label_options(splits: dict[str, Split], opt: Options) -> dict[str, Split]:
    """Apply --multi_label, and the names that --classes gives to numeric labels, to newly read splits."""
    classes = {name for split in splits.values() for name in split.classes}
    name_of = _names_for_numbers(classes, opt.classes) if opt.classes else {}

    def convert(split: Split) -> Split:
        split = dataclasses.replace(split, classes=[name_of.get(name, name) for name in split.classes])
        return _to_multi_label(split) if opt.multi_label and not split.multi_label else split

    return {name: convert(split) for name, split in splits.items()}


def _with_given_classes(split: Split, opt: Options) -> Split | None:
    """Relabel a split with the classes of --classes or --dataset imagenet. Returns None if neither is given."""
    if opt.classes:
        return split.relabel(_read_classes(opt.classes), opt.classes)
    return split.relabel(_imagenet_classes(split), "ImageNet") if opt.dataset == "imagenet" else None


def with_final_classes(train: Split, opt: Options) -> Split:
    """Relabel the training split with the classes that the model will have."""
    if (given := _with_given_classes(train, opt)) is not None:
        return dataclasses.replace(given, declares_classes=True)
    counts = zip(train.classes, train.counts(), strict=True)
    classes = [name for name, count in counts if count or train.declares_classes]
    if empty := sorted(set(train.classes) - set(classes)):
        log.warning("Ignoring classes without training images in %s: %s", train.root, join_first_few(empty, 10))
    if len(classes) < 2:
        raise UserError(
            f"{train.root} has only the class {classes[0]!r}. Point --data_dir at two or more class folders, "
            "or pass a table of labels as --train_list."
        )
    return dataclasses.replace(train.relabel(classes, "the training split"), declares_classes=True)


def _find_checked_source(opt: Options, history: DataHistory, evaluate_only: bool = False) -> Source:
    source = find_source(opt, evaluate_only)
    if source.val and "val_fraction" in opt.given and history.assignment is None:
        raise UserError("--val_fraction has no effect, because the data has a validation split. Drop the flag.")
    return source


def _hashed_if_small(split: Split) -> Split:
    return with_contents(split) if len(split) <= MAX_HASHED_IMAGES else split


def _no_unseen_images(split: Split) -> UserError:
    return UserError(
        f"{split.root} has too few unseen images to evaluate on: the model or its teacher was trained on the others. "
        "Add new images, or use other weights. To evaluate on training images, pass --evaluate_only --evaluate_train."
    )


def _hold_out(pool: Split, opt: Options, history: DataHistory) -> tuple[FoldAssignment, np.ndarray]:
    """Return the fold assignment, and a mask of this run's validation images."""
    if opt.num_cv_folds and opt.num_cv_folds > len(pool):
        raise UserError(f"{len(pool)} images cannot fill {opt.num_cv_folds} folds. Lower --num_cv_folds.")
    assignment = assign_folds(pool, opt.num_cv_folds, opt.val_fraction, history)
    fold_ids = assignment.fold_ids[: len(pool)]
    is_val = fold_ids == (opt.cv_id or 0)
    filled_folds = len(np.unique(fold_ids[fold_ids != ALWAYS_TRAINED]))
    if not is_val.any() or (history.assignment is None and filled_folds < (opt.num_cv_folds or 1)):
        if history.has_seen(pool).any():
            raise _no_unseen_images(pool)
        if opt.num_cv_folds:
            raise UserError(f"{pool.root} has too few distinct images or groups for the folds. Lower --num_cv_folds.")
        raise UserError(f"no class in {pool.root} has enough images or groups for a validation hold-out. Add images.")
    return assignment, is_val


def _resumes_with_holdout(pool: Split, history: DataHistory) -> bool:
    """Whether a resumed run has a hold-out. It keeps that even if the data has gained a validation split."""
    if history.assignment is None:
        return False
    return bool((history.assignment.folds_of(with_contents(pool).digests, ALWAYS_TRAINED) == 0).any())


def training_data(opt: Options, history: DataHistory) -> DataSplits:
    """Load the data of a training run. `history` covers the initial weights, the teacher and any resumed run."""
    source = _find_checked_source(opt, history)
    if source.train is None:
        raise UserError("the data has no training split. Pass --train_dir or --train_list, or use --evaluate_only.")
    given = apply_label_options(source.read_all(), opt)
    pool, assignment = with_final_classes(given["train"], opt), None
    if source.val is None or opt.num_cv_folds or _resumes_with_holdout(pool, history):
        pool = with_contents(pool)
        # A given validation split becomes the test split. If there are both, it is only kept out of training.
        others = [_hashed_if_small(given[name]) for name in ("test", "val") if name in given]
        # Copies of test images are not held out, because they would then influence the choice of best.pth.
        test_images = [DataHistory(test.digests) for test in others[:1] if test.contents is not None]
        assignment, is_val = _hold_out(pool, opt, history.joined(test_images))
        splits = {"train": pool.subset(~is_val), "val": pool.subset(is_val)}
        splits |= dict(zip(("test", "excluded"), others, strict=False))
    else:
        val = _hashed_if_small(given["val"]).relabel(pool.classes, "the training split")
        splits = {"train": _hashed_if_small(pool), "val": val}
        if opt.group_column and val.stored_groups is None:
            raise UserError(f"{val.root} has no groups for --group_column. Pass a --val_list with that column.")
        if "test" in given:
            splits["test"] = _hashed_if_small(given["test"])

    kept, left_out = remove_leaks(splits, history)
    if not len(kept["val"]):
        raise _no_unseen_images(splits["val"])
    if not len(kept["train"]):
        raise UserError(
            "every training image is also a validation or test image, or in a group with one. Check the data."
        )
    kept.pop("excluded", None)
    if "test" in kept:
        test = kept.pop("test")
        is_known = test.has_class_in(pool.classes)
        if not is_known.all():
            left_out.append(LeftOut("test", test.subset(~is_known), UNKNOWN_CLASS))
        if is_known.any():
            kept["test"] = test.subset(is_known).relabel(pool.classes, "the training split")
    return DataSplits(
        splits=kept,
        history=DataHistory.from_training_split(kept["train"], assignment).joined([history]),
        left_out=[each for each in left_out if each.split != "excluded"],
        has_holdout=assignment is not None,
        has_16_bit_scale=source.has_16_bit_scale,
        notes=source.notes(list(given.values())),
        has_ambiguous_class_order=is_order_ambiguous(pool) and not opt.classes,
    )


def _with_model_classes(split: Split, is_val: bool, source: Source, opt: Options, run: RunDataInfo | None) -> Split:
    """Relabel a split to match the outputs of the model that is evaluated."""
    if run:
        return split.relabel(run.classes, "the checkpoint")
    if (given := _with_given_classes(split, opt)) is not None:
        return given
    are_indices = opt.num_classes and all(name.isdigit() for name in split.classes)
    # Reading all training shards would add nothing if the validation shards have class indices.
    uses_train_classes = is_val and not (
        split.declares_classes or (are_indices and split.kind.startswith(ARCHIVES_KIND))
    )
    if uses_train_classes and source.train_classes:
        split = split.relabel(source.train_classes, "the training split")
    elif uses_train_classes and source.train:
        return split.relabel(with_final_classes(source.train(), opt).classes, "the training split")
    elif are_indices:
        return split.relabel([str(label) for label in range(opt.num_classes)], f"--num_classes {opt.num_classes}")
    if is_order_ambiguous(split):
        raise class_order_error(split.classes, "the weights")
    return split


def _is_training_folder(opt: Options, history: DataHistory, run: RunDataInfo | None) -> bool:
    """Whether --data_dir is the train/ folder of a run that had a separate validation split."""
    if run is None or history.assignment is not None or opt.data_dir is None:
        return False
    return split_of(Path(opt.data_dir).name) == "train" and str(Path(opt.data_dir).parent) == run.data_dir


def evaluation_data(opt: Options, history: DataHistory, run: RunDataInfo | None) -> DataSplits:
    """Load the data for --evaluate_only, with the model's class order and without the images it was trained on."""
    source, assignment = _find_checked_source(opt, history, evaluate_only=True), history.assignment
    on_training_images = opt.evaluate_train or _is_training_folder(opt, history, run)
    requests_holdout = "val_fraction" in opt.given or "cv_id" in opt.given
    reuses_holdout = run and assignment and run.data_dir == opt.data_dir and not (opt.val_dir or opt.val_list)
    needs_train = on_training_images or requests_holdout or reuses_holdout or source.val is None
    read = source.train if source.train and needs_train else source.val
    if read is None:
        raise UserError(f"there are no labelled images in {opt.data_dir}. Pass --val_dir or --val_list.")
    given = {"val": read()}
    if source.test and (opt.test_dir or opt.test_list):
        given["test"] = source.test()
    given = apply_label_options(given, opt)
    split, test, notes = given["val"], given.get("test"), source.notes(list(given.values()))
    if len(history.seen) or requests_holdout:
        split = with_contents(split)
    split = _with_model_classes(split, read is source.val, source, opt, run)

    if on_training_images:
        is_seen = history.has_seen(split)
        if is_seen.any():
            split = split.subset(is_seen)
        elif read is source.val:
            raise UserError(f"{opt.data_dir} has no training split. Drop --evaluate_train, or check --data_dir.")
        return DataSplits({"val": split}, history, evaluates_training_images=True, notes=notes)

    is_val = np.ones(len(split), bool)
    if read is source.train and requests_holdout:
        is_same = assignment and (assignment.folds, assignment.fraction) == (opt.num_cv_folds, opt.val_fraction)
        _, is_val = _hold_out(split, opt, history if is_same else DataHistory(history.seen, history.seen_by_name))
    elif run and assignment:  # The run's own validation images, and any new images.
        is_val = assignment.folds_of(split.digests, run.fold) == run.fold
    # The excluded images reveal which groups were trained on, so that new images of those groups are left out too.
    splits = {"val": split.subset(is_val), "excluded": split.subset(~is_val)}
    if test:
        splits["test"] = _hashed_if_small(test).relabel(split.classes, "the model")
    kept, left_out = remove_leaks(splits, history)
    if not len(kept["val"]):
        raise _no_unseen_images(split)
    kept = {name: each for name, each in kept.items() if name != "excluded" and len(each)}
    left_out = [each for each in left_out if each.split != "excluded"]
    return DataSplits(kept, history, left_out, has_holdout=not is_val.all(), notes=notes)


def _sample_extents(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Return image indices and their ranges of values: for all images if the index has them, else for a sample."""

    def read_extent(index: int) -> Extent:
        try:
            return extent_of(split.read(index))
        except UnreadableImageError:
            return Extent()

    if split.contents is not None:
        return np.arange(len(split)), split.contents.extents[split.rows]
    indices = np.linspace(0, len(split) - 1, min(len(split), PIXEL_RANGE_SAMPLES)).astype(int)
    return indices, np.array(list(map(read_extent, indices)), np.float32)


def pixel_range_of(splits: list[Split], integers_are_16_bit: bool) -> PixelRange | None:
    """Find one pixel range for all images deeper than 8 bits in these splits, or None if there are none."""
    indices, extents = zip(*map(_sample_extents, splits), strict=True)
    ends = np.cumsum(list(map(len, indices)))

    def path_of(row: int) -> str:
        number = int(np.searchsorted(ends, row, "right"))
        return splits[number].path(indices[number][row - ends[number]])

    return find_pixel_range(np.concatenate(extents), path_of, integers_are_16_bit)
