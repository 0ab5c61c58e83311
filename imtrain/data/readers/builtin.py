"""The built-in data sets: the generated demo, CIFAR and Fashion-MNIST."""

import colorsys
import dataclasses
import math
import random
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from imtrain.data.readers.split import Names, Split
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import cache_dir, cache_lock, writing_to

PREPROCESSING: dict[str, dict[str, Any]] = {
    "demo": {"input_image_size": 32},
    "cifar10": {"input_image_size": 32, "mean": [0.4914, 0.4822, 0.4465], "std": [0.2470, 0.2435, 0.2616]},
    "cifar100": {"input_image_size": 32, "mean": [0.5071, 0.4865, 0.4409], "std": [0.2673, 0.2564, 0.2762]},
    "fashion_mnist": {"input_image_size": 28, "mean": [0.2860] * 3, "std": [0.3530] * 3},
}
TORCHVISION_CLASSES = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion_mnist": "FashionMNIST"}

# Each shape is given by the distances of its corners from the centre, at equal angles.
DEMO_SHAPES: dict[str, list[float]] = {
    "circle": [1] * 32,
    "cross": [1, 0.25] * 4,
    "square": [1] * 4,
    "star": [1, 0.45] * 5,
    "triangle": [1] * 3,
}
DEMO_IMAGES_PER_CLASS = {"train": 800, "val": 100}


def torchvision_split(dataset: str, folder: Path, train: bool) -> Split:
    """Read a split of a torchvision data set, downloading it into `folder` if necessary."""
    import torchvision.datasets

    dataset_class = getattr(torchvision.datasets, TORCHVISION_CLASSES[dataset])
    try:
        with cache_lock("download"):
            if dataset == "fashion_mnist":
                folder = _unpack_fashion_mnist(folder)
            source = dataset_class(folder, train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{dataset} is not in {folder} and cannot be downloaded ({first_line(error)}). "
            "Point --data_dir at its standard files."
        ) from error
    images = np.asarray(source.data)
    names = Names.of([f"{'train' if train else 'test'}/{row}" for row in range(len(images))])
    labels = np.asarray(source.targets).astype(np.int32)
    split = Split.whole(folder, names, labels, source.classes, images.__getitem__)
    return dataclasses.replace(split, kind=f"{dataset} {train}", version=str(zlib.crc32(images.tobytes())))


def _unpack_fashion_mnist(folder: Path) -> Path:
    """Unpack the four published archives into the cache folder, in the layout that torchvision expects."""
    from torchvision.datasets.utils import extract_archive

    archives = sorted(folder.glob("*-ubyte.gz"))
    if not archives:
        return folder
    unpacked = cache_dir() / "fashion_mnist_unpacked" / str(max(archive.stat().st_ctime_ns for archive in archives))
    raw, partial = unpacked / "FashionMNIST/raw", unpacked / "FashionMNIST/partial"
    if not raw.exists():
        partial.mkdir(parents=True, exist_ok=True)
        for archive in archives:
            extract_archive(archive, partial)
        partial.rename(raw)
    return unpacked


def _draw_shape(radii: list[float], rng: random.Random) -> Image.Image:
    side = 96  # Three times the final size, for smooth edges.

    def colour(low: float, high: float) -> tuple[int, ...]:
        return tuple(int(255 * value) for value in colorsys.hsv_to_rgb(rng.random(), 0.6, rng.uniform(low, high)))

    image = Image.new("RGB", (side, side), colour(0.05, 0.45))
    x, y, size = (side * rng.uniform(low, high) for low, high in ((0.4, 0.6), (0.4, 0.6), (0.27, 0.4)))
    rotation = rng.uniform(0, math.tau)
    angles = [rotation + math.tau * corner / len(radii) for corner in range(len(radii))]
    corners = [(x + size * r * math.cos(a), y + size * r * math.sin(a)) for r, a in zip(radii, angles, strict=True)]
    ImageDraw.Draw(image).polygon(corners, colour(0.65, 1))
    return image.reduce(3)


def demo_folder() -> Path:
    """Return the demo data set: class folders of coloured shapes, generated on first use."""
    folder, partial = cache_dir() / "demo-1", cache_dir() / "demo-1.partial"
    with cache_lock("demo"), writing_to(folder):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            rng = random.Random(0)
            for split, count in DEMO_IMAGES_PER_CLASS.items():
                for name, radii in DEMO_SHAPES.items():
                    (partial / split / name).mkdir(parents=True)
                    for number in range(count):
                        _draw_shape(radii, rng).save(partial / split / name / f"{number:04d}.jpg", quality=90)
            partial.rename(folder)
    return folder
