"""A run's data: its splits, what was left out of them, and the history that its weights will have."""

import dataclasses

import numpy as np

from imtrain.data.pipeline.deep import PixelRange
from imtrain.data.pipeline.ranges import find_pixel_range
from imtrain.data.sources.contents import survey_extents
from imtrain.data.sources.history import History
from imtrain.data.sources.separating import LeftOut
from imtrain.data.sources.split import Split
from imtrain.system.errors import some_of


@dataclasses.dataclass(frozen=True)
class Data:
    splits: dict[str, Split]
    """`train`, `val` and perhaps `test`. An evaluation has no `train`."""
    history: History
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)
    is_drawn: bool = False
    """Whether the validation images were taken from the training split."""
    scores_training: bool = False
    """Whether the user has asked for a score on images that the weights have seen."""
    has_16_bit_scale: bool = False
    """Whether some images were reduced to 8 bits beforehand, with 65535 as white."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """For the summary: the columns that were read, and the images that are not used."""
    has_open_order: bool = False
    """Whether other tools may have numbered the classes in another order."""

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def val(self) -> Split:
        return self.splits["val"]

    @property
    def test(self) -> Split | None:
        return self.splits.get("test")

    @property
    def classes(self) -> list[str]:
        return self.val.classes

    @property
    def multi_label(self) -> bool:
        return self.val.multi_label

    @property
    def tag_shares(self) -> np.ndarray | None:
        """With --multi_label, the share of the training images that has each class."""
        return self.train.counts() / len(self.train) if self.multi_label else None

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items() if name != "test"}

    def with_outputs(self, outputs: int) -> "Data":
        """For a model with that many outputs. Those beyond the data's classes are named by their numbers."""
        classes = self.classes + [f"unused_{label}" for label in range(len(self.classes), outputs)]
        splits = {name: dataclasses.replace(split, classes=classes) for name, split in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def with_pixel_range(self, pixel_range: PixelRange | None) -> "Data":
        splits = {name: dataclasses.replace(split, pixel_range=pixel_range) for name, split in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def summary(self) -> str:
        counts = self.splits.get("train", self.val).counts()
        occupied = np.flatnonzero(counts)
        names = some_of([self.classes[label] for label in occupied], 10)
        least, most = occupied[counts[occupied].argmin()], counts.argmax()
        balance = f"{counts[most]:,} per class"
        if counts[least] < counts[most]:
            balance = (
                f"from {counts[least]:,} ({self.classes[least]}) to {counts[most]:,} ({self.classes[most]}) per class, "
                f"imbalance {counts[most] / counts[least]:.1f}:1"
            )
        sizes = f"{len(self.train):,} training and " if "train" in self.splits else ""
        kind = "training" if self.scores_training else "held-out validation" if self.is_drawn else "validation"
        tested = f", {len(self.test):,} test images" if self.test else ""
        if self.multi_label:
            rows = self.splits.get("train", self.val).labels
            balance += (
                f"; {counts.sum() / len(rows):.1f} labels per image, and {(rows[:, 0] < 0).sum():,} images with none"
            )
        return f"{sizes}{len(self.val):,} {kind} images{tested}; {len(occupied)} classes ({names}); {balance}"


def pixel_range_of(splits: list[Split], integers_are_16_bit: bool) -> PixelRange | None:
    """One range for the deep images of all these splits. None if there are none."""
    surveys = [survey_extents(split) for split in splits]
    ends = np.cumsum([len(indices) for indices, _ in surveys])

    def name_of(row: int) -> str:
        number = int(np.searchsorted(ends, row, "right"))
        indices, _ = surveys[number]
        return splits[number].path(indices[row - ends[number]])

    return find_pixel_range(np.concatenate([extents for _, extents in surveys]), name_of, integers_are_16_bit)
