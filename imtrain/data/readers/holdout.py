"""Assign images to a hold-out or to folds, and keep evaluated images apart from those used for training."""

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

# What weights remember about their data. An image is known by the digest of its content, and not by its name.


ALWAYS_TRAINED = -1


@dataclasses.dataclass(frozen=True)
class FoldAssignment:
    """How a run has divided images that came without a validation split."""

    digests: np.ndarray
    parts: np.ndarray
    """Each image's fold, or 0 for the hold-out, or ALWAYS_TRAINED."""
    folds: int | None
    fraction: float
    experiment: str
    """The same for folds that belong together."""

    def parts_of(self, digests: np.ndarray, unknown: int) -> np.ndarray:
        if np.array_equal(self.digests[: len(digests)], digests):
            return self.parts[: len(digests)].copy()
        known, first = np.unique(self.digests, return_index=True)
        places = np.minimum(np.searchsorted(known, digests), len(known) - 1)
        return np.where(known[places] == digests, self.parts[first[places]], unknown).astype(np.int32)

    def extended_by(self, other: "FoldAssignment | None") -> "FoldAssignment":
        """With the images that only `other` has. So one that is removed and comes back is on its old side."""
        if other is None:
            return self
        is_new = ~np.isin(other.digests, self.digests)
        digests = np.concatenate([self.digests, other.digests[is_new]])
        return dataclasses.replace(self, digests=digests, parts=np.concatenate([self.parts, other.parts[is_new]]))


@dataclasses.dataclass(frozen=True)
class DataHistory:
    seen: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    """What the weights, their ancestors and their teachers were trained on. Sorted."""
    seen_by_name: tuple[str, ...] = ()
    """The names' fingerprint of each training split that was too large to be known by its content."""
    draw: FoldAssignment | None = None

    @classmethod
    def of_training_on(cls, train: Split, draw: FoldAssignment | None = None) -> "DataHistory":
        if train.contents is None:
            return cls(seen_by_name=(train.names_fingerprint(),))
        return cls(np.unique(train.digests), draw=draw)

    def joined(self, others: Iterable["DataHistory"]) -> "DataHistory":
        """With all that the others have seen."""
        seen, by_name = self.seen, set(self.seen_by_name)
        for other in others:
            seen = np.union1d(seen, other.seen) if len(other.seen) else seen
            by_name.update(other.seen_by_name)
        return DataHistory(seen, tuple(sorted(by_name)), self.draw)

    def has_seen(self, split: Split) -> np.ndarray:
        """A mask of the split's images."""
        if self.seen_by_name and split.names_fingerprint() in self.seen_by_name:
            return np.ones(len(split), bool)
        return np.zeros(len(split), bool) if split.contents is None else np.isin(split.digests, self.seen)

    def content(self) -> dict[str, Any]:
        """For a checkpoint, which may hold tensors but no arrays."""
        draw = None
        if self.draw:
            draw = vars(self.draw) | {
                "digests": torch.tensor(self.draw.digests),
                "parts": torch.tensor(self.draw.parts),
            }
        return {"seen": torch.tensor(self.seen), "seen_by_name": list(self.seen_by_name), "draw": draw}

    @classmethod
    def of(cls, content: dict[str, Any]) -> "DataHistory":
        draw = content["draw"]
        if draw:
            draw = FoldAssignment(**draw | {"digests": draw["digests"].numpy(), "parts": draw["parts"].numpy()})
        return cls(content["seen"].numpy(), tuple(content["seen_by_name"]), draw)

    def text(self) -> str:
        """What has been seen, for an export's metadata."""
        seen = base64.b64encode(self.seen.astype("<i8").tobytes()).decode()
        return json.dumps({"seen": seen, "seen_by_name": self.seen_by_name})

    @classmethod
    def of_text(cls, text: str) -> "DataHistory":
        content = json.loads(text)
        return cls(np.frombuffer(base64.b64decode(content["seen"]), "<i8"), tuple(content["seen_by_name"]))


# Draw a hold-out or folds. Identical files, and the images of one group, stay together.


UNDECIDED = -2


def families(digests: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A number for each image, shared by all that are linked by being identical or by having a group."""
    _, by_content = np.unique(digests, return_inverse=True)
    family, grouped = by_content.copy(), np.flatnonzero(groups)
    _, by_group = np.unique(groups[grouped], return_inverse=True)
    while len(grouped):  # The lowest number spreads along the links until nothing changes.
        before = family.copy()
        family[grouped] = _lowest_of_each(by_group, family[grouped])[by_group]
        family = _lowest_of_each(by_content, family)[by_content]
        if np.array_equal(family, before):
            break
    return family


def _lowest_of_each(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    lowest = np.full(keys.max() + 1, np.iinfo(values.dtype).max, values.dtype)
    np.minimum.at(lowest, keys, values)
    return lowest


def draw_parts(pool: Split, folds: int | None, fraction: float, past: DataHistory) -> FoldAssignment:
    """Images keep the parts that `past.draw` gave them. Any other that has been seen is never held out.

    The rest is drawn class by class, in an order that only the images' contents decide.
    """
    digests, earlier = pool.digests, past.draw
    parts = earlier.parts_of(digests, UNDECIDED) if earlier else np.full(len(pool), UNDECIDED, np.int32)
    parts[(parts == UNDECIDED) & past.has_seen(pool)] = ALWAYS_TRAINED
    if (parts == UNDECIDED).any():
        family = families(digests, pool.groups)
        _follow_families(parts, family)
        # Copies count once, under the lowest of their labels.
        rows = pool.labels if pool.multi_label else pool.labels[:, None]
        order = np.lexsort((*rows.T, digests))
        first = order[np.unique(digests[order], return_index=True)[1]]
        copy_of = np.searchsorted(digests[first], digests)
        drawn = _draw_distinct(parts[first], rows[first], family[first], folds, fraction)
        parts = np.where(parts == UNDECIDED, drawn[copy_of], parts)
    experiment = earlier.experiment if earlier else pool.fingerprint()
    return FoldAssignment(digests, parts, folds, fraction, experiment).extended_by(earlier)


def _follow_families(parts: np.ndarray, family: np.ndarray) -> None:
    """An image joins the part of its family. If that has several, it joins the lowest, so training if it can."""
    nobody = np.iinfo(parts.dtype).max
    families_part = _lowest_of_each(family, np.where(parts == UNDECIDED, nobody, parts))[family]
    follows = (parts == UNDECIDED) & (families_part != nobody)
    parts[follows] = families_part[follows]


def _draw_distinct(
    parts: np.ndarray, rows: np.ndarray, family: np.ndarray, folds: int | None, fraction: float
) -> np.ndarray:
    """The images come sorted by their digests, each with its row of classes."""
    untagged = rows.max() + 1  # Images without a class are shared out as one more class.
    rarest, classes = rarest_labels(rows, untagged), untagged + 1
    rows = np.concatenate([np.where(rows[:, :1] == NO_CLASS, untagged, rows[:, :1]), rows[:, 1:]], 1)

    def labels_of(images: np.ndarray) -> np.ndarray:
        return rows[images][rows[images] != NO_CLASS]

    def place(images: np.ndarray) -> None:
        image, column = np.nonzero(rows[images] != NO_CLASS)
        np.subtract.at(room, (rows[images[image], column], parts[images[image]]), 1)  # ALWAYS_TRAINED is the last.

    # A table with a row for each class, and a column for each fold. A hold-out's second column is training.
    takes_part = parts != ALWAYS_TRAINED if folds else np.ones(len(parts), bool)
    counts = np.bincount(labels_of(takes_part), minlength=classes)
    wanted = _even_shares(counts, folds) if folds else _hold_out_shares(counts, fraction)
    sizes, room = np.maximum(1, wanted.sum(1)), wanted.copy()
    place(np.flatnonzero(takes_part & (parts != UNDECIDED)))

    groups = _undecided_groups(parts, family)
    for members in sorted(groups, key=len, reverse=True) if folds else groups:
        present, counts = np.unique(labels_of(members), return_counts=True)
        if folds:
            part = int(((counts / sizes[present]) @ room[present]).argmax())
        else:
            comes_closer = (counts * (2 * room[present, 0] - counts) / sizes[present]).sum() > 0
            held_out_so_far = wanted[present, 0] - room[present, 0]
            leaves_training_some = (held_out_so_far + counts < sizes[present]).all()
            part = 0 if comes_closer and leaves_training_some else ALWAYS_TRAINED
        parts[members] = part
        room[present, part] -= counts

    # The rarest class first, as in Sechidis et al.'s iterative stratification. Its images fill other classes too.
    singles = np.flatnonzero(parts == UNDECIDED)
    singles = singles[np.lexsort((*rows[singles].T[::-1], rarest[singles]))]
    by_class = np.split(singles, np.bincount(rarest[singles], minlength=classes).cumsum()[:-1])
    for label in np.argsort(np.bincount(rows[rows != NO_CLASS], minlength=classes), kind="stable").tolist():
        members = by_class[label]
        columns = _dealt(np.maximum(0, room[label]), len(members))
        parts[members] = columns if folds else np.where(columns == 0, 0, ALWAYS_TRAINED)
        place(members)
    if not folds and len(groups) > 1 and not (parts == 0).any():  # Every group is far larger than the hold-out.
        parts[min(groups, key=len)] = 0
    return parts


def _dealt(room: np.ndarray, count: int) -> np.ndarray:
    """A column for each of `count` images. Each column's turns are spread evenly, and so are the other classes."""
    columns = np.repeat(np.arange(len(room)), room)
    turns = (np.arange(len(columns)) - (room.cumsum() - room)[columns] + 0.5) / room[columns]
    return columns[np.argsort(turns, kind="stable")[:count]]


def _undecided_groups(parts: np.ndarray, family: np.ndarray) -> list[np.ndarray]:
    """The members of each family of several different images."""
    members = np.flatnonzero((parts == UNDECIDED) & (np.bincount(family)[family] > 1))
    members = members[np.argsort(family[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(family[members])) + 1) if len(members) else []


def _hold_out_shares(counts: np.ndarray, fraction: float) -> np.ndarray:
    """A class of two or more gives at least one image and keeps at least one."""
    held_out = np.clip(np.rint(counts * fraction).astype(int), np.minimum(1, counts // 2), np.maximum(0, counts - 1))
    return np.stack([held_out, counts - held_out], 1)


def _even_shares(counts: np.ndarray, folds: int) -> np.ndarray:
    """As if the images were dealt out in turn: folds differ by at most one image, in all and in each class."""
    dealt = np.concatenate([[0], counts.cumsum()])[:, None]
    return np.diff((dealt - np.arange(folds) + folds - 1) // folds, axis=0)


# Keep what is scored apart from what is, or has been, trained on.


SEEN = "the weights or their teacher have been trained on it"
SEEN_GROUP = "the weights or their teacher have been trained on its group"
IDENTICAL = "it is identical to a validation or test image"
SAME_GROUP = "its group has a validation or test image"
UNKNOWN_CLASS = "its class is not one of the training split's"


class LeftOut(NamedTuple):
    split: str
    images: Split
    reason: str


def separate(splits: dict[str, Split], past: DataHistory) -> tuple[dict[str, Split], list[LeftOut]]:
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
