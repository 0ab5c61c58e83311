"""Which split the name of a folder or a file, or a table's cell, stands for."""

import functools
import re

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}
SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def is_split_name(name: str) -> bool:
    """Whether it is such a word and nothing else."""
    return name.lower() in SPLIT_OF_WORD


@functools.lru_cache(4096)
def split_of(name: str) -> str | None:
    """By the words in it, as in `seg_train`, `test1`, `PublicTest`, `valset` and `train-00003.tar`."""
    splits = {SPLIT_OF_WORD.get(word.lower().removesuffix("set")) for word in WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None
