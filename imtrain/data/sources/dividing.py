"""Draw a hold-out or folds. Identical files, and the images of one group, stay together."""

import numpy as np

from imtrain.data.sources.history import ALWAYS_TRAINED, Draw, History
from imtrain.data.sources.split import NO_CLASS, Split, rarest_labels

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
        rows = pool.labels if pool.multi_label else pool.labels[:, None]
        order = np.lexsort((*rows.T, digests))
        first = order[np.unique(digests[order], return_index=True)[1]]
        copy_of = np.searchsorted(digests[first], digests)
        drawn = _draw_distinct(parts[first], rows[first], family[first], folds, fraction)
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
