"""Draw a hold-out or folds. Identical files, and the images of one group, stay together."""

import numpy as np

from imtrain.data.sources.history import ALWAYS_TRAINED, Draw, History
from imtrain.data.sources.split import Split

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


def draw_parts(pool: Split, folds: int | None, fraction: float, past: History) -> Draw:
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
        _, first, copy_of = np.unique(digests, return_index=True, return_inverse=True)
        drawn = _draw_distinct(parts[first], _lowest_of_each(copy_of, pool.labels), family[first], folds, fraction)
        parts = np.where(parts == UNDECIDED, drawn[copy_of], parts)
    experiment = earlier.experiment if earlier else pool.fingerprint()
    return Draw(digests, parts, folds, fraction, experiment).extended_by(earlier)


def _follow_families(parts: np.ndarray, family: np.ndarray) -> None:
    """An image joins the part of its family. If that has several, it joins the lowest, so training if it can."""
    nobody = np.iinfo(parts.dtype).max
    families_part = _lowest_of_each(family, np.where(parts == UNDECIDED, nobody, parts))[family]
    follows = (parts == UNDECIDED) & (families_part != nobody)
    parts[follows] = families_part[follows]


def _draw_distinct(
    parts: np.ndarray, labels: np.ndarray, family: np.ndarray, folds: int | None, fraction: float
) -> np.ndarray:
    """The images come sorted by their digests."""
    classes = labels.max() + 1
    # A table with a row for each class, and a column for each fold. A hold-out's second column is training.
    if folds:
        takes_part = parts != ALWAYS_TRAINED
        wanted = _even_shares(np.bincount(labels[takes_part], minlength=classes), folds)
    else:
        takes_part = np.ones(len(parts), bool)
        wanted = _hold_out_shares(np.bincount(labels, minlength=classes), fraction)
    sizes, room = np.maximum(1, wanted.sum(1)), wanted.copy()
    is_placed = takes_part & (parts != UNDECIDED)
    np.subtract.at(room, (labels[is_placed], parts[is_placed]), 1)  # ALWAYS_TRAINED is -1: the last column.

    groups = _undecided_groups(parts, family)
    for members in sorted(groups, key=len, reverse=True) if folds else groups:
        present, counts = np.unique(labels[members], return_counts=True)
        if folds:
            part = int(((counts / sizes[present]) @ room[present]).argmax())
        else:
            comes_closer = (counts * (2 * room[present, 0] - counts) / sizes[present]).sum() > 0
            held_out_so_far = wanted[present, 0] - room[present, 0]
            leaves_training_some = (held_out_so_far + counts < sizes[present]).all()
            part = 0 if comes_closer and leaves_training_some else ALWAYS_TRAINED
        parts[members] = part
        room[present, part] -= counts

    singles = np.flatnonzero(parts == UNDECIDED)
    singles = singles[np.argsort(labels[singles], kind="stable")]
    for label, members in enumerate(np.split(singles, np.bincount(labels[singles], minlength=classes).cumsum()[:-1])):
        columns = np.repeat(np.arange(room.shape[1]), np.maximum(0, room[label]))[: len(members)]
        parts[members] = columns if folds else np.where(columns == 0, 0, ALWAYS_TRAINED)
    if not folds and len(groups) > 1 and not (parts == 0).any():  # Every group is far larger than the hold-out.
        parts[min(groups, key=len)] = 0
    return parts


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
