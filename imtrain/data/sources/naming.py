"""Settle a split's classes: which there are, in what order, and whether an image may have several."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from imtrain.data.sources import folders
from imtrain.data.sources.contents import with_contents
from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.split import NO_CLASS, Split, class_key, normal_name, plain_number
from imtrain.data.sources.tables import read_text
from imtrain.system.errors import UserError, some_of

log = logging.getLogger("imtrain")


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


def as_flagged(splits: dict[str, Split], flags: SourceFlags) -> dict[str, Split]:
    """Whole splits, after --classes and --multi_label."""
    classes = {name for split in splits.values() for name in split.classes}
    name_of = _names_of_numbers(classes, flags.classes) if flags.classes else {}

    def flagged(split: Split) -> Split:
        split = dataclasses.replace(split, classes=[name_of.get(name, name) for name in split.classes])
        return _with_rows_of_classes(split) if flags.multi_label and not split.multi_label else split

    return {name: flagged(split) for name, split in splits.items()}


def with_final_classes(train: Split, flags: SourceFlags) -> Split:
    classes, owner = train.classes if train.declares_classes else train.occupied_classes(), "the training split"
    if flags.classes:
        classes, owner = read_classes(flags.classes), flags.classes
    elif flags.dataset == "imagenet":
        classes, owner = imagenet_classes(train), "ImageNet"
    elif empty := sorted(set(train.classes) - set(classes)):
        log.warning("These hold no training images in %s, and are not classes: %s", train.root, some_of(empty, 10))
    if len(classes) < 2:
        raise UserError(
            f"{train.root} has only the class {classes[0]!r}. Point --data_dir at two or more class folders, "
            "or give a table of labels with --train_list."
        )
    return dataclasses.replace(train.relabel(classes, owner), declares_classes=True)
