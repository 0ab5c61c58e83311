"""Assign images to a hold-out or to folds, and keep evaluation images separate from training images.

Images are identified by the digest of their content, so renaming or moving a file changes nothing.
"""

import base64
import dataclasses
import itertools
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from imtrain.data.readers.split import NO_CLASS, Split, rarest_labels

# Special fold numbers. A hold-out is fold 0, and all other images are then ALWAYS_TRAINED.
ALWAYS_TRAINED, UNASSIGNED = -1, -2

# The reasons in left_out.csv. results/run_dir.py recognises that file by their first words.
SEEN = "the weights or their teacher have been trained on it"
SEEN_GROUP = "the weights or their teacher have been trained on its group"
IDENTICAL = "it is identical to a validation or test image"
SAME_GROUP = "its group has a validation or test image"
UNKNOWN_CLASS = "its class is not one of the training split's"


@dataclasses.dataclass(frozen=True)
class FoldAssignment:
    """How a run divided its training images into folds, or into a hold-out and the rest."""

    digests: np.ndarray
    fold_ids: np.ndarray
    """Each image's fold number."""
    folds: int | None
    """--num_cv_folds, or None for a hold-out."""
    fraction: float
    experiment: str
    """An id that all folds of one cross-validation share."""

    def folds_of(self, digests: np.ndarray, default: int) -> np.ndarray:
        """The fold number of each digest, or `default` for an unknown one."""
        if np.array_equal(self.digests[: len(digests)], digests):
            return self.fold_ids[: len(digests)].copy()
        known, first = np.unique(self.digests, return_index=True)
        positions = np.minimum(np.searchsorted(known, digests), len(known) - 1)
        return np.where(known[positions] == digests, self.fold_ids[first[positions]], default).astype(np.int32)

    def extended_by(self, other: "FoldAssignment | None") -> "FoldAssignment":
        """Add the images that only `other` has, so that an image keeps its fold if it is removed and restored."""
        if other is None:
            return self
        is_new = ~np.isin(other.digests, self.digests)
        digests = np.concatenate([self.digests, other.digests[is_new]])
        fold_ids = np.concatenate([self.fold_ids, other.fold_ids[is_new]])
        return FoldAssignment(digests, fold_ids, self.folds, self.fraction, self.experiment)


@dataclasses.dataclass(frozen=True)
class DataHistory:
    """A checkpoint's record of the images that its weights, their predecessors and their teachers were trained on."""

    seen: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    """The sorted digests of those images."""
    seen_by_name: tuple[str, ...] = ()
    """The `names_fingerprint` of each training split that was too large to hash."""
    assignment: FoldAssignment | None = None

    @classmethod
    def from_training_split(cls, train: Split, assignment: FoldAssignment | None = None) -> "DataHistory":
        if train.contents is None:
            return cls(seen_by_name=(train.names_fingerprint(),))
        return cls(np.unique(train.digests), (), assignment)

    def joined(self, others: Iterable["DataHistory"]) -> "DataHistory":
        """Add the training images of other histories. The fold assignment is unchanged."""
        seen, by_name = self.seen, set(self.seen_by_name)
        for other in others:
            seen = np.union1d(seen, other.seen) if len(other.seen) else seen
            by_name.update(other.seen_by_name)
        return DataHistory(seen, tuple(sorted(by_name)), self.assignment)

    def has_seen(self, split: Split) -> np.ndarray:
        """A mask of the split's images that were trained on."""
        if self.seen_by_name and split.names_fingerprint() in self.seen_by_name:
            return np.ones(len(split), bool)
        return np.zeros(len(split), bool) if split.contents is None else np.isin(split.digests, self.seen)

    def state_dict(self) -> dict[str, Any]:
        """The form stored in checkpoints, which may contain tensors but not NumPy arrays."""
        assignment = self.assignment and {
            "digests": torch.tensor(self.assignment.digests),
            "parts": torch.tensor(self.assignment.fold_ids),
            "folds": self.assignment.folds,
            "fraction": self.assignment.fraction,
            "experiment": self.assignment.experiment,
        }
        return {"seen": torch.tensor(self.seen), "seen_by_name": list(self.seen_by_name), "draw": assignment}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "DataHistory":
        """Restore the history from a checkpoint."""
        assignment = None
        if stored := state["draw"]:
            digests, fold_ids = stored["digests"].numpy(), stored["parts"].numpy()
            assignment = FoldAssignment(digests, fold_ids, stored["folds"], stored["fraction"], stored["experiment"])
        return cls(state["seen"].numpy(), tuple(state["seen_by_name"]), assignment)

    def to_json(self) -> str:
        """The JSON form stored in an export's metadata. It omits the fold assignment."""
        seen = base64.b64encode(self.seen.astype("<i8").tobytes()).decode()
        return json.dumps({"seen": seen, "seen_by_name": self.seen_by_name})

    @classmethod
    def from_json(cls, metadata: str) -> "DataHistory":
        state = json.loads(metadata)
        return cls(np.frombuffer(base64.b64decode(state["seen"]), "<i8"), tuple(state["seen_by_name"]))


def _minimum_by_key(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each element, the smallest value among the elements with the same key."""
    lowest = np.full(keys.max() + 1, np.iinfo(values.dtype).max, values.dtype)
    np.minimum.at(lowest, keys, values)
    return lowest[keys]


def connected_groups(digests: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Number the connected components, where two images are connected if they are identical or in the same group."""
    _, by_content = np.unique(digests, return_inverse=True)
    components, grouped = by_content.copy(), np.flatnonzero(groups)
    _, by_group = np.unique(groups[grouped], return_inverse=True)
    while len(grouped):  # Propagate the lowest number until nothing changes.
        before = components.copy()
        components[grouped] = _minimum_by_key(by_group, components[grouped])
        components = _minimum_by_key(by_content, components)
        if np.array_equal(components, before):
            break
    return components


def assign_folds(pool: Split, folds: int | None, fraction: float, history: DataHistory) -> FoldAssignment:
    """Assign each image to one of `folds` folds or, if that is None, hold out `fraction` of the images.

    Images keep the folds that `history` gives them, and other images that were trained on are never held out. The rest
    are stratified by class, in an order that depends only on their contents. Duplicates and groups stay together.
    """
    digests, earlier = pool.digests, history.assignment
    fold_ids = earlier.folds_of(digests, UNASSIGNED) if earlier else np.full(len(pool), UNASSIGNED, np.int32)
    fold_ids[(fold_ids == UNASSIGNED) & history.has_seen(pool)] = ALWAYS_TRAINED
    if (is_new := fold_ids == UNASSIGNED).any():
        # A new image joins its group's fold. If the group is in several, the lowest wins, so training is preferred.
        groups, no_fold = connected_groups(digests, pool.groups), np.iinfo(fold_ids.dtype).max
        group_folds = _minimum_by_key(groups, np.where(is_new, no_fold, fold_ids))
        fold_ids = np.where(is_new & (group_folds != no_fold), group_folds, fold_ids)
        # Duplicates count once, with the lowest of their labels.
        order = np.lexsort((*pool.label_rows.T, digests))
        first = order[np.unique(digests[order], return_index=True)[1]]
        assigned = _stratify(fold_ids[first], pool.label_rows[first], groups[first], folds, fraction)
        fold_ids = np.where(fold_ids == UNASSIGNED, assigned[np.searchsorted(digests[first], digests)], fold_ids)
    experiment = earlier.experiment if earlier else pool.fingerprint()
    return FoldAssignment(digests, fold_ids, folds, fraction, experiment).extended_by(earlier)


def _stratify(
    fold_ids: np.ndarray, rows: np.ndarray, groups: np.ndarray, folds: int | None, fraction: float
) -> np.ndarray:
    """Fill in the UNASSIGNED `fold_ids`. The images are distinct and sorted by digest, and `rows` has their labels."""
    unlabelled = rows.max() + 1  # Images without a label are stratified as one more class.
    rarest, num_classes = rarest_labels(rows, unlabelled), unlabelled + 1
    rows = np.concatenate([np.where(rows[:, :1] == NO_CLASS, unlabelled, rows[:, :1]), rows[:, 1:]], 1)

    def labels_of(images: np.ndarray) -> np.ndarray:
        return rows[images][rows[images] != NO_CLASS]

    def use_quota(images: np.ndarray) -> None:
        image, column = np.nonzero(rows[images] != NO_CLASS)
        np.subtract.at(remaining, (rows[images[image], column], fold_ids[images[image]]), 1)

    # The quotas have a row per class and a column per fold. For a hold-out, column -1 (ALWAYS_TRAINED) is training.
    is_counted = fold_ids != ALWAYS_TRAINED if folds else np.ones(len(fold_ids), bool)
    counts = np.bincount(labels_of(is_counted), minlength=num_classes)
    quotas = _fold_quotas(counts, folds) if folds else _holdout_quotas(counts, fraction)
    sizes, remaining = np.maximum(1, quotas.sum(1)), quotas.copy()
    use_quota(np.flatnonzero(is_counted & (fold_ids != UNASSIGNED)))

    new_groups = _unassigned_groups(fold_ids, groups)
    for members in sorted(new_groups, key=len, reverse=True) if folds else new_groups:
        present, counts = np.unique(labels_of(members), return_counts=True)
        if folds:
            fold = int(((counts / sizes[present]) @ remaining[present]).argmax())
        else:
            approaches_quota = (counts * (2 * remaining[present, 0] - counts) / sizes[present]).sum() > 0
            held_out = quotas[present, 0] - remaining[present, 0]
            leaves_training_images = (held_out + counts < sizes[present]).all()
            fold = 0 if approaches_quota and leaves_training_images else ALWAYS_TRAINED
        fold_ids[members] = fold
        remaining[present, fold] -= counts

    # Single images follow, rarest class first, as in the iterative stratification of Sechidis et al.
    singles = np.flatnonzero(fold_ids == UNASSIGNED)
    singles = singles[np.lexsort((*rows[singles].T[::-1], rarest[singles]))]
    by_class = np.split(singles, np.bincount(rarest[singles], minlength=num_classes).cumsum()[:-1])
    for label in np.argsort(np.bincount(rows[rows != NO_CLASS], minlength=num_classes), kind="stable").tolist():
        members = by_class[label]
        columns = _interleave(np.maximum(0, remaining[label]))[: len(members)]
        fold_ids[members] = columns if folds else np.where(columns == 0, 0, ALWAYS_TRAINED)
        use_quota(members)
    if not folds and len(new_groups) > 1 and not (fold_ids == 0).any():  # Every group is far larger than the hold-out.
        fold_ids[min(new_groups, key=len)] = 0
    return fold_ids


def _interleave(counts: np.ndarray) -> np.ndarray:
    """A sequence in which n occurs counts[n] times, evenly spaced. That also spreads the images' other labels."""
    values = np.repeat(np.arange(len(counts)), counts)
    positions = (np.arange(len(values)) - (counts.cumsum() - counts)[values] + 0.5) / counts[values]
    return values[np.argsort(positions, kind="stable")]


def _unassigned_groups(fold_ids: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """The members of each unassigned group that has more than one image."""
    members = np.flatnonzero((fold_ids == UNASSIGNED) & (np.bincount(groups)[groups] > 1))
    members = members[np.argsort(groups[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(groups[members])) + 1) if len(members) else []


def _holdout_quotas(counts: np.ndarray, fraction: float) -> np.ndarray:
    """Each class's hold-out and training sizes. A class with two or more images has at least one on each side."""
    held_out = np.clip(np.rint(counts * fraction).astype(int), np.minimum(1, counts // 2), np.maximum(0, counts - 1))
    return np.stack([held_out, counts - held_out], 1)


def _fold_quotas(counts: np.ndarray, folds: int) -> np.ndarray:
    """Each class's round-robin size in each fold. Folds differ by at most one image, in total and per class."""
    totals = np.concatenate([[0], counts.cumsum()])[:, None]
    return np.diff((totals - np.arange(folds) + folds - 1) // folds, axis=0)


class LeftOut(NamedTuple):
    """Images that were removed from a split, for left_out.csv."""

    split: str
    images: Split
    reason: str


def remove_leaks(splits: dict[str, Split], history: DataHistory) -> tuple[dict[str, Split], list[LeftOut]]:
    """Remove evaluation images that were trained on, then training images that match an evaluation image or group."""
    is_seen = {name: history.has_seen(split) for name, split in splits.items()}
    identities = _identities(splits)
    all_groups = connected_groups(
        np.concatenate(list(identities.values())), np.concatenate([split.groups for split in splits.values()])
    )
    ends = np.cumsum([len(split) for split in splits.values()])
    groups = dict(zip(splits, np.split(all_groups, ends[:-1]), strict=True))
    kept, left_out = dict(splits), []

    def leave_out(name: str, masks: dict[str, np.ndarray]) -> np.ndarray:
        is_kept = np.ones(len(splits[name]), bool)
        for reason, mask in masks.items():
            if (mask & is_kept).any():
                left_out.append(LeftOut(name, splits[name].subset(mask & is_kept), reason))
            is_kept &= ~mask
        kept[name] = splits[name].subset(is_kept)
        return is_kept

    seen_groups = np.concatenate([groups[name][is_seen[name]] for name in splits])
    evaluated_identities, evaluated_groups = [], []
    for name in [name for name in splits if name != "train"]:
        is_kept = leave_out(name, {SEEN: is_seen[name], SEEN_GROUP: np.isin(groups[name], seen_groups)})
        evaluated_identities.append(identities[name][is_kept])
        evaluated_groups.append(groups[name][is_kept])
    if "train" in splits:
        is_identical = np.isin(identities["train"], np.concatenate(evaluated_identities))
        shares_group = np.isin(groups["train"], np.concatenate(evaluated_groups))
        leave_out("train", {IDENTICAL: is_identical, SAME_GROUP: shares_group})
    return kept, left_out


def _identities(splits: dict[str, Split]) -> dict[str, np.ndarray]:
    """A number per image that is equal for duplicates. If a split is too large to hash, only equal paths count."""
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
            identities[name] = np.arange(start, start + len(split))
        start += len(split)
    return identities


def conflicting_labels(splits: list[Split]) -> list[list[str]]:
    """Find sets of identical files with different labels. Each file is given as `path (label)`."""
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
