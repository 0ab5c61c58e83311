"""Say which images below the data folder no split uses, and why."""

import os
import time
from collections import Counter
from pathlib import Path

import numpy as np

from imtrain.data.sources import folders
from imtrain.data.sources.index import Listing
from imtrain.data.sources.split import Split
from imtrain.data.sources.split_names import split_of
from imtrain.data.sources.trees import Tree
from imtrain.system.errors import UserError, some_of

EXCLUDED = "--exclude leaves them out"
UNLISTED = "no table gives them a label"
UNLABELLED = "they lie in no split's class folder"


def _unused_files(tree: Tree, splits: list[Split], skipped: list[Path], visited: list[str]) -> list[str]:
    """Class folders are used whole, so a million images in them need no second look."""
    by_folders = [] if tree.exclude else [Path(split.root) for split in splits if split.kind.startswith(folders.KIND)]
    listed = [split for split in splits if Path(split.root) not in by_folders]

    def below(folder: Path) -> list[str]:
        if folder in skipped:
            return []
        if not any(each.is_relative_to(folder) for each in (*by_folders, *skipped)):
            return [f"{folder}/{name}" for name in tree.all_images(folder, visited)]
        visited.append(str(folder))
        content = tree.content(folder)
        names = tree.all_images(folder, []) if tree.has_own_images(folder) else []
        inner = [] if folder in by_folders else [path for name in content.folders for path in below(folder / name)]
        return [f"{folder}/{name}" for name in names if "/" not in name] + inner

    unused = set(below(tree.root))
    for split in listed if unused else []:
        unused.difference_update(os.path.normpath(os.path.join(split.root, name)) for name in split.names)
    return sorted(unused)


def _reason(tree: Tree, path: str, has_table: bool) -> str:
    return EXCLUDED if tree.is_excluded(path) else UNLISTED if has_table else UNLABELLED


def _lines(tree: Tree, splits: list[Split], skipped: list[Path]) -> Listing:
    visited: list[str] = []
    paths = _unused_files(tree, splits, skipped, visited)
    for pattern in [] if skipped else tree.exclude:
        beside = [
            f"{at / name}" for at, content in tree.contents.items() for name in (*content.folders, *content.files)
        ]
        if not any(map(Tree(tree.root, [pattern]).is_excluded, (*paths, *beside, *(f"{path}/" for path in beside)))):
            raise UserError(
                f"--exclude {pattern!r} matches no image. It is a path below {tree.root}, with * for any text."
            )
    has_table = not all(split.kind.startswith(folders.KIND) for split in splits)
    counts: dict[str, Counter[str]] = {}
    for path in paths:
        counts.setdefault(_reason(tree, path, has_table), Counter())[os.path.dirname(path)] += 1
    lines = []
    for reason, by_folder in counts.items():
        names = _shortened([os.path.relpath(folder, tree.root) for folder in sorted(by_folder)])
        hint = " --test_list can label test images." if reason != EXCLUDED and "test" in map(split_of, names) else ""
        lines.append(f"Not used: {sum(by_folder.values()):,} images in {', '.join(names)}, as {reason}.{hint}")
    return Listing([], np.zeros(0, np.int32), [], visited, notes=tuple(lines))


def _shortened(names: list[str], most: int = 8) -> list[str]:
    """Too many folders are named by those above them."""
    for depth in range(max(name.count("/") for name in names), 0, -1):
        if len(names) > most:
            names = sorted({"/".join(name.split("/")[:depth]) for name in names})
    shown = ["the data folder itself" if name == "." else f"{name}/" for name in names]
    return shown if len(shown) <= 3 * most else [*shown[: 3 * most], f"and {len(shown) - 3 * most:,} more folders"]


def account_for_images(tree: Tree, splits: list[Split], skipped: list[Path], unopened: list[Path]) -> list[str]:
    """`skipped` is the training folder of an evaluation, which is not looked into."""
    kind = f"unused {[split.kind for split in splits]} {skipped}"
    versions = " ".join(split.version or str(time.time_ns()) for split in splits)
    lines = []
    if tree.has_folder(tree.root):
        lines += tree.index(tree.root, kind, lambda: _lines(tree, splits, skipped), versions).about["notes"]
    lines += [f"Not used: {folder}/, the training split." for folder in skipped]
    roots = [Path(split.root) for split in splits]
    if archives := [file.name for file in unopened if not any(root.is_relative_to(file) for root in roots)]:
        lines.append(f"Not opened: {some_of(archives)}.")
    links = [folder / name for folder, content in tree.contents.items() for name in content.dead_links]
    return lines + [f"Not used: {link}, a link to nothing." for link in links[:5]]
