"""Whole training commands of imtrain against timm's train.py, on the same images, cores and device.

The steady rate is taken from the end of the first epoch to the end of the last, so validation and saving count too.
The labels of `photos` are arbitrary, so its top-1 means nothing.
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

import torch

from benchmarks.common import TRAIN, compare, last_logged_rate, linked_data_set, run
from imtrain.system.hardware import core_share

Figures = dict[str, float]


def timed_command(command: list[object], log: Path, images: int, column: str, memory: bool) -> Figures:
    """Both scripts add a row to a CSV file when an epoch ends."""
    ends: dict[int, float] = {}
    finished = threading.Event()

    def rows() -> list[dict[str, str]]:
        return list(csv.DictReader(log.read_text().splitlines())) if log.exists() else []

    def watch() -> None:
        while not finished.wait(0.02):
            ends.setdefault(len(rows()), time.perf_counter())

    threading.Thread(target=watch, daemon=True).start()
    done = run(command, memory)
    finished.set()
    epochs = len(rows())
    figures = {"whole runs per hour": 3600 / done.seconds, "top-1": float(rows()[-1][column])}
    figures |= {"peak memory, MB": done.peak_mb} if memory else {}
    return figures | ({"steady images/s": images * (epochs - 1) / (ends[epochs] - ends[1])} if epochs > 1 else {})


def rate_inside_epoch(out: str) -> Figures:
    return {"images/s inside epoch": last_logged_rate(Path(out))}


def imtrain(data: Path, images: int, memory: bool, *flags: object) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        command = [*TRAIN, "--data_dir", data, "--save_dir", out, "--label_smoothing", "--wd", 5e-4, *flags]
        return timed_command(command, Path(out, "log.csv"), images, "val_top1", memory) | rate_inside_epoch(out)


def timm(checkout: Path, data: Path, images: int, memory: bool, *flags: object) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        command: list[object] = [sys.executable, checkout / "train.py", "--data-dir", data, "--num-classes", 10]
        command += ["--output", out, "--experiment", "run", "--weight-decay", 5e-4, "--warmup-epochs", 0]
        command += ["--color-jitter", 0, "--train-interpolation", "bilinear", "--checkpoint-hist", 1]
        command += ["--device", "cuda" if torch.cuda.is_available() else "cpu", *flags]
        return timed_command(command, Path(out, "run/summary.csv"), images, "eval_top1", memory)


TIMM_FAST = ["--amp", "--amp-dtype", "bfloat16", "--channels-last", "--opt-kwargs", "fused=True"]


def cifar(args: argparse.Namespace) -> None:
    images = sum(len(files) for _, _, files in os.walk(args.data / "train"))
    both = ["--epochs", args.epochs, "--lr", 0.1]
    own = ["--arch", "timm:resnet18", "--input_image_size", 32, "--batch_size", 128, "--nesterov", *both]
    theirs = ["--model", "resnet18", "--img-size", 32, "-b", 128, "--val-split", "test", "--crop-pct", 1, *both]
    theirs += ["--scale", 0.75, 1]  # Its nearest to padding and cropping.
    peer = partial(timm, args.timm, args.data, images, True, *theirs)
    contenders: dict[str, Callable[[], Figures]] = {"imtrain": partial(imtrain, args.data, images, True, *own)}
    contenders |= {"timm, best flags": partial(peer, *TIMM_FAST, "-j", 1), "timm, defaults": peer}
    compare(f"CIFAR-10 JPEGs, ResNet-18, {args.epochs} epochs", contenders, args.repeats)


def photos(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as work:
        data = source = linked_data_set(args.data, Path(work, "data"), args.count, args.batch)
        if args.pack:
            run([sys.executable, "-m", "imtrain.pack", data, source := Path(work, "pack")])
        both = ["--epochs", args.epochs, "--lr", 0.02]
        own = ["--arch", f"timm:{args.model}", "--batch_size", args.batch, "--cache", "off", "--nesterov", *both]
        own += ["--workers_per_gpu", core_share(), "--compile", "on" if args.compile else "off"]
        theirs = ["--model", args.model, "-b", args.batch, "-j", core_share(), "--pin-mem", *TIMM_FAST, *both]
        theirs += ["--use-multi-epochs-loader", *(["--torchcompile"] if args.compile else [])]
        contenders: dict[str, Callable[[], Figures]] = {
            "imtrain": partial(imtrain, source, args.count, args.memory, *own),
            "timm, best flags": partial(timm, args.timm, data, args.count, args.memory, *theirs),
        }
        if args.pack:
            contenders["imtrain, no loader"] = partial(step_alone, data, *own)
        title = f"{args.model} at 224 px from {'a pack' if args.pack else 'folders'}{', compiled' * args.compile}"
        compare(title, contenders, args.repeats)


def step_alone(data: Path, *flags: object) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "benchmarks.step_alone", "--data_dir", data, "--save_dir", out]
        run([*command, "--label_smoothing", *flags, "--epochs", 2])
        return rate_inside_epoch(out)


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
    parser.add_argument("--pack", action="store_true", help="photos: imtrain reads a pack")
    parser.add_argument("--compile", action="store_true", help="photos: both use torch.compile")
    parser.add_argument("--memory", action="store_true", help="photos: watch the peak memory too")
    args = parser.parse_args()
    (cifar if args.work == "cifar" else photos)(args)


if __name__ == "__main__":
    main()
