"""Images per CPU-second of imtrain's loader on its defaults, against timm's from folders and FFCV's from a pack.

Each loader runs in a process of its own, and the CPU time of all its processes counts. The first epoch fills the cache.
With TOUCH_GB=3, that much memory is used and freed just before it.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.common import compare, cpu_seconds, linked_data_set, memory_bytes, run
from imtrain.data.readers.folders import walk_images

BATCH, SIZE, SMALL_SIZE, QUALITY = 128, 224, 32, 90
LATER_EPOCHS = 2
WORKERS = 1  # With more, FFCV spends CPU time on waiting.
# imtrain's flags, and timm's name for the same policy.
POLICIES = {
    "crop and flip": ([], None),
    "AutoAugment": (["--auto_augment"], "original"),
    "RandAugment": (["--rand_augment", "9"], "rand-m9-mstd0.5-inc1"),
    "small": (["--input_image_size", str(SMALL_SIZE)], None),
}
# A suffix, a size, and the images in an epoch.
FORMATS = {"PNG": ("png", None, 1024), "12-megapixel": ("jpg", (4000, 3000), 256)}

Epoch = Callable[[], int]
HELD = contextlib.ExitStack()  # A loader stays open until it has been measured.


def imtrain_epoch(data: str, policy: str, *speed_flags: str) -> Epoch:
    from global_utils import parse_cmd_options
    from imtrain.config.initial import InitialFiles
    from imtrain.config.resolve import resolve_options
    from imtrain.data.loader import DataLoader
    from imtrain.distributed.comm import Node, ProcessGroup
    from imtrain.distributed.signals import StopSignal
    from imtrain.system.sizes import Size

    flags = ["--data_dir", data, "--save_dir", ".", "--dataloader_testing", *POLICIES[policy][0], *speed_flags]
    opt = parse_cmd_options([*flags, "--batch_size", str(BATCH)])
    comm = ProcessGroup(Node(cores=WORKERS))
    opt, splits = resolve_options(opt.replaced(run_seed=0), InitialFiles(), comm)
    size, epochs = Size.of(opt.input_image_size), itertools.count()
    unreadable_list = Path(HELD.enter_context(tempfile.TemporaryDirectory()), "unreadable.txt")
    loader = DataLoader(opt, splits.splits, size, comm, StopSignal(owns_process=True), unreadable_list)
    HELD.callback(loader.close)

    def epoch() -> int:
        number = next(epochs)
        batches = loader.prefetcher.batches("train", loader.sampler.batches(number), size, number)
        return sum(len(batch.pixels) for batch in batches)

    return epoch


def timm_epoch(data: str, policy: str) -> Epoch:
    import timm.data
    import torch

    size = SMALL_SIZE if policy == "small" else SIZE
    reader = "wds/" if Path(data, "_info.json").exists() else ""
    loader = timm.data.create_loader(
        timm.data.create_dataset(reader, data, "train", is_training=True, batch_size=BATCH),
        (3, size, size),
        BATCH,
        is_training=True,
        auto_augment=POLICIES[policy][1],
        color_jitter=0,
        interpolation="bilinear",
        num_workers=WORKERS,
        device=torch.device("cpu"),
    )
    # The inner loader gives uint8 batches; normalising is the device's work on both sides.
    return lambda: sum(len(images) for images, _ in loader.loader)


def ffcv_epoch(file: str, policy: str) -> Epoch:
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import OrderOption, Prefetcher
    from ffcv.transforms import RandomHorizontalFlip, ToTensor

    images = [RandomResizedCropRGBImageDecoder((SIZE, SIZE)), RandomHorizontalFlip(), ToTensor()]
    pipelines = {"image": images, "label": [IntDecoder(), ToTensor()]}
    loader = Prefetcher(file, BATCH, WORKERS, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: sum(len(images) for images, _ in loader)


def write_ffcv(data: str, file: str, side: str) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.reader import Reader
    from ffcv.writer import DatasetWriter
    from torchvision.datasets import ImageFolder

    fields = {"image": RGBImageField("jpg", int(side), jpeg_quality=QUALITY), "label": IntField()}
    DatasetWriter(file, fields).from_indexed_dataset(ImageFolder(f"{data}/train"))
    print("\n", Reader(file).alloc_table["size"].mean() / 1000)  # Without the padding of its pages.


def peak_megabytes(epoch: Epoch) -> float:
    """In an epoch of its own, since looking takes CPU time."""
    peak, is_over = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not peak or not is_over.wait(0.1):
            peak = max(peak, memory_bytes())

    (watcher := threading.Thread(target=watch)).start()
    epoch()
    is_over.set()
    watcher.join()
    return peak / 1e6


def measure(loader: str, data: str, policy: str, *speed_flags: str) -> dict[str, float]:
    epochs: dict[str, Callable[..., Epoch]] = {"imtrain": imtrain_epoch, "timm": timm_epoch, "ffcv": ffcv_epoch}
    epoch, figures = epochs[loader](data, policy, *speed_flags), {}
    # A virtual machine may fetch each unused page from its host, at ten times the usual cost.
    bytearray(b"x") * int(float(os.environ.get("TOUCH_GB", 0)) * 1e9)
    for name, count in ("first epoch", 1), ("later epochs", LATER_EPOCHS):
        before = cpu_seconds()
        figures[name] = sum(epoch() for _ in range(count)) / (cpu_seconds() - before)
    figures["peak memory, MB"] = peak_megabytes(epoch)
    HELD.close()
    return figures


def child(python: str, *arguments: object) -> Any:
    return json.loads(run([python, "-m", "benchmarks.loader", "child", *arguments]).output.splitlines()[-1])


def throughput(python: str, loader: str, data: Path, policy: str, *speed_flags: str, **more: float) -> dict[str, float]:
    return child(python, loader, data, policy, *speed_flags) | more


def versus_timm(title: str, data: Path, policy: str, repeats: int) -> None:
    own, theirs = (partial(throughput, sys.executable, name, data, policy) for name in ("imtrain", "timm"))
    compare(
        title, {"imtrain": own, "imtrain, --cache off": partial(own, "--cache", "off"), "timm": theirs}, repeats, "timm"
    )


def converted(images: Path, out: Path, suffix: str, size: tuple[int, int] | None, count: int) -> Path:
    """A data set of that many images in another format, made from an eighth as many photographs."""
    if suffix == "heic":
        from pillow_heif import register_heif_opener  # imtrain's own HEIC library cannot write such files.

        register_heif_opener()
    (out / "images").mkdir(parents=True)
    for number, file in enumerate(walk_images(str(images), f"{images}/", [])[: count // 8]):
        image = Image.open(file).convert("RGB")
        (image.resize(size) if size else image).save(out / f"images/{number}.{suffix}", quality=92)
    return linked_data_set(out / "images", out / "data", count, 10)


def versus_ffcv(args: argparse.Namespace, data: Path, side: int) -> None:
    pack, beton = data.with_name(f"pack{side}"), data.with_name(f"{side}.beton")
    run([sys.executable, "-m", "imtrain.pack", data, pack, "--max_side", side, "--quality", QUALITY])
    own_kb = sum(file.stat().st_size for file in pack.glob("train*")) / args.count / 1000
    ffcv_kb = child(args.ffcv_python, "write", data, beton, side)
    own = partial(throughput, sys.executable, "imtrain", pack, "crop and flip", "--cache", "off", kB_per_image=own_kb)
    theirs = partial(throughput, args.ffcv_python, "ffcv", beton, "crop and flip", kB_per_image=ffcv_kb)
    compare(f"Pack, side {side}, quality {QUALITY}, not cached", {"imtrain": own, "FFCV": theirs}, args.repeats)


def main() -> None:
    if sys.argv[1:2] == ["child"]:
        return write_ffcv(*sys.argv[3:]) if sys.argv[2] == "write" else print(json.dumps(measure(*sys.argv[2:])))
    policies = [name for name in POLICIES if name != "small"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEG photographs, at any depth")
    parser.add_argument("--count", type=int, default=2816, help="images in an epoch")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--policies", nargs="*", choices=policies, default=policies)
    parser.add_argument("--formats", nargs="*", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--cifar", type=Path, help="CIFAR-10 as class folders, for the row of small images")
    parser.add_argument("--ffcv_python", help="a Python that has FFCV, for the pack rows")
    parser.add_argument("--sides", type=int, nargs="+", default=[500, 400])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        data = linked_data_set(args.images, Path(work, "data"), args.count, 10)
        for policy in args.policies:
            versus_timm(f"Folders, {policy}", data, policy, args.repeats)
        for name in args.formats:
            versus_timm(name, converted(args.images, Path(work, name), *FORMATS[name]), "crop and flip", args.repeats)
        if args.cifar:
            versus_timm(f"CIFAR-10 at {SMALL_SIZE} px", args.cifar, "small", args.repeats)
        for side in args.sides if args.ffcv_python else []:
            versus_ffcv(args, data, side)


if __name__ == "__main__":
    main()
