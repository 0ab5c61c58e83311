"""Save the state of all the components of training in the background, and restore it on resume."""

import dataclasses
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from imtrain.distributed.comm import ProcessGroup
from imtrain.results.checkpoint import Checkpoint, Metadata, read_checkpoint, save_checkpoint
from imtrain.results.resume import log_changed_options
from imtrain.results.run_dir import BEST, RunDir
from imtrain.system.errors import DataError, UserError, join_first_few
from imtrain.system.files import Retrier
from imtrain.training.amp import GradScaler, ema_precision
from imtrain.training.optimizers import load_optimizer_state
from imtrain.training.state import BatchNormBuffers, Progress

log = logging.getLogger("imtrain")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclasses.dataclass
class OptimizerState:
    """The optimizer and the gradient scaler, which share one entry of the checkpoint."""

    optimizer: torch.optim.Optimizer
    scaler: GradScaler

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), **self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_optimizer_state(self.optimizer, state["optimizer"])
        self.scaler.load_state_dict(state)


@dataclasses.dataclass
class ExtraState:
    """The state of a module without its `model` attribute, which the checkpoint stores as `state_dict`."""

    module: nn.Module

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.module.state_dict().items() if not name.startswith("model.")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, current = ({(name, value.shape) for name, value in each.items()} for each in (state, self.state_dict()))
        if differing := sorted({name for name, _ in saved ^ current}):
            raise UserError(
                f"a resumed run cannot change the parameters that are trained with the model "
                f"({join_first_few(differing, 2)}), such as a teacher's feature projections. "
                "Use the original options, or a new --save_dir."
            )
        self.module.load_state_dict(state, strict=False)


class BackgroundWriter:
    """Copies a state to CPU memory, which is all that training waits for, and writes the copy in a thread."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        # These are reused, because copying into existing pages is several times faster than into new ones.
        self.buffers: dict[tuple[Any, ...], Tensor] = {}

    def _copy(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, Tensor):
            key = (*path, value.shape, value.dtype)
            if key not in self.buffers:
                self.buffers[key] = torch.empty_like(value, device="cpu", pin_memory=value.is_cuda)
            return self.buffers[key].copy_(value.detach(), non_blocking=True)
        if isinstance(value, dict):
            return {key: self._copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._copy(item, (*path, number)) for number, item in enumerate(value))
        return value

    def submit(self, state: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        self.wait()
        snapshot = self._copy(state, ())
        copied = torch.cuda.Event(blocking=True) if torch.cuda.is_initialized() else None
        if copied:
            copied.record()

        def finish() -> None:
            if copied:
                copied.synchronize()
            write(snapshot)

        self.pending = self.thread.submit(finish)

    def raise_if_failed(self) -> None:
        if self.pending and self.pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Finish a save that has begun, whatever else has gone wrong."""
        self.thread.shutdown()
        self.wait()


@dataclasses.dataclass
class Checkpointer:
    metadata: Metadata
    model: nn.Module
    progress: Progress
    components: dict[str, Stateful]
    """Everything else that has state, by its key in the checkpoint."""
    bn_buffers: list[BatchNormBuffers]
    """Of the model, and of the EMA if there is one. They differ between ranks, so every rank's are saved."""
    run_dir: RunDir
    comm: ProcessGroup
    writer: BackgroundWriter = dataclasses.field(default_factory=BackgroundWriter)
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    def minutes_since_save(self) -> float:
        return (time.monotonic() - self.saved_at) / 60

    def save(self, names: list[str], ema_is_best: bool = False) -> None:
        """All ranks call this. Rank 0 writes the named files in the background, in that order."""
        training = {"progress": self.progress.state_dict()}
        training |= {name: component.state_dict() for name, component in self.components.items()}
        rank_statistics = []
        if self.comm.size > 1:
            rank_statistics = self.comm.gather([buffers.read().cpu() for buffers in self.bn_buffers])
        if self.comm.is_main:
            checkpoint = Checkpoint(
                **vars(self.metadata),
                run_id=self.run_id,
                epoch=self.progress.epoch,
                state_dict=self.model.state_dict(),
                training=training,
                rank_statistics=rank_statistics,
            )
            self.writer.submit(checkpoint.to_dict(), partial(self._write, names=names, ema_is_best=ema_is_best))
        self.saved_at = time.monotonic()

    def _write(self, content: dict[str, Any], names: list[str], ema_is_best: bool) -> None:
        checkpoint = Checkpoint.from_dict(content)
        if not all(checkpoint.state_dict[name].isfinite().all() for name, _ in self.model.named_parameters()):
            raise UserError(
                "the model's parameters have overflowed, so they were not saved. "
                "Lower the learning rate (--lr), and resume."
            )
        for name in names:
            file = self.run_dir / name
            state = _with_ema_weights(checkpoint).to_dict() if name == BEST and ema_is_best else content
            Retrier().retry(partial(save_checkpoint, file, state), file)
        self.run_dir.prune(checkpoint.epoch)

    def read_best(self) -> Checkpoint | None:
        self.writer.wait()
        file = self.run_dir / BEST
        try:
            return self.comm.on_main(lambda: read_checkpoint(file) if file.exists() else None)
        except UserError as error:
            raise DataError(f"{error} To continue without it, move it away.") from error

    def restore(self, checkpoint: Checkpoint, best: Checkpoint | None) -> None:
        """Restore everything except the model, which is built with the checkpoint's weights.

        `best` may be from a later epoch than `checkpoint`. Its metrics are still the ones to beat.
        """
        if self.comm.is_main:
            log_changed_options(checkpoint, self.metadata)
        self.progress.load_state_dict(checkpoint.training["progress"])
        for name, component in self.components.items():
            if name in checkpoint.training:
                component.load_state_dict(checkpoint.training[name])
        if len(checkpoint.rank_statistics) == self.comm.size:
            for buffers, values in zip(self.bn_buffers, checkpoint.rank_statistics[self.comm.rank], strict=False):
                buffers.write(values)
        self.run_id = checkpoint.run_id
        at_best = Progress(**best.training["progress"]) if best else Progress(0)
        self.progress.best_scores = at_best.best_scores
        self.progress.best_epoch = at_best.best_epoch
        self.progress.best_scored_on = at_best.best_scored_on
        if best:
            self.comm.on_main(lambda: self.run_dir.copy_best_from(best))
        log.info("Resuming %s at %s", checkpoint.file, self.progress)


def _with_ema_weights(checkpoint: Checkpoint) -> Checkpoint:
    return dataclasses.replace(
        checkpoint,
        state_dict=checkpoint.training["ema"]["state_dict"],
        live_state_dict=checkpoint.state_dict,
        precision=ema_precision(checkpoint.precision),
    )
