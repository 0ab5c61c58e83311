"""Write a pack."""

import dataclasses
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.decode import DeepPicture, Unreadable, whole
from imtrain.data.pipeline.opening import open_image
from imtrain.data.pipeline.preprocessing import resize, strongest_shrink
from imtrain.data.pipeline.tiles import encode_tiled
from imtrain.data.pipeline.unreadable import UnreadableFiles
from imtrain.data.pipeline.workers import map_in_workers
from imtrain.data.sources.contents import with_contents
from imtrain.data.sources.dividing import draw_parts
from imtrain.data.sources.history import History
from imtrain.data.sources.index import index_arrays
from imtrain.data.sources.pack import FORMAT_VERSION, MANIFEST, SHARD_SUFFIX, manifest_checksum
from imtrain.data.sources.split import Split
from imtrain.system.errors import UserError
from imtrain.system.files import atomic_write, new_folder, write_text

SHARD_BYTES = 4 * 2**30
KEPT_AS_IS_SIDE = 128  # Smaller images would lose detail and gain no speed.

Record = bytes | Unreadable


@dataclasses.dataclass(frozen=True)
class Coding:
    """How training images are coded again."""

    max_side: int
    quality: int

    def record(self, split: Split, index: int, keep_as_is: bool) -> Record:
        try:
            data = split.read(index)
            picture = open_image(data)
            longest = max(picture.height, picture.width)
            if not isinstance(data, bytes):
                raise UserError(f"the source of {split.root} gives decoded images. A pack needs their files' bytes.")
            if isinstance(picture, DeepPicture):  # Kept whole, as its range is for each run to choose.
                picture.values()
                return data
            pixels = picture.region(whole(picture), strongest_shrink(longest, self.max_side))
        except Unreadable as error:
            return error
        if keep_as_is or longest <= min(self.max_side, KEPT_AS_IS_SIDE):
            return data
        scale = min(1, self.max_side / longest)
        height, width = max(1, round(picture.height * scale)), max(1, round(picture.width * scale))
        return encode_tiled(resize(pixels, height, width, "bilinear"), self.quality)


def _write_split(
    folder: Path, name: str, split: Split, records: Iterator[Record], unreadable: UnreadableFiles
) -> dict[str, Any]:
    """An unreadable file gets an empty record, so that training treats it as it would in the folder."""
    places, checksums = np.zeros((len(split), 3), np.int64), np.zeros(len(split), np.uint32)
    shards: list[str] = []
    numbered = enumerate(tqdm(records, desc=name, total=len(split), unit=" images", mininterval=1))
    row = -1
    while row < len(split) - 1:
        shards.append(f"{name}-{len(shards):05d}{SHARD_SUFFIX}")
        with atomic_write(folder / shards[-1]) as shard:
            for row, record in numbered:
                if isinstance(record, Unreadable):
                    unreadable.note(name, np.array([row]), {row: str(record)})
                    unreadable.share()
                    record = b""
                places[row] = len(shards) - 1, shard.tell(), len(record)
                checksums[row] = zlib.crc32(record)
                shard.write(record)
                if shard.tell() >= SHARD_BYTES:
                    break
    assert split.contents is not None
    arrays = index_arrays(split.names, split.labels, split.stored_groups) | split.contents._asdict()
    content = safetensors.numpy.save(arrays | {"records": places, "checksums": checksums})
    with atomic_write(folder / f"{name}.index") as index:
        index.write(content)
    return {
        "classes": split.classes,
        "declares_classes": split.declares_classes,
        "shards": shards,
        "index_checksum": zlib.crc32(content),
    }


def _records(split: Split, keep_as_is: np.ndarray, coding: Coding) -> Iterator[Record]:
    return map_in_workers(lambda index: coding.record(split, index, keep_as_is[index]), len(split))


def write_pack(out: Path, splits: dict[str, Split], coding: Coding, val_fraction: float) -> int:
    """Returns the pack's size in bytes. The images that will be scored are stored as they are."""
    splits = {name: with_contents(split) for name, split in splits.items()}
    unreadable = UnreadableFiles(splits, Cluster())
    with new_folder(out) as folder:
        written = {}
        for name, split in splits.items():
            is_scored = np.full(len(split), name != "train")
            if "val" not in splits:
                is_scored = draw_parts(split, None, val_fraction, History()).parts == 0
            written[name] = _write_split(folder, name, split, _records(split, is_scored, coding), unreadable)
        sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("[!.]*"))}
        manifest = {"format_version": FORMAT_VERSION, **dataclasses.asdict(coding), "sizes": sizes, "splits": written}
        write_text(folder / MANIFEST, json.dumps(manifest | {"checksum": manifest_checksum(manifest)}, indent=1))
    return sum(sizes.values())
