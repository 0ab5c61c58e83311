"""How far a run has come."""

import dataclasses
import time
from typing import Any

from imtrain.data.prefetch import Prefetcher
from imtrain.distributed.comm import Pace, ProcessGroup
from imtrain.results.scores import Scores, has_diverged, merit


@dataclasses.dataclass
class Progress:
    epoch: int
    """The epoch under way, counted from 0."""
    position: int = 0
    """How many of its images have been trained on."""
    seconds: float = 0
    """How long that has taken."""
    waited_seconds: float = 0
    """How much of that time the device waited for data."""
    updates: int = 0
    lr: float = 0
    best_scores: Scores = dataclasses.field(default_factory=dict)
    best_epoch: int = -1
    best_scored_on: str = ""
    """The fingerprint of the images that gave `best_scores`."""
    epochs_without_gain: int = 0

    @property
    def data_wait(self) -> float:
        return self.waited_seconds / self.seconds

    @property
    def place(self) -> str:
        """For people, who count epochs from 1."""
        return f"epoch {self.epoch + 1}, image {self.position}"

    def note_scores(self, scores: Scores, scored_on: str, best_metric: str) -> bool:
        """Returns whether this epoch is the best so far, on the images `scored_on`."""
        is_better = not self.best_scores or merit(scores, best_metric) > merit(self.best_scores, best_metric)
        is_best = is_better and not has_diverged(scores)
        if is_best:
            self.best_scores, self.best_epoch = scores, self.epoch
        self.best_scored_on = scored_on
        # A run that went back to an older checkpoint may have its best epoch ahead of it.
        self.epochs_without_gain = max(0, self.epoch - self.best_epoch)
        return is_best

    def next_epoch(self) -> None:
        self.epoch += 1
        self.position = 0
        self.seconds = self.waited_seconds = 0

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class EpochClock:
    """Times an epoch, going on from the times that a resumed one already has."""

    def __init__(self, progress: Progress, loader: Prefetcher, comm: ProcessGroup) -> None:
        self.progress, self.loader, self.comm = progress, loader, comm
        self.seconds_before, self.waited_before = progress.seconds, progress.waited_seconds
        self.at_start = self._readings()

    def _readings(self) -> tuple[float, float, float]:
        return time.perf_counter(), self.comm.waiting.seconds, self.loader.waited_seconds

    def pace(self) -> Pace:
        return Pace(
            self.comm.node.name, *(now - then for now, then in zip(self._readings(), self.at_start, strict=True))
        )

    def tick(self) -> None:
        pace = self.pace()
        self.progress.seconds = self.seconds_before + pace.seconds
        self.progress.waited_seconds = self.waited_before + pace.waited_for_data
