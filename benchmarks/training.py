"""Whole training commands of imtrain against timm's train.py, on the same images, cores and device.

imtrain gets no speed flag. The steady throughput is taken from the end of the first epoch to the end of the last, so
validation and saving count too. `photos` times the first epochs of a long run, on arbitrary labels.
"""

import argparse
import csv
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common import TRAIN, compare, last_logged_throughput, linked_data_set, run
from imtrain.system.devices import choose_device, has_native_bf16
from imtrain.system.hardware import cores_per_rank

Figures = dict[str, float]
LONG_RUN_EPOCHS = 120
STEP_ALONE = [sys.executable, "-m", "benchmarks.step_alone"]


class Work(NamedTuple):
    data: Path
    images: int
    epochs: int
    """That are timed."""
    is_cut_short: bool
    watches_memory: bool


def timed_command(command: list[object], log: Path, column: str, work: Work) -> Figures:
    """Both scripts add a row to a CSV file when an epoch ends."""
    ends: dict[int, float] = {}
    has_enough, started = threading.Event(), time.perf_counter()

    def rows() -> list[dict[str, str]]:
        return list(csv.DictReader(log.read_text().splitlines())) if log.exists() else []

    def watch() -> None:
        while work.epochs not in ends:
            time.sleep(0.02)
            ends.setdefault(len(rows()), time.perf_counter())
        has_enough.set()

    threading.Thread(target=watch, daemon=True).start()
    done = run(command, work.watches_memory, until=has_enough if work.is_cut_short else None)
    has_enough.wait()
    seconds = ends[work.epochs] - started if work.is_cut_short else done.seconds
    figures = {"whole runs per hour": 3600 / seconds, "top-1": float(rows()[work.epochs - 1][column])}
    if work.watches_memory:
        figures["peak memory, MB"] = done.peak_mb
    if work.epochs > 1:
        figures["steady images/s"] = work.images * (work.epochs - 1) / (ends[work.epochs] - ends[1])
    return figures


def imtrain(start: list[str], work: Work, *flags: object) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        command = [*start, "--data_dir", work.data, "--save_dir", out, "--label_smoothing", "--wd", 5e-4, *flags]
        figures = timed_command(command, Path(out, "log.csv"), "val_top1", work)
        return figures | {"images/s inside epoch": last_logged_throughput(Path(out))}


def timm(checkout: Path, work: Work, *flags: object) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        command: list[object] = [sys.executable, checkout / "train.py", "--data-dir", work.data, "--num-classes", 10]
        command += ["--output", out, "--experiment", "run", "--weight-decay", 5e-4, "--warmup-epochs", 0]
        command += ["--color-jitter", 0, "--train-interpolation", "bilinear", "--checkpoint-hist", 1]
        command += ["--device", "cuda" if torch.cuda.is_available() else "cpu", *flags]
        return timed_command(command, Path(out, "run/summary.csv"), "eval_top1", work)


def timm_precision() -> list[str]:
    """Emulated bf16 is slower than fp32."""
    return ["--amp", "--amp-dtype", "bfloat16"] if has_native_bf16(choose_device()) else []


def timm_fast() -> list[str]:
    return [*timm_precision(), "--channels-last", "--opt-kwargs", "fused=True"]


def cifar(args: argparse.Namespace) -> None:
    images = sum(len(files) for _, _, files in os.walk(args.data / "train"))
    both = ["--epochs", args.epochs, "--lr", 0.1]
    own = ["--arch", "timm:resnet18", "--input_image_size", 32, "--batch_size", 128, "--nesterov", *both]
    theirs = ["--model", "resnet18", "--img-size", 32, "-b", 128, "--val-split", "test", "--crop-pct", 1, *both]
    theirs += ["--scale", 0.75, 1]  # Its nearest to padding and cropping.
    work = Work(args.data, images, args.epochs, is_cut_short=False, watches_memory=True)
    peer = partial(timm, args.timm, work, *theirs)
    contenders: dict[str, Callable[[], Figures]] = {"imtrain": partial(imtrain, TRAIN, work, *own)}
    contenders |= {"timm, best flags": partial(peer, *timm_fast(), "-j", 1), "timm, defaults": peer}
    compare(f"CIFAR-10 JPEGs, ResNet-18, {args.epochs} epochs", contenders, args.repeats)


def photos(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = linked_data_set(args.data, Path(folder), args.count, args.batch)
        work = Work(data, args.count, args.epochs, is_cut_short=True, watches_memory=args.memory)
        both = ["--epochs", LONG_RUN_EPOCHS, "--lr", 0.02]
        own = ["--arch", f"timm:{args.model}", "--batch_size", args.batch, "--nesterov", *both]
        theirs = ["--model", args.model, "-b", args.batch, "-j", cores_per_rank(), "--pin-mem", *timm_fast(), *both]
        theirs += ["--use-multi-epochs-loader", *(["--torchcompile"] if torch.cuda.is_available() else [])]
        contenders: dict[str, Callable[[], Figures]] = {
            "imtrain": partial(imtrain, TRAIN, work, *own),
            "timm, best flags": partial(timm, args.timm, work, *theirs),
        }
        if args.step_alone:
            contenders["imtrain, no loader"] = partial(imtrain, STEP_ALONE, work, *own)
        compare(f"{args.model} at 224 px from folders", contenders, args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("cifar", "photos"))
    parser.add_argument("data", type=Path, help="cifar: train/ and test/ of JPEG class folders; photos: any JPEGs")
    parser.add_argument("--timm", type=Path, required=True, help="a checkout of timm, for its train.py")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default="resnet18", help="photos: a name of timm's")
    parser.add_argument("--count", type=int, default=51200, help="photos: images in an epoch")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--step_alone", action="store_true", help="photos: imtrain without a loader too")
    parser.add_argument("--memory", action="store_true", help="photos: watch the peak memory too")
    args = parser.parse_args()
    (cifar if args.work == "cifar" else photos)(args)


if __name__ == "__main__":
    main()
