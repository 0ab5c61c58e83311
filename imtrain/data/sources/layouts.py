"""Work out which kind of data `--data_dir` holds, and where its splits are."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

from imtrain.data.sources import builtin, pack
from imtrain.data.sources.folders import entries, is_image_name, scan_class_folders, subfolders
from imtrain.data.sources.split import Split
from imtrain.data.sources.tables import read_list
from imtrain.system.errors import UserError
from imtrain.system.files import cache_dir

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing")
VAL_NAMES = ("val", "valid", "validation", *TEST_NAMES)
KAGGLE_IMAGES, KAGGLE_LABELS = Path("ILSVRC/Data/CLS-LOC"), "LOC_val_solution.csv"


@dataclasses.dataclass
class Source:
    """Where the splits are. Each is read only when it is called, since evaluation needs no training split."""

    train: Callable[[], Split] | None
    val: Callable[[], Split] | None
    train_folder: Path | None = None
    test: Callable[[], Split] | None = None
    """A labelled split beside the validation split."""
    has_16_bit_scale: bool = False
    """Whether some images were reduced to 8 bits beforehand, with 65535 as white."""


def _class_folders(folder: Path) -> Split:
    split = scan_class_folders(folder)
    if len(split):
        return split
    if any(is_image_name(entry.name) for entry in entries(folder)):
        raise UserError(
            f"{folder} holds images but no class folders. Put each image into a folder named after its class, or give "
            f"a table of image and label with --train_list or --val_list (for Kaggle's ImageNet, {KAGGLE_LABELS})."
        )
    raise UserError(f"there are no images in {folder}. Point --data_dir at a folder of class folders.")


def _child(root: Path, names: tuple[str, ...]) -> Path | None:
    present = subfolders(root)
    for name in names:
        matches = [folder for folder in present if folder.lower() == name]
        if len(matches) > 1:
            raise UserError(f"{root} holds both {' and '.join(matches)}. Keep one of them.")
        if matches:
            return root / matches[0]
    return None


def _has_class_folders(folder: Path | None) -> bool:
    return folder is not None and bool(subfolders(folder))


def _folder_source(root: Path) -> Source:
    if (root / KAGGLE_IMAGES).is_dir():
        root = root / KAGGLE_IMAGES
    train, val = _child(root, TRAIN_NAMES), _child(root, VAL_NAMES)
    # "train" and "test" can be classes too. They are if they hold plain images and stand among other folders.
    others = [name for name in subfolders(root) if name.lower() not in TRAIN_NAMES + VAL_NAMES]
    are_classes = others and not (train and val) and not _has_class_folders(train) and not _has_class_folders(val)
    if are_classes or not (train or val):
        return Source(partial(_class_folders, root), None, root)
    source = Source(partial(_class_folders, train) if train else None, None, train)
    test = _child(root, TEST_NAMES)
    if test and test != val and _has_class_folders(test):
        source.test = partial(scan_class_folders, test)
    if val and not _has_class_folders(val):
        tables = [folder / KAGGLE_LABELS for folder in (root, *root.parents[:3]) if (folder / KAGGLE_LABELS).exists()]
        if tables:
            return dataclasses.replace(source, val=partial(read_list, tables[0], val))
        if val == test and train:
            return source  # A competition's test images have no labels.
    return dataclasses.replace(source, val=partial(_class_folders, val) if val else None)


def find_source(
    dataset: str, data_dir: str | None, train_list: str | None, val_list: str | None, group_column: str | None = None
) -> Source:
    if dataset in builtin.TORCHVISION_CLASSES:
        read = partial(builtin.standard_split, dataset, Path(data_dir or cache_dir() / dataset))
        return Source(partial(read, train=True), partial(read, train=False))
    if dataset == "demo":
        return _folder_source(builtin.demo_folder())
    if data_dir is None:
        raise UserError("no data was named. Give --data_dir, or try --dataset demo.")
    root = Path(data_dir)
    if not root.is_dir():
        raise UserError(f"there is no folder {root}. Check --data_dir.")
    if pack.is_pack(root):
        if train_list or val_list:
            raise UserError(f"the pack {root} has its own labels. Give the lists to imtrain.pack, not here.")
        stored, has_16_bit_scale = pack.read_pack(root)
        return Source(stored.get("train"), stored.get("val"), None, stored.get("test"), has_16_bit_scale)
    source = _folder_source(root)
    if train_list:
        val = source.val if _has_class_folders(_child(root, VAL_NAMES)) else None
        source = Source(partial(read_list, Path(train_list), root, group_column), val, test=source.test)
    if val_list:
        source.val = partial(read_list, Path(val_list), root, group_column)
    return source
