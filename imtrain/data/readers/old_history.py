"""Work out the history of a checkpoint of format 1, which kept only a hash of its images' names."""

import hashlib
import os

import numpy as np

from imtrain.config.options import Options
from imtrain.data.readers.discover import find_source
from imtrain.data.readers.holdout import ALWAYS_TRAINED, DataHistory, FoldAssignment
from imtrain.data.readers.index import with_contents
from imtrain.data.readers.load import MAX_GIVEN_IMAGES
from imtrain.data.readers.split import Split, normal_name
from imtrain.system.errors import UserError


def _old_parts(pool: Split, folds: int | None, fraction: float) -> np.ndarray:
    """That format's runs drew class by class, in an order that the relative paths decided."""
    hashes = b"".join(hashlib.blake2b(os.fsencode(normal_name(name)), digest_size=8).digest() for name in pool.names)
    order, counts = np.lexsort((np.frombuffer(hashes, ">u8"), pool.labels)), pool.counts()
    parts = np.empty(len(pool), np.int32)
    if folds:
        parts[order] = np.arange(len(pool)) % folds
    else:
        quota = np.minimum(np.maximum(1, np.rint(counts * fraction)), counts - 1)
        place_in_class = np.arange(len(pool)) - np.repeat(np.cumsum(counts) - counts, counts)
        parts[order] = np.where(place_in_class < quota[pool.labels[order]], 0, ALWAYS_TRAINED)
    return parts


def _training_split(opt: Options) -> Split | None:
    try:
        read = find_source(opt).train
        return read() if read else None
    except UserError:
        return None


def recover_history(trained: Options, names_hash: str | None, places: list[Options]) -> DataHistory | None:
    """From the first of `places` that still holds the images that the run had. `names_hash` is None without a draw."""
    for pool in filter(None, map(_training_split, places)):
        if names_hash is None:
            return DataHistory.of_training_on(with_contents(pool) if len(pool) <= MAX_GIVEN_IMAGES else pool)
        if pool.names_fingerprint() == names_hash:
            pool = with_contents(pool)
            parts = _old_parts(pool, trained.num_cv_folds, trained.val_fraction)
            draw = FoldAssignment(pool.digests, parts, trained.num_cv_folds, trained.val_fraction, names_hash)
            return DataHistory.of_training_on(pool.subset(parts != (trained.cv_id or 0)), draw)
    return None
