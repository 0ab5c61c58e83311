"""Class folders: an image's class is the name of its top folder."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from imtrain.data.sources.index import Listing
from imtrain.data.sources.split import Split, normal_name, plain_number, sorted_classes
from imtrain.data.sources.split_names import is_split_name, split_of
from imtrain.data.sources.trees import ARCHIVE_SUFFIXES, Tree
from imtrain.system.errors import UserError, some_of

KIND = "folders"
PLAIN_FOLDERS = ("images", "imgs", "img", "jpegimages")  # Such a name tells no class.
UNLABELLED = re.compile(r"un(label+ed|sorted)", re.IGNORECASE)
MASK = re.compile(r"(.+)[_-]mask(?:_\d+)?\.\w+", re.IGNORECASE)


def class_of(folder: str) -> str:
    """An archive may stand for a folder."""
    suffix = next((suffix for suffix in ARCHIVE_SUFFIXES if folder.lower().endswith(suffix)), "")
    return normal_name(folder[: len(folder) - len(suffix)])


def classes_of(folders: list[str]) -> list[str]:
    """`0` and `00` are one class."""
    return sorted_classes({plain_number(name): name for name in map(class_of, folders)}.values())


def list_class_folders(tree: Tree, root: Path) -> Listing:
    folders, content = tree.subfolders(root), tree.content(root)
    classes = classes_of(folders)
    number = {plain_number(name): label for label, name in enumerate(classes)}
    visited = [str(root), *(str(root / name) for name in (*folders, *content.dead_links))]
    images = [[f"{folder}/{name}" for name in tree.images(root / folder, visited)] for folder in folders]
    labels = np.array([number[plain_number(class_of(name))] for name in folders], np.int32)
    names = [name for group in images for name in group]
    deeper = next((name for group in images for name in group[:1] if name.count("/") > 1), None)
    notes = (f"Classes are the top folders in {root.name}/, also for images that lie deeper, such as {deeper}.",)
    return Listing(names, labels.repeat(list(map(len, images))), classes, visited, notes=notes if deeper else ())


def check_one_reading(names: list[str], root: Path) -> None:
    """Refuse folders that may be something else than classes. `names` are their images' paths."""
    folders = {tuple(folder.split("/")[:2]) for folder in {name.rpartition("/")[0] for name in names}}
    inside: dict[str, set[str]] = {}
    for outer, *inner in sorted(folders):
        inside.setdefault(outer, set()).update(inner)
    as_they_are = f"If the folders in {root} are the classes, give it as --train_dir."

    for outer, inner_names in inside.items():
        if len(repeated := sorted(inner_names & inside.keys() - {outer})) >= 2:
            raise UserError(
                f"{root / outer} holds {some_of(repeated)} again, so it may be a copy or a split, and no class. "
                f"Leave it out with --exclude '{outer}/*', or give it as --val_dir. {as_they_are}"
            )
    times = Counter(name for inner_names in inside.values() for name in inner_names)
    if len(shared := sorted(name for name, count in times.items() if count >= 2)) >= 2:
        raise UserError(
            f"{some_of(list(inside), 3)} hold the same sub-folders ({some_of(shared)}), so either may be the classes. "
            f"{as_they_are} If they are splits, give one as --train_dir and one as --val_dir. "
            "If the inner ones are the classes, list the images' paths as --train_list. "
            "Leave masks and the like out with --exclude, as in '*/masks/*'."
        )
    for outer, inner_names in inside.items():
        is_split = split_of(outer) in ("val", "test") and (inner_names or is_split_name(outer))
        if is_split or UNLABELLED.fullmatch(outer):
            raise UserError(
                f"{root / outer} does not look like a class. Leave it out with --exclude '{outer}/*', "
                f"or give it as --val_dir or --test_dir. {as_they_are}"
            )
    if len(inside) > 1 and (plain := [name for name in inside if name.lower() in PLAIN_FOLDERS]):
        raise UserError(
            f"{root / plain[0]} does not look like a class. Give a table of labels with --train_list. {as_they_are}"
        )
    if masked := [match[1] for name in names if "mask" in name.lower() and (match := MASK.fullmatch(name))]:
        if pairs := sorted(set(masked) & {name.rpartition(".")[0] for name in names}):
            raise UserError(
                f"{root / pairs[0]} has a mask beside it. Leave masks out with --exclude '*mask*.*'. "
                f"To train on them too, give {root} as --train_dir."
            )


def class_folders(tree: Tree, root: Path, check: Callable[[Listing], None] | None = None, kind: str = "") -> Split:
    """`check` may refuse a new listing, and add to its sources. `kind` names that check for the index."""

    def build() -> Listing:
        listing = list_class_folders(tree, root)
        if check:
            check(listing)
        return listing

    return tree.split(root, tree.index(root, KIND + kind, build))


def has_open_order(split: Split) -> bool:
    """Whether tools number these class folders in different orders. torchvision sorts text, and timm numbers."""

    def natural(name: str) -> list[int | str]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]

    classes = split.classes
    return split.kind.startswith(KIND) and not classes == sorted(classes) == sorted(classes, key=natural)
