"""Save a run as the sum of its parts' states, and put them back."""

import dataclasses
import logging
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from imtrain.distributed.comm import ProcessGroup
from imtrain.models.build import place_model
from imtrain.results.checkpoint import Checkpoint, Description, read_checkpoint
from imtrain.results.resume import report_changes
from imtrain.results.run_dir import BEST, LATEST, RunDir
from imtrain.results.writer import BackgroundWriter
from imtrain.system.errors import DataError, UserError
from imtrain.system.files import Retrier
from imtrain.system.settings import restored_generators
from imtrain.system.sizes import Size
from imtrain.training.amp import Precision, over_fp32_weights
from imtrain.training.progress import Progress
from imtrain.training.statistics import Statistics

log = logging.getLogger("imtrain")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


Parts = dict[str, Stateful | None]


@dataclasses.dataclass
class Saver:
    description: Description
    model: nn.Module
    progress: Progress
    parts: Parts
    """Everything else that has state, by its name in the checkpoint."""
    statistics: list[Statistics]
    folder: RunDir
    comm: ProcessGroup
    write_file: Callable[[Path, dict[str, Any]], None]
    writer: BackgroundWriter = dataclasses.field(default_factory=BackgroundWriter)
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    def minutes_unsaved(self) -> float:
        return (time.monotonic() - self.saved_at) / 60

    def _present_parts(self) -> dict[str, Stateful]:
        return {"progress": self.progress} | {name: part for name, part in self.parts.items() if part is not None}

    def save(self, names: list[str], ema_is_best: bool = False) -> None:
        """All ranks call this, and it changes no state. Rank 0 writes the files in the background, in this order."""
        training = {name: part.state_dict() for name, part in self._present_parts().items()}
        rank_statistics = []
        if self.comm.size > 1:
            rank_statistics = self.comm.gather([each.read().cpu() for each in self.statistics])
        if self.comm.is_main:
            checkpoint = Checkpoint(
                **vars(self.description),
                run_id=self.run_id,
                epoch=self.progress.epoch,
                state_dict=self.model.state_dict(),
                training=training,
                rank_statistics=rank_statistics,
            )
            self.writer.submit(checkpoint.content(), lambda copy: self._write(Checkpoint.of(copy), names, ema_is_best))
        self.saved_at = time.monotonic()

    def save_now(self) -> None:
        """On the way out."""
        self.save([LATEST])
        self.writer.wait()

    def read_best(self) -> Checkpoint | None:
        self.writer.wait()
        file = self.folder / BEST
        try:
            return self.comm.on_main(lambda: read_checkpoint(file) if file.exists() else None)
        except UserError as error:
            raise DataError(f"{error} To go on without it, move it away.") from error

    def _write(self, checkpoint: Checkpoint, names: list[str], ema_is_best: bool) -> None:
        if not all(checkpoint.state_dict[name].isfinite().all() for name, _ in self.model.named_parameters()):
            raise UserError("the weights have overflowed, so they were not saved. Lower the rate, and resume.")
        for name in names:
            written = _with_averaged_weights(checkpoint) if name == BEST and ema_is_best else checkpoint
            Retrier().retry(partial(self.write_file, self.folder / name, written.content()), self.folder / name)
        self.folder.prune(checkpoint.epoch)

    def restore(self, checkpoint: Checkpoint, best: Checkpoint | None) -> None:
        """All but the model's weights, which it was built with. `best` may be from later, and its score stands."""
        if self.comm.is_main:
            report_changes(checkpoint, self.description)
        for name, part in self._present_parts().items():
            if name in checkpoint.training:
                part.load_state_dict(checkpoint.training[name])
        if len(checkpoint.rank_statistics) == self.comm.size:
            for own, flat in zip(self.statistics, checkpoint.rank_statistics[self.comm.rank], strict=False):
                own.write(flat)
        self.run_id = checkpoint.run_id
        progress, of_best = self.progress, Progress(**best.training["progress"]) if best else Progress(0)
        progress.best_scores, progress.best_epoch = of_best.best_scores, of_best.best_epoch
        progress.best_scored_on = of_best.best_scored_on
        if best:
            self.comm.on_main(lambda: self.folder.take_over(best))
        log.info("Resuming %s at %s", checkpoint.file, self.progress.place)


def _with_averaged_weights(checkpoint: Checkpoint) -> Checkpoint:
    return dataclasses.replace(
        checkpoint,
        state_dict=checkpoint.training["ema"]["state_dict"],
        live_state_dict=checkpoint.state_dict,
        precision=over_fp32_weights(checkpoint.precision),
    )


def ready_to_score(checkpoint: Checkpoint, arch: str | None, precision: Precision, size: Size) -> nn.Module:
    """A checkpoint's model on the device, in that precision."""
    with restored_generators():  # Building draws initial weights.
        model = checkpoint.build_model(arch)
        place_model(model, precision.device, [size], f"model of {Path(checkpoint.file).name}")
    precision.convert(model)
    return model
