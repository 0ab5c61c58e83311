"""Keep what is scored apart from what is, or has been, trained on."""

import itertools
import os
from typing import NamedTuple

import numpy as np

from imtrain.data.sources.dividing import families
from imtrain.data.sources.history import History
from imtrain.data.sources.split import Split

SEEN = "the weights or their teacher have been trained on it"
SEEN_GROUP = "the weights or their teacher have been trained on its group"
IDENTICAL = "it is identical to a validation or test image"
SAME_GROUP = "its group has a validation or test image"
UNKNOWN_CLASS = "its class is not one of the training split's"


class LeftOut(NamedTuple):
    split: str
    images: Split
    reason: str


def separate(splits: dict[str, Split], past: History) -> tuple[dict[str, Split], list[LeftOut]]:
    """No score counts an image that has been seen. Of the others, training gives way to validation and test."""
    is_seen = {name: past.has_seen(split) for name, split in splits.items()}
    identities = _identities(splits)
    groups = np.concatenate([split.groups for split in splits.values()])
    ends = np.cumsum([len(split) for split in splits.values()])
    family = dict(
        zip(splits, np.split(families(np.concatenate(list(identities.values())), groups), ends), strict=False)
    )

    kept, left_out = dict(splits), []

    def leave_out(name: str, masks: dict[str, np.ndarray]) -> np.ndarray:
        stays = np.ones(len(splits[name]), bool)
        for reason, mask in masks.items():
            if (mask & stays).any():
                left_out.append(LeftOut(name, splits[name].subset(mask & stays), reason))
            stays &= ~mask
        kept[name] = splits[name].subset(stays)
        return stays

    seen_families = np.concatenate([family[name][is_seen[name]] for name in splits])
    scored_identities, scored_families = [], []
    for name in [name for name in splits if name != "train"]:
        stays = leave_out(name, {SEEN: is_seen[name], SEEN_GROUP: np.isin(family[name], seen_families)})
        scored_identities.append(identities[name][stays])
        scored_families.append(family[name][stays])
    if "train" in splits:
        is_identical = np.isin(identities["train"], np.concatenate(scored_identities))
        leave_out(
            "train", {IDENTICAL: is_identical, SAME_GROUP: np.isin(family["train"], np.concatenate(scored_families))}
        )
    return kept, left_out


def _identities(splits: dict[str, Split]) -> dict[str, np.ndarray]:
    """Digests. Where a split is too large to have them, a file is known again only by its path."""
    if all(split.contents is not None for split in splits.values()):
        return {name: split.digests for name, split in splits.items()}
    roots = [os.path.join(split.root, "") for split in splits.values()]
    are_files = all(split.read_row is None for split in splits.values())
    may_share_files = are_files and any(first.startswith(second) for first, second in itertools.permutations(roots, 2))
    identities, start = {}, 0
    for name, split in splits.items():
        if may_share_files:
            identities[name] = np.array([hash(split.path(index)) for index in range(len(split))], np.int64)
        else:
            identities[name] = np.arange(start, start := start + len(split))
    return identities


def conflicting_labels(splits: list[Split]) -> list[list[str]]:
    """For each set of identical files that have different labels: `path (label)` of each."""
    splits = [split for split in splits if split.contents is not None and len(split)]
    if not splits:
        return []
    digests = np.sort(np.concatenate([split.digests for split in splits]))
    repeated = digests[1:][digests[1:] == digests[:-1]]
    copies: dict[int, list[tuple[str, str]]] = {}
    for split in (split.subset(np.isin(split.digests, repeated)) for split in splits):
        for index, (digest, label) in enumerate(zip(split.digests.tolist(), split.label_texts(), strict=True)):
            copies.setdefault(digest, []).append((split.path(index), label))
    conflicts = [files for files in copies.values() if len({label for _, label in files}) > 1]
    return sorted([f"{path} ({label})" for path, label in files] for files in conflicts)
