"""split.csv and left_out.csv: which image a run has used for what."""

import contextlib
import os
from collections.abc import Iterator

from imtrain.data.readers.load import MAX_GIVEN_IMAGES, DataSplits
from imtrain.data.readers.split import Split
from imtrain.data.workers import WorkerPool
from imtrain.results.run_dir import LEFT_OUT, SPLIT, RunDir
from imtrain.system.files import write_columns
from imtrain.system.hardware import worker_count

LONG_FILE_ROWS = 20_000


def paths_below(split: Split, data_dir: str | None) -> list[str]:
    folder = os.path.relpath(split.root, data_dir or split.root)
    prefix, names = "" if folder == "." else f"{folder}/", list(split.names)
    return [names[row] if names[row][0] == "/" else prefix + names[row] for row in split.rows.tolist()]


def _columns(parts: list[tuple[Split, str]], data_dir: str | None) -> Iterator[list[str]]:
    """The paths below `data_dir`, the labels, and each part's word."""
    paths, labels, words = [], [], []
    data_dir = data_dir or os.path.commonpath([split.root for split, _ in parts])
    for split, word in parts:
        paths += paths_below(split, data_dir)
        labels += split.label_texts()
        words += [word] * len(split)
    return iter((paths, labels, words))


def write_split_files(folder: RunDir, data: DataSplits, data_dir: str | None) -> None:
    used = [(split, "train" if data.evaluates_training_images else name) for name, split in data.splits.items()]
    if data.is_drawn or all(len(split) <= MAX_GIVEN_IMAGES for split, _ in used):
        write_columns(folder / SPLIT, ["path", "label", "split"], _columns(used, data_dir))
    else:
        (folder / SPLIT).unlink(missing_ok=True)
    if data.left_out:
        left_out = [(each.images, each.reason) for each in data.left_out]
        write_columns(folder / LEFT_OUT, ["path", "label", "reason"], _columns(left_out, data_dir))
    else:
        (folder / LEFT_OUT).unlink(missing_ok=True)


@contextlib.contextmanager
def writing_split_files(folder: RunDir, data: DataSplits, data_dir: str | None) -> Iterator[None]:
    """Long files are written by a process of their own, so that training starts at once."""
    if sum(data.sizes.values()) < LONG_FILE_ROWS:
        write_split_files(folder, data, data_dir)
        yield
        return
    with contextlib.closing(WorkerPool(lambda _: write_split_files(folder, data, data_dir), worker_count(1))) as pool:
        ticket = pool.submit(None)
        try:
            yield
        finally:
            pool.result(ticket)
