"""Images that lie end to end in a few large files: a pack's shards, or archives."""

import os
import weakref
import zlib
from pathlib import Path

import numpy as np

from imtrain.data.pipeline.decode import Unreadable
from imtrain.system.hardware import max_open_files
from imtrain.system.retrying import Patience

MAX_OPEN_FILES = min(256, max_open_files() // 8)  # For each split, so that the workers' pipes have room too.


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


class Records:
    """Each row of `places` is a file's number, an offset and a size. A checksum is a CRC-32, or -1 for none."""

    def __init__(
        self, files: list[Path], places: np.ndarray, checksums: np.ndarray | None, is_deflated: np.ndarray | None = None
    ) -> None:
        self.files, self.places, self.checksums, self.is_deflated = files, places, checksums, is_deflated
        self.patience = Patience()
        self.open_files: dict[int, int] = {}
        weakref.finalize(self, _close_all, self.open_files)

    def _read_bytes(self, file: int, offset: int, size: int) -> bytes:
        if file not in self.open_files:
            if len(self.open_files) >= MAX_OPEN_FILES:
                os.close(self.open_files.popitem()[1])
            self.open_files[file] = os.open(self.files[file], os.O_RDONLY)
        try:
            return os.pread(self.open_files[file], size, offset)  # It shares no position between forked workers.
        except OSError:
            os.close(self.open_files.pop(file))  # After a network folder has been away, it must be opened again.
            raise

    def read(self, row: int) -> bytes:
        file, offset, size = self.places[row].tolist()
        try:
            record = self.patience.retry(lambda: self._read_bytes(file, offset, size), self.files[file])
            if self.is_deflated is not None and self.is_deflated[row]:
                record = zlib.decompress(record, -zlib.MAX_WBITS)
            is_whole = self.checksums is None or self.checksums[row] < 0 or zlib.crc32(record) == self.checksums[row]
        except OSError as error:
            raise Unreadable(f"{self.files[file]}: {error.strerror}") from error
        except zlib.error:
            is_whole = False
        if not is_whole:
            raise Unreadable(f"its record in {self.files[file].name} is damaged")
        return record
