"""Read a pack: a few large files of records that are read at random. docs/data.md describes the format."""

import dataclasses
import json
import os
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from imtrain.data.sources.index import split_from_arrays
from imtrain.data.sources.split import Split
from imtrain.system.errors import UserError

FORMAT_VERSION = 1
MANIFEST, SHARD_SUFFIX = "pack.json", ".shard"


def is_pack(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"*-00000{SHARD_SUFFIX}"))


class _Records:
    def __init__(self, files: list[Path], places: np.ndarray) -> None:
        self.places = places
        self.shards = [os.open(file, os.O_RDONLY) for file in files]
        for shard in self.shards:
            weakref.finalize(self, os.close, shard)

    def read(self, row: int) -> bytes:
        shard, offset, size = self.places[row].tolist()
        return os.pread(self.shards[shard], size, offset)  # pread shares no position between the forked workers.


def _read_split(folder: Path, name: str, about: dict[str, Any]) -> Split:
    arrays = safetensors.numpy.load_file(folder / f"{name}.index")
    records = _Records([folder / shard for shard in about["shards"]], arrays["records"])
    return dataclasses.replace(split_from_arrays(folder / name, arrays, about["classes"]), read_row=records.read)


def read_pack(folder: Path) -> dict[str, Callable[[], Split]]:
    """A reader for each of the pack's splits, once all its files are known to be whole."""
    remedy = "Copy the pack again, or make it anew with python -m imtrain.pack."
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"the pack {folder} has the newer format {manifest['format_version']}. Update imtrain.")
        for name, size in manifest["sizes"].items():
            if (found := (folder / name).stat().st_size) != size:
                raise UserError(f"{folder / name} is cut off or changed: {found} bytes, not {size}. {remedy}")
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"the pack {folder} is incomplete ({error}). {remedy}") from error
    return {name: partial(_read_split, folder, name, about) for name, about in manifest["splits"].items()}
