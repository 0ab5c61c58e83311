"""Images per CPU-second of imtrain's loader, against timm's from folders and FFCV's from a pack.

Each loader runs in a process of its own. The first epoch warms up; the CPU time of all processes counts in the second.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common import compare, cpu_seconds, linked_data_set, run

BATCH, SIZE, QUALITY = 128, 224, 90
WORKERS = 1  # With more, FFCV spends CPU time on waiting.
# imtrain's flags, and timm's name for the same policy.
POLICIES = {
    "crop and flip": ([], None),
    "AutoAugment": (["--auto_augment"], "original"),
    "RandAugment": (["--rand_augment", "9"], "rand-m9-mstd0.5-inc1"),
}

Epoch = Callable[[], int]
HELD = contextlib.ExitStack()  # A loader stays open until it has been measured.


def imtrain_epoch(data: str, policy: str) -> Epoch:
    from global_utils import parse_cmd_options
    from imtrain.cluster.interface import Cluster, Node
    from imtrain.options.assignments import Assignment
    from imtrain.options.feeding import build_sampler, open_feed
    from imtrain.options.plan import make_plan
    from imtrain.options.start import Start

    flags = ["--data_dir", data, "--save_dir", ".", "--dataloader_testing", "--cache", "off", *POLICIES[policy][0]]
    opt = parse_cmd_options([*flags, "--batch_size", str(BATCH)])
    plan = make_plan(Assignment(opt, ".", 0), Start(), Cluster(Node(cores=WORKERS)))
    loader = HELD.enter_context(open_feed(plan, plan.preprocessing.size)).loader
    sampler, epochs = build_sampler(plan), iter(range(2))

    def epoch() -> int:
        number = next(epochs)
        requests = [update.batches[0] for update in sampler.updates(number)]
        return sum(len(batch.pixels) for batch in loader.batches("train", requests, plan.preprocessing.size, number))

    return epoch


def timm_epoch(data: str, policy: str) -> Epoch:
    import timm.data
    import torch
    from PIL import Image

    reader = "wds/" if Path(data, "_info.json").exists() else ""
    loader = timm.data.create_loader(
        timm.data.create_dataset(reader, data, "train", is_training=True, batch_size=BATCH),
        (3, SIZE, SIZE),
        BATCH,
        is_training=True,
        auto_augment=POLICIES[policy][1],
        color_jitter=0,
        interpolation="bilinear",
        num_workers=WORKERS,
        device=torch.device("cpu"),
    )
    # The same work as imtrain's: its policies sample the nearest pixel. No flag of timm's train.py can ask for this.
    for transform in loader.dataset.transform.transforms:
        for op in getattr(transform, "ops", None) or [op for pair in getattr(transform, "policy", []) for op in pair]:
            op.kwargs["resample"] = Image.Resampling.NEAREST
    # The inner loader gives uint8 batches; normalising is the device's work on both sides.
    return lambda: sum(len(images) for images, _ in loader.loader)


def ffcv_epoch(file: str, policy: str) -> Epoch:
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor

    images = [RandomResizedCropRGBImageDecoder((SIZE, SIZE)), RandomHorizontalFlip(), ToTensor()]
    pipelines = {"image": images, "label": [IntDecoder(), ToTensor()]}
    loader = Loader(file, BATCH, WORKERS, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: sum(len(images) for images, _ in loader)


def write_ffcv(data: str, file: str, side: str) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.reader import Reader
    from ffcv.writer import DatasetWriter
    from torchvision.datasets import ImageFolder

    fields = {"image": RGBImageField("jpg", int(side), jpeg_quality=QUALITY), "label": IntField()}
    DatasetWriter(file, fields).from_indexed_dataset(ImageFolder(f"{data}/train"))
    print("\n", Reader(file).alloc_table["size"].mean() / 1000)  # Without the padding of its pages.


def measure(loader: str, data: str, policy: str) -> None:
    epoch = {"imtrain": imtrain_epoch, "timm": timm_epoch, "ffcv": ffcv_epoch}[loader](data, policy)
    epoch()
    before = cpu_seconds()
    print(epoch() / (cpu_seconds() - before))
    HELD.close()


def child(python: str, *arguments: object) -> float:
    return float(run([python, "-m", "benchmarks.loader", "child", *arguments]).output.split()[-1])


def rate(python: str, loader: str, data: Path, policy: str, **more: float) -> dict[str, float]:
    return {"images per CPU-second": child(python, loader, data, policy)} | more


def main() -> None:
    if sys.argv[1:2] == ["child"]:
        return write_ffcv(*sys.argv[3:]) if sys.argv[2] == "write" else measure(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEG photographs, at any depth")
    parser.add_argument("--count", type=int, default=3072, help="images in an epoch")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--policies", nargs="*", choices=list(POLICIES), default=list(POLICIES))
    parser.add_argument("--ffcv_python", help="a Python that has FFCV, for the pack rows")
    parser.add_argument("--sides", type=int, nargs="+", default=[500, 400])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        data = linked_data_set(args.images, Path(work, "data"), args.count, 10)
        for policy in args.policies:
            loaders = {name: partial(rate, sys.executable, name, data, policy) for name in ("imtrain", "timm")}
            compare(f"Folders, {policy}", dict(loaders), args.repeats)
        for side in args.sides if args.ffcv_python else []:
            pack, beton = Path(work, f"pack{side}"), Path(work, f"{side}.beton")
            run([sys.executable, "-m", "imtrain.pack", data, pack, "--max_side", side, "--quality", QUALITY])
            own_kb = sum(file.stat().st_size for file in pack.glob("train*")) / args.count / 1000
            ffcv_kb = child(args.ffcv_python, "write", data, beton, side)
            loaders = {
                "imtrain": partial(rate, sys.executable, "imtrain", pack, "crop and flip", kB_per_image=own_kb),
                "FFCV": partial(rate, args.ffcv_python, "ffcv", beton, "crop and flip", kB_per_image=ffcv_kb),
            }
            compare(f"Pack, side {side}, quality {QUALITY}", dict(loaders), args.repeats)


if __name__ == "__main__":
    main()
