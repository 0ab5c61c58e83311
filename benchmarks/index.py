"""Start-up on a large folder against torchvision's ImageFolder, and a worker's memory over an epoch's indices."""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from torchvision.datasets import ImageFolder

from benchmarks.common import compare
from imtrain.config.options import data_options
from imtrain.data.readers.discover import find_source
from imtrain.data.readers.index import SETTLED_NS
from imtrain.data.readers.split import Split
from imtrain.data.workers import WorkerPool

CLASSES = 1000


def make_folders(root: Path, files: int) -> None:
    for label in range(CLASSES):
        (folder := root / f"n{label:08d}").mkdir(parents=True)
        (first := folder / f"n{label:08d}_0.JPEG").touch()
        for number in range(1, files // CLASSES):
            os.link(first, folder / f"n{label:08d}_{number}.JPEG")
    time.sleep(SETTLED_NS / 1e9)


def scan_class_folders(root: Path) -> Split:
    """All that a start does to learn its images' names."""
    source = find_source(data_options(data_dir=str(root)))
    assert source.train is not None
    source.notes([split := source.train()])
    return split


def worker_growth(split: Split) -> float:
    def walk(_: None) -> float:
        before = psutil.Process().memory_full_info().uss
        for index in np.random.permutation(len(split)):
            split.path(index), split.labels[index]
        return (psutil.Process().memory_full_info().uss - before) / 1e6

    pool = WorkerPool(walk, 1)
    growth = pool.result(pool.submit(None))
    pool.close()
    return growth


def timed(scan: Callable[[Path], object], root: Path, cache_to_clear: Path | None = None) -> dict[str, float]:
    if cache_to_clear:
        shutil.rmtree(cache_to_clear, ignore_errors=True)
    started = time.perf_counter()
    scan(root)
    return {"seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[128_000, 1_280_000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for files in args.files:
        with tempfile.TemporaryDirectory() as work:
            root, cache = Path(work, "train"), Path(work, "cache")
            os.environ["IMTRAIN_CACHE"] = str(cache)
            make_folders(root, files)
            contenders: dict[str, Callable[[], dict[str, float]]] = {
                "ImageFolder": partial(timed, ImageFolder, root),
                "imtrain, first scan": partial(timed, scan_class_folders, root, cache),
                "imtrain, second start": partial(timed, scan_class_folders, root),
            }
            compare(f"{files:,} files", contenders, args.repeats)
            print(f"  A worker's private memory grows by {worker_growth(scan_class_folders(root)):.1f} MB")


if __name__ == "__main__":
    main()
