"""Make a run's training and validation splits out of what `--data_dir` holds."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from imtrain.data.sources.folders import subfolders
from imtrain.data.sources.layouts import Source, find_source
from imtrain.data.sources.split import Split, normal_name, sorted_classes
from imtrain.system.errors import UserError, some_of

log = logging.getLogger("imtrain")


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
    given: tuple[str, ...]
    """The flags that the user set."""


class TrainedOn(NamedTuple):
    """What a checkpoint tells about its data."""

    data_dir: str | None
    classes: list[str]
    held_out_of: str | None


@dataclasses.dataclass(frozen=True)
class Data:
    splits: dict[str, Split]
    """`train` and `val`. An evaluation has only `val`."""
    held_out_of: str | None = None
    """The fingerprint of the training images, if the validation images were taken from them."""

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def val(self) -> Split:
        return self.splits["val"]

    @property
    def classes(self) -> list[str]:
        return self.val.classes

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items()}

    def with_outputs(self, outputs: int) -> "Data":
        """For a model with that many outputs. Those beyond the data's classes are named by their numbers."""
        classes = self.classes + [f"unused_{label}" for label in range(len(self.classes), outputs)]
        splits = {name: dataclasses.replace(split, classes=classes) for name, split in self.splits.items()}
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
        sizes += f"{len(self.val):,} {'held-out ' if self.held_out_of else ''}validation images"
        return f"{sizes}; {len(occupied)} classes ({names}); {balance}"


def _imagenet_classes(split: Split) -> list[str]:
    from timm.data import ImageNetInfo

    if all(map(str.isdigit, split.classes)):
        return [str(index) for index in range(1000)]
    return list(ImageNetInfo("imagenet-1k").label_names())


def _divide(everything: Split, flags: DataFlags) -> Data:
    if flags.num_cv_folds:
        if flags.num_cv_folds > len(everything):
            raise UserError(f"{len(everything)} images cannot fill {flags.num_cv_folds} folds. Lower --num_cv_folds.")
        is_val = everything.fold_numbers(flags.num_cv_folds) == (flags.cv_id or 0)
    else:
        is_val = everything.held_out(flags.val_fraction)
    if not is_val.any():
        raise UserError(f"no class in {everything.root} has an image to spare for validation. Add images.")
    return Data({"train": everything.subset(~is_val), "val": everything.subset(is_val)}, everything.fingerprint())


def _listed_in_both(train: Split, val: Split) -> np.ndarray:
    """A mask of the training images that are validation images too, which takes a list and a shared root."""
    val_paths = {val.path(index) for index in range(len(val))}
    return np.array([train.path(index) in val_paths for index in range(len(train))])


def _source_of(flags: DataFlags) -> Source:
    source = find_source(flags.dataset, flags.data_dir, flags.train_list, flags.val_list)
    if source.val and "val_fraction" in flags.given:
        raise UserError("--val_fraction has no effect, as the data has a validation split. Drop the flag.")
    return source


def training_data(flags: DataFlags) -> Data:
    source = _source_of(flags)
    if source.train is None:
        raise UserError(f"{flags.data_dir} has no train/ folder. Add one, give --train_list, or use --evaluate_only.")
    train = source.train()
    classes = train.occupied_classes()
    if flags.dataset == "imagenet":
        classes = _imagenet_classes(train)
    elif empty := sorted(set(train.classes) - set(classes)):
        log.warning("These folders in %s hold no images and are not classes: %s", train.root, some_of(empty, 10))
    if len(classes) < 2:
        raise UserError(f"{train.root} has only the class {classes[0]!r}. Point --data_dir at two or more classes.")
    train = train.relabel(classes, "ImageNet")
    if source.val is None or flags.num_cv_folds:
        return _divide(train, flags)
    val = source.val().relabel(classes, "the training split")
    if (flags.train_list or flags.val_list) and (shared := _listed_in_both(train, val)).any():
        if shared.all():
            raise UserError("every training image is a validation image too. Check the lists, or drop --val_list.")
        log.warning("%d validation images are in the training split too, which goes without them.", shared.sum())
        train = train.subset(~shared)
    return Data({"train": train, "val": val})


def evaluation_data(flags: DataFlags, trained_on: TrainedOn | None) -> Data:
    """The images to score, labelled as the weights expect. On a run's own data, those that it did not train on."""
    source = _source_of(flags)
    held_out_of = trained_on.held_out_of if trained_on else None
    is_own_data = trained_on is not None and trained_on.data_dir == flags.data_dir and not flags.val_list
    wants_share = "val_fraction" in flags.given or "cv_id" in flags.given or (is_own_data and held_out_of)
    read = source.train if source.train and (wants_share or source.val is None) else source.val
    assert read is not None
    split = read()
    if trained_on:
        split = split.relabel(trained_on.classes, "the checkpoint")
    elif flags.dataset == "imagenet":
        split = split.relabel(_imagenet_classes(split), "ImageNet")
    elif read is source.val and source.train:
        split = split.relabel(_training_classes(source), "the training split")
    elif flags.num_classes and all(name.isdigit() for name in split.classes):
        numbers = [str(label) for label in range(flags.num_classes)]
        split = split.relabel(numbers, f"--num_classes {flags.num_classes}")
    if read is source.train and (wants_share or split.fingerprint() == held_out_of):
        return Data({"val": _divide(split, flags).val}, split.fingerprint())
    return Data({"val": split})


def _training_classes(source: Source) -> list[str]:
    """The training split's classes, without scanning its images where the folder names tell."""
    assert source.train is not None
    if source.train_folder is None:
        return source.train().occupied_classes()
    return sorted_classes(map(normal_name, subfolders(source.train_folder)))
