"""Read a pack: a few large files of records that are read at random. docs/data.md describes the format."""

import dataclasses
import json
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from imtrain.data.pipeline.tiles import TILED_MAGIC
from imtrain.data.sources.index import split_from_arrays
from imtrain.data.sources.records import Records
from imtrain.data.sources.split import Contents, Split
from imtrain.system.errors import UserError, first_line
from imtrain.system.retrying import Patience

FORMAT_VERSION = 2
MANIFEST, SHARD_SUFFIX = "pack.json", ".shard"
REMEDY = "Copy the pack again, or make it anew with python -m imtrain.pack."


def is_pack(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"*-00000{SHARD_SUFFIX}"))


def manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in manifest.items() if key != "checksum"}).encode())


def _read_index(file: Path, about: dict[str, Any], shard_sizes: list[int]) -> dict[str, np.ndarray]:
    try:
        content = Patience().retry(file.read_bytes, file)
        if "index_checksum" in about and zlib.crc32(content) != about["index_checksum"]:
            raise ValueError("its checksum is wrong")
        arrays = safetensors.numpy.load(content)
        # Format 1 has no checksums, but a number that is out of bounds must not end in a traceback there either.
        shards, offsets, sizes = arrays["records"].T
        lowest = min(arrays["records"].min(), arrays["labels"].min() + (arrays["labels"].ndim == 2))
        is_outside = (offsets + sizes > np.take(shard_sizes, shards)).any() or lowest < 0
        are_names_whole = np.array_equal(np.flatnonzero(arrays["text"] == 0), arrays["ends"])
        if is_outside or arrays["labels"].max() >= len(about["classes"]) or not are_names_whole:
            raise ValueError("it points outside the pack")
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). {REMEDY}") from error
    return arrays


def _read_split(folder: Path, name: str, manifest: dict[str, Any]) -> Split:
    about, index = manifest["splits"][name], folder / f"{name}.index"
    arrays = _read_index(index, about, [manifest["sizes"][shard] for shard in about["shards"]])
    records = Records([folder / shard for shard in about["shards"]], arrays["records"], arrays.get("checksums"))
    return dataclasses.replace(
        split_from_arrays(folder / name, arrays, about["classes"]),
        read_row=records.read,
        # Those of the original files, so that weights know an image again in the folder and in any pack of it.
        contents=Contents(arrays["digests"], arrays["extents"]) if "digests" in arrays else None,
        declares_classes=about.get("declares_classes", False),
        kind="pack",
        version=str(index.stat().st_ctime_ns),
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_checked = "checksum" in manifest or manifest["format_version"] == 2
        if is_checked and manifest["checksum"] != manifest_checksum(manifest):
            raise ValueError(f"the checksum of {MANIFEST} is wrong")
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"the pack {folder} has the newer format {manifest['format_version']}. Update imtrain.")
        for name, about in manifest["splits"].items():
            for file in [f"{name}.index", *about["shards"]]:
                found, size = (folder / file).stat().st_size, manifest["sizes"][file]
                if found != size:
                    raise UserError(f"{folder / file} is cut off or changed: {found} bytes, not {size}. {REMEDY}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"the pack {folder} is incomplete or damaged ({error}). {REMEDY}") from error
    return manifest


def read_pack(folder: Path) -> tuple[dict[str, Callable[[], Split]], bool]:
    """A reader for each of the pack's splits, and whether some images in it have the 16-bit scale of format 1."""
    manifest = _read_manifest(folder)
    readers: dict[str, Callable[[], Split]] = {n: partial(_read_split, folder, n, manifest) for n in manifest["splits"]}
    if manifest["format_version"] > 1 or "train" not in readers:
        return readers, False
    with open(folder / manifest["splits"]["train"]["shards"][0], "rb") as shard:
        return readers, shard.read(len(TILED_MAGIC)) == TILED_MAGIC
