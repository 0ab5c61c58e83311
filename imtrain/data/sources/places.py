"""What a path holds: folders of images, the same in zips or tars, or shards."""

from pathlib import Path
from typing import NamedTuple

from imtrain.data.sources.archive_formats import COLUMNAR
from imtrain.data.sources.archive_trees import ArchiveTree
from imtrain.data.sources.archives import Archives
from imtrain.data.sources.flags import SourceFlags
from imtrain.data.sources.shards import find_shards
from imtrain.data.sources.split_folders import Layout
from imtrain.data.sources.split_names import SPLITS
from imtrain.data.sources.trees import ARCHIVE_SUFFIXES, Tree
from imtrain.system.errors import UserError

ARCHIVE_DEPTH = 4


class Place(NamedTuple):
    tree: Tree
    shards: list[Path]
    unopened: list[Path]
    """Archives that lie beside the data."""


def _archives_in(tree: Tree, folder: Path, depth: int) -> list[Path]:
    """Less what Hugging Face keeps beside a set that it has saved."""
    files = [file for file in tree.files(folder, ARCHIVE_SUFFIXES) if not file.match("cache-*.arrow")]
    deeper = [folder / name for name in tree.subfolders(folder) if depth and not tree.has_own_images(folder / name)]
    return [file for file in files if file not in tree.set_apart] + [
        file for each in deeper for file in _archives_in(tree, each, depth - 1)
    ]


def open_place(root: Path, flags: SourceFlags, flag: str) -> Place:
    if not root.exists():
        raise UserError(f"there is no folder {root}. Check {flag}.")
    set_apart = [Path(folder) for folder in (flags.val_dir, flags.test_dir) if folder and Path(folder) != root]
    disk = Tree(root, flags.exclude or [], set_apart)
    if root.is_file():
        archives, has_folders, is_settled = [root] if root.name.lower().endswith(ARCHIVE_SUFFIXES) else [], False, False
    else:
        layout = Layout(disk, flags)
        has_list = any(map(flags.list_of, SPLITS)) and disk.holds_images(root)
        has_folders, is_settled = layout.has_folders, bool(layout.by_split) or has_list
        archives = _archives_in(disk, root, 0 if is_settled else ARCHIVE_DEPTH)
    of_files = [file for file in archives if file.suffix.lower() not in COLUMNAR]

    if not is_settled and (shards := find_shards(archives, flags)):
        if has_folders:
            raise UserError(f"{root} holds both {shards[0].name} and folders of images. Leave one out with --exclude.")
        return Place(disk, shards, [file for file in of_files if file not in shards])
    if of_files and not (is_settled or has_folders):
        return Place(ArchiveTree(Archives(of_files, root, flags, are_shards=False), disk.exclude, set_apart), [], [])
    if root.is_file():
        raise UserError(f"{root} is no folder or archive of images. Check {flag}. A table goes to --train_list.")
    return Place(disk, [], of_files)
