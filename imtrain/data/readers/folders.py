"""Walk a data folder, and read class folders, in which an image's class is the name of its top-level folder."""

import fnmatch
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imtrain.data.readers.index import IndexEntry, Listing, cached_entry
from imtrain.data.readers.split import Split, is_split_name, normal_name, normal_number, sorted_classes, split_of
from imtrain.system.errors import UserError, join_first_few

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif", ".hif"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".txt", ".lst")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".parquet", ".arrow")
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
GENERIC_FOLDERS = ("images", "imgs", "img", "jpegimages")  # These are not class names.
UNLABELLED_FOLDER = re.compile(r"un(label+ed|sorted)", re.IGNORECASE)
MASK_FILE = re.compile(r"(.+)[_-]mask(?:_\d+)?\.\w+", re.IGNORECASE)
FOLDERS_KIND = "folders"  # How `Split.kind` begins for class folders.


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is hidden, or was created by an operating system."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if not is_hidden(entry.name))
    except OSError as error:
        raise UserError(
            f"cannot read the folder {folder}: {error.strerror}. Check its path and permissions."
        ) from error


def walk_images(folder: str, prefix: str, visited: list[str], ancestors: tuple[str, ...] = ()) -> list[str]:
    """List the images at any depth, sorted, as `prefix` + relative path. Each folder read is appended to `visited`."""
    real = os.path.realpath(folder)
    if real in ancestors:  # A symbolic link to a parent folder.
        return []
    visited.append(folder)
    names = []
    for entry in list(_entries(folder)):  # The list keeps only one folder open at a time.
        if entry.is_dir():
            names += walk_images(entry.path, f"{prefix}{entry.name}/", visited, (*ancestors, real))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            names.append(prefix + entry.name)
        elif entry.is_symlink():  # A broken link may point to a folder later.
            visited.append(entry.path)
    return sorted(names)


def _compile_exclude(patterns: Sequence[str]) -> re.Pattern[str]:
    """A pattern that matches a folder also matches its contents. A pattern without a slash matches at any depth."""
    globs = []
    for pattern in (each.removeprefix("./").rstrip("/") for each in patterns):
        globs += [pattern] if "/" in pattern else [pattern, f"*/{pattern}"]
    return re.compile("|".join(fnmatch.translate(glob + below) for glob in globs for below in ("", "/*")) or "(?!)")


class FolderEntries(NamedTuple):
    """The names directly inside one folder, without its images."""

    folders: list[str]
    files: Sequence[str] = ()
    """Tables and archives."""
    broken_links: Sequence[str] = ()


class Tree:
    """The folders and files under `root`. The subclass `ArchiveTree` gives the same view of archives.

    `exclude` has the --exclude patterns. The folders in `reserved` are skipped because they are another split.
    """

    def __init__(self, root: Path, exclude: Sequence[str] = (), reserved: Sequence[Path] = ()) -> None:
        self.root, self.exclude, self.reserved = root, list(exclude), list(reserved)
        self.prefix, self.pattern = os.path.join(root, ""), _compile_exclude(exclude)
        self.scanned: dict[Path, FolderEntries] = {}
        self.cache_key = repr([str(root), self.exclude] if exclude else []) + repr(list(map(str, reserved)))

    def is_excluded(self, path: str) -> bool:
        return bool(self.exclude and self.pattern.match(path.removeprefix(self.prefix)))

    def has_folder(self, folder: Path) -> bool:
        return folder.is_dir()

    def scan_folder(self, folder: Path) -> FolderEntries:
        entries = list(_entries(folder))
        ancestors = {os.path.realpath(each) for each in (folder, *folder.parents)}  # Links to these would loop.
        folders = [each for each in entries if each.is_dir()]
        others = [each for each in entries if not (is_image_name(each.name) or each.is_dir())]
        return FolderEntries(
            [each.name for each in folders if not (each.is_symlink() and os.path.realpath(each.path) in ancestors)],
            [each.name for each in others if each.name.lower().endswith(TABLE_SUFFIXES + ARCHIVE_SUFFIXES)],
            [each.name for each in others if each.is_symlink() and not os.path.exists(each.path)],
        )

    def entries(self, folder: Path) -> FolderEntries:
        if folder not in self.scanned:
            self.scanned[folder] = self.scan_folder(folder)
        return self.scanned[folder]

    def subfolders(self, folder: Path) -> list[str]:
        names = sorted(self.entries(folder).folders)
        return [n for n in names if folder / n not in self.reserved and not self.is_excluded(f"{folder / n}/")]

    def files(self, folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
        paths = [folder / name for name in sorted(self.entries(folder).files) if name.lower().endswith(suffixes)]
        return [path for path in paths if not self.is_excluded(str(path))]

    def has_loose_images(self, folder: Path) -> bool:
        """Whether there are images directly in the folder."""
        return any(is_image_name(each.name) and not self.is_excluded(each.path) for each in _entries(folder))

    def has_images(self, folder: Path) -> bool:
        """Whether there are images at any depth."""
        return self.has_loose_images(folder) or bool(self.image_folders(folder, 1))

    def image_folders(self, folder: Path, limit: int | None = None) -> list[str]:
        """The subfolders that contain images. A `limit` avoids looking into a thousand class folders."""
        found = (name for name in self.subfolders(folder) if self.has_images(folder / name))
        return list(itertools.islice(found, limit))

    def all_images(self, folder: Path, visited: list[str]) -> list[str]:
        """The sorted relative paths of the images at any depth, including excluded ones."""
        return walk_images(str(folder), "", visited, tuple(map(os.path.realpath, folder.parents)))

    def images(self, folder: Path, visited: list[str]) -> list[str]:
        names = self.all_images(folder, visited)
        return [name for name in names if not self.is_excluded(f"{folder}/{name}")] if self.exclude else names

    def index(self, folder: Path, kind: str, build: Callable[[], Listing], depends_on: str = "") -> IndexEntry:
        """Return the cached listing of a folder, calling `build` if it is out of date."""
        return cached_entry(folder, kind + self.cache_key, lambda: build().to_entry(), depends_on)

    def split(self, folder: Path, entry: IndexEntry) -> Split:
        return entry.to_split(folder)


def _class_name(folder: str) -> str:
    """The class of a folder, or of an archive that takes a folder's place."""
    suffix = next((suffix for suffix in ARCHIVE_SUFFIXES if folder.lower().endswith(suffix)), "")
    return normal_name(folder[: len(folder) - len(suffix)])


def folder_classes(tree: Tree, root: Path) -> list[str]:
    """The sorted classes of the folders in `root`. `0` and `00` are one class."""
    return sorted_classes({normal_number(name): name for name in map(_class_name, tree.subfolders(root))}.values())


def list_class_folders(tree: Tree, root: Path) -> Listing:
    folders, classes = tree.subfolders(root), folder_classes(tree, root)
    label_of = {normal_number(name): label for label, name in enumerate(classes)}
    visited = [str(root), *(str(root / name) for name in (*folders, *tree.entries(root).broken_links))]
    images = [[f"{folder}/{name}" for name in tree.images(root / folder, visited)] for folder in folders]
    labels = np.array([label_of[normal_number(_class_name(name))] for name in folders], np.int32)
    names = [name for in_folder in images for name in in_folder]
    nested = next((name for in_folder in images for name in in_folder[:1] if name.count("/") > 1), None)
    notes = (f"The classes are the top-level folders in {root.name}/, also for nested images such as {nested}.",)
    return Listing(names, labels.repeat(list(map(len, images))), classes, visited, notes=notes if nested else ())


def class_folders(tree: Tree, root: Path) -> Split:
    """Read the folders in `root` as classes, without checking that they look like classes."""
    return tree.split(root, tree.index(root, FOLDERS_KIND, lambda: list_class_folders(tree, root)))


def is_class_folders(split: Split) -> bool:
    return split.kind.startswith(FOLDERS_KIND)


def check_folders_are_classes(names: list[str], root: Path) -> None:
    """Raise an error if the top-level folders may be something other than classes. `names` are the image paths."""
    folders = {tuple(folder.split("/")[:2]) for folder in {name.rpartition("/")[0] for name in names}}
    children: dict[str, set[str]] = {}
    for outer, *inner in sorted(folders):
        children.setdefault(outer, set()).update(inner)
    override = f"If the folders in {root} are the classes, pass it as --train_dir."

    for outer, inner_names in children.items():
        if len(repeated := sorted(inner_names & children.keys() - {outer})) >= 2:
            raise UserError(
                f"{root / outer} contains {join_first_few(repeated)} again, so it looks like a copy or a split. "
                f"Skip it with --exclude '{outer}/*', or pass it as --val_dir. {override}"
            )
    counts = Counter(name for inner_names in children.values() for name in inner_names)
    if len(shared := sorted(name for name, count in counts.items() if count >= 2)) >= 2:
        raise UserError(
            f"{join_first_few(list(children), 3)} have the same subfolders ({join_first_few(shared)}), "
            "so either level may be the "
            f"classes. {override} If they are splits, pass one as --train_dir and one as --val_dir. "
            "If the subfolders are the classes, list the image paths in a --train_list. "
            "Skip masks and similar folders with --exclude '*/masks/*'."
        )
    for outer, inner_names in children.items():
        is_split = split_of(outer) in ("val", "test") and (inner_names or is_split_name(outer))
        if is_split or UNLABELLED_FOLDER.fullmatch(outer):
            raise UserError(
                f"{root / outer} does not look like a class. Skip it with --exclude '{outer}/*', "
                f"or pass it as --val_dir or --test_dir. {override}"
            )
    if len(children) > 1 and (generic := [name for name in children if name.lower() in GENERIC_FOLDERS]):
        raise UserError(
            f"{root / generic[0]} does not look like a class. Pass a table of labels as --train_list. {override}"
        )
    if masked := [match[1] for name in names if "mask" in name.lower() and (match := MASK_FILE.fullmatch(name))]:
        if pairs := sorted(set(masked) & {name.rpartition(".")[0] for name in names}):
            raise UserError(
                f"{root / pairs[0]} has a mask next to it. Skip masks with --exclude '*mask*.*'. "
                f"To train on them too, pass {root} as --train_dir."
            )


def is_order_ambiguous(split: Split) -> bool:
    """Whether libraries number these class folders differently. torchvision sorts as text, and timm naturally."""

    def natural(name: str) -> list[int | str]:
        return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name.lower())]

    classes = split.classes
    return is_class_folders(split) and not classes == sorted(classes) == sorted(classes, key=natural)
