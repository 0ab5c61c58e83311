"""Keep count, over all ranks, of the files that cannot be read."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imtrain.cluster.interface import Cluster
from imtrain.data.pipeline.labelled import LabelledImages
from imtrain.system.errors import DataFailure
from imtrain.system.files import write_text

log = logging.getLogger("imtrain")


class ImageId(NamedTuple):
    split: str
    number: int


class Failure(NamedTuple):
    reason: str
    counts: bool = True
    """One from before a resume may have been mended, so it counts only when it fails again."""


def too_many(unreadable: int, total: int) -> bool:
    return unreadable > 5 and unreadable > total / 100


class UnreadableFiles:
    """Names each file once, lists them all in `list_file`, and stops the run when a split has too many."""

    def __init__(self, splits: Mapping[str, LabelledImages], cluster: Cluster, list_file: Path | None = None) -> None:
        self.splits, self.cluster, self.list_file = splits, cluster, list_file
        self.known: dict[ImageId, Failure] = {}
        """All ranks have the same."""
        self.is_known = {name: np.zeros(len(split), bool) for name, split in splits.items()}
        self.news: dict[ImageId, Failure | None] = {}
        """What this rank has not yet told the others. None is for a file that has come back."""

    def _path(self, image: ImageId) -> str:
        return self.splits[image.split].path(image.number)

    def note(self, split: str, indices: np.ndarray, failures: dict[int, str]) -> None:
        """Of the images that a batch asked for, all but `failures` have been read."""
        for index in indices[self.is_known[split][indices]].tolist():
            if index not in failures:
                self.news[ImageId(split, index)] = None
        for index, reason in failures.items():
            if self.known.get(ImageId(split, index)) != Failure(reason):
                self.news[ImageId(split, index)] = Failure(reason)

    def _take_in(self, news: Mapping[ImageId, Failure | None]) -> None:
        for image, failure in news.items():
            self.is_known[image.split][image.number] = failure is not None
            if failure is None:
                self.known.pop(image, None)
            else:
                self.known[image] = failure
        if self.cluster.is_main and self.list_file:
            lines = sorted(f"{self._path(image)}\t{failure.reason}\n" for image, failure in self.known.items())
            if lines:
                write_text(self.list_file, "".join(lines))
            else:
                self.list_file.unlink(missing_ok=True)

    def share(self) -> None:
        """All ranks call this together, so all of them stop together."""
        news = {image: failure for found in self.cluster.gather(self.news) for image, failure in found.items()}
        self.news = {}
        if not news:
            return
        for image, failure in news.items():
            if self.cluster.is_main and failure and image not in self.known:
                log.warning("Cannot read %s: %s", self._path(image), failure.reason)
        self._take_in(news)
        for name, split in self.splits.items():
            count = sum(image.split == name and failure.counts for image, failure in self.known.items())
            if name != "test" and too_many(count, len(split)):  # Training is over by then, and its score says so.
                where = f"in {self.list_file}" if self.list_file else "above"
                raise DataFailure(
                    f"{count} of the {len(split)} {name} images cannot be read, which is over 1%. "
                    f"Mend or remove the files listed {where}."
                )

    def state_dict(self) -> dict[str, Any]:
        return {self._path(image): (*image, failure.reason) for image, failure in self.known.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Where the data has changed so that a file has another place, it is named again if it fails again."""
        earlier = {}
        for path, (split, number, reason) in state.items():
            if number < len(self.splits.get(split, ())) and self._path(ImageId(split, number)) == path:
                earlier[ImageId(split, number)] = Failure(reason, counts=False)
        self._take_in(earlier)
