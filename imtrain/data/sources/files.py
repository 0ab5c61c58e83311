"""Read an image's file, and notice when it is no longer the file that was indexed."""

import dataclasses
import errno
import hashlib
import os
import stat
import zlib
from pathlib import Path

import numpy as np

from imtrain.data.pipeline.decode import Unreadable
from imtrain.system.retrying import Patience

NO_STAMP, MISSING = 0, -1


def digest_of(content: bytes | memoryview) -> int:
    """64 bits that stand for the content."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def stamp_of(path: str, status: os.stat_result) -> int:
    """A number that changes whenever the file does. It is never NO_STAMP or MISSING."""
    # With the change time, as tar and rsync put an old modification time back.
    return hash((zlib.crc32(os.fsencode(path)), status.st_size, status.st_mtime_ns, status.st_ctime_ns)) % 2**62 + 1


def _read(path: str) -> tuple[bytes, os.stat_result]:
    # Without O_NONBLOCK, opening a FIFO would wait for ever.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("not a regular file")
        return file.readall(), status


@dataclasses.dataclass(frozen=True)
class IndexedFiles:
    """One entry for each stored image."""

    stamps: np.ndarray
    digests: np.ndarray
    stale_mark: Path
    """Where this file exists, the next start looks at every image's stamp."""


@dataclasses.dataclass(frozen=True)
class FileReader:
    known_missing: np.ndarray | None = None
    """A mask of the stored images that were not there at the start, and are not waited for."""
    indexed: IndexedFiles | None = None
    patience: Patience = dataclasses.field(default_factory=Patience)

    def read(self, path: str, row: int = 0) -> bytes:
        """A run uses no content that it has not indexed, since it could not tell whether its weights had seen it."""
        indexed = self.indexed
        if self.known_missing is not None and self.known_missing[row]:
            raise Unreadable(os.strerror(errno.ENOENT))
        try:
            data, status = self.patience.retry(lambda: _read(path), path)
        except OSError as error:
            raise Unreadable(error.strerror) from error
        if (
            indexed
            and data
            and stamp_of(path, status) != indexed.stamps[row]
            and digest_of(data) != indexed.digests[row]
        ):
            indexed.stale_mark.touch()
            raise Unreadable("it has changed since it was indexed, and will be used from the next start on")
        return data
