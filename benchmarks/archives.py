"""Loading from archives against folders and timm's WebDataset reader, and a run's memory with very many images.

It needs `pip install webdataset`.
"""

import argparse
import io
import json
import random
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.common import TRAIN, compare, linked_data_set, run
from benchmarks.loader import throughput

CLASSES, IMAGES_PER_SHARD = 10, 10_000
Samples = Iterator[tuple[bytes, int]]


def write_shards(samples: Samples, out: Path, split: str, per_shard: int) -> dict[str, object]:
    import webdataset

    out.mkdir(exist_ok=True)
    with webdataset.ShardWriter(f"{out}/{split}-%04d.tar", per_shard, verbose=0) as writer:
        for number, (image, label) in enumerate(samples):
            writer.write({"__key__": f"{number:08d}", "jpg": image, "cls": label})
    files = sorted(out.glob(f"{split}-*"))
    lengths = [min(per_shard, writer.total - per_shard * number) for number in range(len(files))]
    return {"name": split, "num_samples": writer.total, "filenames": [f.name for f in files], "shard_lengths": lengths}


def loading(images: Path, work: Path, count: int, repeats: int) -> None:
    folders, shards, splits = linked_data_set(images, work / "folders", count, 10), work / "shards", {}
    for split in "train", "val":
        files = sorted((folders / split).glob("*/*"))
        random.Random(0).shuffle(files)
        splits[split] = write_shards(((f.read_bytes(), int(f.parent.name[-1])) for f in files), shards, split, 512)
    (shards / "_info.json").write_text(json.dumps({"splits": splits}))
    with zipfile.ZipFile(work / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in folders.glob("*/*/*"):
            archive.write(file, file.relative_to(folders))
    sources = {
        "imtrain, tar shards": ("imtrain", shards),
        "imtrain, folders": ("imtrain", folders),
        "imtrain, deflated zip": ("imtrain", work / "set.zip"),
        "timm, tar shards": ("timm", shards),
    }
    contenders = {
        name: partial(
            throughput,
            sys.executable,
            *source,
            "crop and flip",
            *(["--cache", "off"] if source[0] == "imtrain" else []),
        )
        for name, source in sources.items()
    }
    compare("Loading, not cached", dict(contenders), repeats)


def tiny_images(count: int, start: int) -> Samples:
    """All different, by a number after the end of the JPEG."""
    Image.new("RGB", (8, 8)).save(jpeg := io.BytesIO(), "JPEG", optimize=True)
    return ((jpeg.getvalue() + b"%d\xff\xd9" % number, number % CLASSES) for number in range(start, start + count))


def write_tiny_set(kind: str, out: Path, count: int) -> None:
    import pyarrow.parquet

    out.mkdir()
    for split, samples in ("train", tiny_images(count, 0)), ("val", tiny_images(100, count)):
        if kind == "shards":
            write_shards(samples, out, split, IMAGES_PER_SHARD)
        elif kind == "parquet":
            table = pyarrow.Table.from_pylist([{"image": {"bytes": image}, "label": label} for image, label in samples])
            pyarrow.parquet.write_table(table, out / f"{split}.parquet", 1000)
        elif kind == "zip":
            with zipfile.ZipFile(out / f"{split}.zip", "w") as archive:
                for number, (image, label) in enumerate(samples):
                    archive.writestr(f"{label}/{number}.jpg", image)
        else:
            for number, (image, label) in enumerate(samples):
                (out / split / str(label)).mkdir(parents=True, exist_ok=True)
                (out / split / f"{label}/{number}.jpg").write_bytes(image)


def memory(work: Path, counts: list[int], kinds: list[str]) -> None:
    for kind in kinds:
        for count in counts:
            write_tiny_set(kind, data := work / f"{kind}{count}", count)
            flags = ["--data_dir", data, "--input_image_size", 8, "--epochs", 1, "--dataloader_testing"]
            for start in "first", "second":
                ended = run([*TRAIN, *flags, "--save_dir", work / "run"], True, {"IMTRAIN_CACHE": str(work / "cache")})
                print(
                    f"{kind}, {count:,} images, {start} start: {ended.seconds:.0f} s, {ended.peak_mb:,.0f} MB",
                    flush=True,
                )
            shutil.rmtree(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEG photographs, at any depth")
    parser.add_argument("--count", type=int, default=2100, help="images in an epoch")
    parser.add_argument("--repeats", type=int, default=3, help="0 leaves the loading out")
    parser.add_argument("--memory_counts", type=int, nargs="*", default=[250_000, 1_000_000])
    parser.add_argument("--kinds", nargs="+", default=["shards", "parquet", "zip", "folders"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if args.repeats:
            loading(args.images, Path(work), args.count, args.repeats)
        memory(Path(work), args.memory_counts, args.kinds)


if __name__ == "__main__":
    main()
