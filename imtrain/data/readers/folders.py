"""Walk a data folder, and read class folders, where an image's class is the name of its top folder."""

import fnmatch
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.data.readers.index import Indexed, Listing, cached, split_from_index
from imtrain.data.readers.split import Split, is_split_name, normal_name, plain_number, sorted_classes, split_of
from imtrain.system.errors import UserError, some_of

# Look at the folders and files below a data folder. `archive_trees.py` does the same inside archives.


IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif", ".hif"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".txt", ".lst")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".parquet", ".arrow")
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Or left by an operating system."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if not is_hidden(entry.name))
    except OSError as error:
        raise UserError(f"cannot read the folder {folder}: {error.strerror}. Check its path and rights.") from error


def walk_images(folder: str, prefix: str, visited: list[str], ancestors: tuple[str, ...] = ()) -> list[str]:
    """The images at any depth, sorted, as `prefix` + relative path. Adds each folder that it reads to `visited`."""
    real = os.path.realpath(folder)
    if real in ancestors:  # A symbolic link that leads back up.
        return []
    visited.append(folder)
    names = []
    for entry in list(_entries(folder)):  # So that one folder is open at a time.
        if entry.is_dir():
            names += walk_images(entry.path, f"{prefix}{entry.name}/", visited, (*ancestors, real))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            names.append(prefix + entry.name)
        elif entry.is_symlink():  # Its target may come back, as a folder.
            visited.append(entry.path)
    return sorted(names)


def exclusion(patterns: Sequence[str]) -> re.Pattern[str]:
    """A pattern for a folder takes all below it along. One without a slash holds at any depth."""
    forms = []
    for pattern in (each.removeprefix("./").rstrip("/") for each in patterns):
        forms += [pattern] if "/" in pattern else [pattern, f"*/{pattern}"]
    return re.compile("|".join(fnmatch.translate(form + below) for form in forms for below in ("", "/*")) or "(?!)")


class Content(NamedTuple):
    """Of one folder, without what lies deeper."""

    folders: list[str]
    files: Sequence[str] = ()
    """Tables and archives."""
    dead_links: Sequence[str] = ()


class Tree:
    """`exclude` holds patterns of paths below `root`. The folders in `set_apart` belong to another split."""

    def __init__(self, root: Path, exclude: Sequence[str] = (), set_apart: Sequence[Path] = ()) -> None:
        self.root, self.exclude, self.set_apart = root, list(exclude), list(set_apart)
        self.prefix, self.pattern = os.path.join(root, ""), exclusion(exclude)
        self.contents: dict[Path, Content] = {}

    def is_excluded(self, path: str) -> bool:
        return bool(self.exclude and self.pattern.match(path.removeprefix(self.prefix)))

    def has_folder(self, folder: Path) -> bool:
        return folder.is_dir()

    def read_folder(self, folder: Path) -> Content:
        entries = list(_entries(folder))
        # Links that lead back up are no folders of their own.
        above = {os.path.realpath(each) for each in (folder, *folder.parents)}
        folders = [each for each in entries if each.is_dir()]
        others = [each for each in entries if not (is_image_name(each.name) or each.is_dir())]
        return Content(
            [each.name for each in folders if not (each.is_symlink() and os.path.realpath(each.path) in above)],
            [each.name for each in others if each.name.lower().endswith(TABLE_SUFFIXES + ARCHIVE_SUFFIXES)],
            [each.name for each in others if each.is_symlink() and not os.path.exists(each.path)],
        )

    def content(self, folder: Path) -> Content:
        if folder not in self.contents:
            self.contents[folder] = self.read_folder(folder)
        return self.contents[folder]

    def subfolders(self, folder: Path) -> list[str]:
        names = sorted(self.content(folder).folders)
        return [n for n in names if folder / n not in self.set_apart and not self.is_excluded(f"{folder / n}/")]

    def files(self, folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
        paths = [folder / name for name in sorted(self.content(folder).files) if name.lower().endswith(suffixes)]
        return [path for path in paths if not self.is_excluded(str(path))]

    def has_own_images(self, folder: Path) -> bool:
        return any(is_image_name(each.name) and not self.is_excluded(each.path) for each in _entries(folder))

    def holds_images(self, folder: Path) -> bool:
        return self.has_own_images(folder) or any(self._image_folders(folder))

    def _image_folders(self, folder: Path) -> Iterator[str]:
        return (name for name in self.subfolders(folder) if self.holds_images(folder / name))

    def image_folders(self, folder: Path, most: int | None = None) -> list[str]:
        """The sub-folders that hold images. `most` spares a look into a thousand classes."""
        return list(itertools.islice(self._image_folders(folder), most))

    def all_images(self, folder: Path, visited: list[str]) -> list[str]:
        """At any depth, sorted, by their paths below `folder`, and with those that are excluded."""
        return walk_images(str(folder), "", visited, tuple(map(os.path.realpath, folder.parents)))

    def images(self, folder: Path, visited: list[str]) -> list[str]:
        names = self.all_images(folder, visited)
        return [name for name in names if not self.is_excluded(f"{folder}/{name}")] if self.exclude else names

    @property
    def view(self) -> str:
        """All that decides what is seen of the files, for the index."""
        return repr([str(self.root), self.exclude] if self.exclude else []) + repr(list(map(str, self.set_apart)))

    def index(self, folder: Path, kind: str, build: Callable[[], Listing], made_of: str = "") -> Indexed:
        return cached(folder, kind + self.view, lambda: build().indexed(), made_of)

    def split(self, folder: Path, indexed: Indexed) -> Split:
        return split_from_index(folder, indexed)


# Class folders: an image's class is the name of its top folder.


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
