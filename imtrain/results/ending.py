"""What a run has found."""

import dataclasses
from typing import Any

from imtrain.results.charts import LogRows
from imtrain.results.validation import Validation


@dataclasses.dataclass(frozen=True)
class Ending:
    last: Validation
    """Of the last epoch's model, or of the weights that were evaluated."""
    best: Validation | None = None
    best_epoch: int = -1
    test: Validation | None = None
    """Of best.pth, or of the weights that were evaluated."""
    history: LogRows = dataclasses.field(default_factory=list)
    is_on_training_images: bool = False

    @property
    def shown(self) -> Validation:
        """Of the model that the user is told to take."""
        return self.best or self.last

    def result(self) -> dict[str, Any]:
        """For result.json."""
        result = self.last.result()
        if self.best_epoch >= 0:
            result |= self.shown.named("best") | {"best_epoch": self.best_epoch}
        if self.test:
            result |= self.test.named("test") | {"test_count": self.test.count, "test_skipped": self.test.skipped}
        return result | {"split": "train"} if self.is_on_training_images else result
