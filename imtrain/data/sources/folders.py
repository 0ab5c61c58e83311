"""Find the images below a folder. In class folders, an image's class is the name of its top folder."""

import os
from pathlib import Path

import numpy as np

from imtrain.data.sources.index import Listing, cached_split
from imtrain.data.sources.split import Split, normal_name, sorted_classes
from imtrain.system.errors import UserError

# HEIC cannot be decoded. It is listed so that such files are reported, and not passed over in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
)
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """What a folder holds, less the hidden files and those that operating systems leave."""
    try:
        with os.scandir(folder) as found:
            return [entry for entry in found if entry.name[0] != "." and entry.name not in SYSTEM_FOLDERS]
    except OSError as error:
        raise UserError(f"cannot read the folder {folder}: {error.strerror}. Check its path and rights.") from error


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in entries(folder) if entry.is_dir())


def is_image_name(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def walk_images(folder: str, prefix: str, visited: list[str], ancestors: tuple[str, ...] = ()) -> list[str]:
    """The images at any depth, sorted, as `prefix` + relative path. Adds each folder that it reads to `visited`."""
    real = os.path.realpath(folder)
    if real in ancestors:  # A symbolic link that leads back up.
        return []
    visited.append(folder)
    names = []
    for entry in entries(folder):
        if entry.is_dir():
            names += walk_images(entry.path, f"{prefix}{entry.name}/", visited, (*ancestors, real))
        elif entry.name.lower().endswith(EXTENSIONS):
            names.append(prefix + entry.name)
        elif entry.is_symlink():  # Its target may come back, as a folder.
            visited.append(entry.path)
    return sorted(names)


def _list_class_folders(root: Path) -> Listing:
    folders = subfolders(root)
    classes = sorted_classes(map(normal_name, folders))
    number = {name: label for label, name in enumerate(classes)}
    visited = [str(root), *(entry.path for entry in entries(root) if entry.is_symlink())]
    images = [walk_images(str(root / name), f"{name}/", visited, (os.path.realpath(root),)) for name in folders]
    labels = np.repeat(np.array([number[normal_name(name)] for name in folders], np.int32), list(map(len, images)))
    return Listing([name for group in images for name in group], labels, classes, visited)


def scan_class_folders(root: Path) -> Split:
    return cached_split(root, "folders", lambda: _list_class_folders(root))
