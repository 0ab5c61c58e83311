"""Metrics, meters and loggers, and re-exports of `accuracy`, `LabelSmoothLoss` and `save_checkpoint`."""

import contextlib
import csv
import io
import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from tqdm import tqdm

from imtrain.config.options import Options
from imtrain.distributed.comm import ProcessGroup
from imtrain.losses import LabelSmoothLoss as LabelSmoothLoss
from imtrain.metrics import accuracy as accuracy
from imtrain.metrics import format_log, format_log_row, is_builtin_column, parse_log
from imtrain.results.checkpoint import save_checkpoint as save_checkpoint
from imtrain.results.evaluation import format_skipped
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import append_bytes, write_text, writing_to
from imtrain.tasks import Task
from imtrain.training.state import Progress

log = logging.getLogger("imtrain")


def sum_loss_terms(losses: Mapping[str, Tensor], weights: Mapping[str, float], batch_size: int) -> Tensor:
    """Return the weighted sum of the terms for each image. A term has one value per image, or one for the batch."""
    terms = []
    for name, value in losses.items():
        if is_builtin_column(name):
            raise UserError(f"log.csv already has a column called {name!r}. Give the loss term another name.")
        if value.shape not in ((), (1,), (batch_size,)):
            raise UserError(
                f"the loss term {name!r} has the shape {tuple(value.shape)}. "
                f"Reduce it to one value for each of the {batch_size} images, or to one for the batch."
            )
        weight = weights.get(name, 1)
        terms.append(value.float() if weight == 1 else weight * value.float())
    return sum(terms[1:], terms[0]).expand(batch_size)


class Metric:
    """Running means by name, weighted by sample and taken over all ranks.

    The sums stay on the device until they are read, which all ranks must do together.
    """

    def __init__(self, names: str | Sequence[str] = (), comm: ProcessGroup | None = None) -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        self.comm = comm or ProcessGroup()
        self.reset()
        self.commit()

    def reset(self) -> None:
        self.sums = torch.zeros(len(self.names), dtype=torch.float64, device=self.comm.device)
        self.count = self.sums.new_zeros(())

    def update(self, means: Mapping[str, Tensor] | Tensor | float, count: Tensor | int = 1) -> None:
        """Add the means of `count` samples, by name or in the order of `names`. A count of 0 ignores even a NaN."""
        if isinstance(means, Mapping):
            if new_names := [name for name in means if name not in self.names]:
                self.names, self.sums = self.names + new_names, F.pad(self.sums, (0, len(new_names)))
            # A loss term that is missing from a batch counts as zero.
            means = torch.stack([means[name] if name in means else self.count * 0 for name in self.names])
        count = torch.as_tensor(count)
        self.sums = self.sums + torch.where(count > 0, torch.as_tensor(means).detach().double() * count, 0)
        self.count = self.count + count

    @torch.no_grad()
    def update_per_image(self, values: Mapping[str, Tensor], count: int) -> None:
        """Add the values of a batch's first `count` images, unless the first name's mean is not finite."""
        means = torch.stack(torch.broadcast_tensors(*values.values()))[:, :count].mean(1).unbind()
        self.update(dict(zip(values, means, strict=True)), count * means[0].isfinite())

    def commit(self) -> None:
        """Remember the current sums, for a later rollback."""
        self.committed = self.names, self.sums, self.count

    def rollback(self) -> None:
        self.names, self.sums, self.count = self.committed

    def read(self) -> dict[str, float]:
        totals = self.state_dict()
        count = totals.pop("count")
        return {name: total / count if count else math.nan for name, total in totals.items()}

    @property
    def avg(self) -> float:
        """The mean of the first name."""
        return self.read()[self.names[0]]

    def state_dict(self) -> dict[str, float]:
        """Return the sums and the count, added up over all ranks."""
        local = dict(zip(self.names, self.sums.tolist(), strict=True), count=self.count.item())
        totals: Counter[str] = Counter()
        for of_one_rank in self.comm.gather(local):
            totals.update(of_one_rank)
        return dict(totals)

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Rank 0 takes over the sums of all ranks, so the number of ranks may change."""
        self.reset()
        if self.comm.is_main and state["count"]:
            self.names = [name for name in state if name != "count"]
            self.sums = self.sums.new_tensor([state[name] for name in self.names])
            self.count.fill_(state["count"])


class AverageMeter:
    """The latest and the mean value of a scalar, or of each element of an array."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self) -> None:
        self.val: Any = math.nan
        self.sum: Any = 0
        self.count: Any = 0

    def update(self, val: Any, n: Any = 1) -> None:
        self.val = np.asarray(val, np.float64)
        self.sum = self.sum + np.where(np.asarray(n) > 0, self.val, 0) * n
        self.count = self.count + n

    @property
    def avg(self) -> Any:
        with np.errstate(invalid="ignore"):
            return np.divide(self.sum, self.count)


class Step(NamedTuple):
    series: str
    """`update` for the epoch's running means, `epoch` for its end, and `class_top1` or `class_ap` for each class."""
    number: int
    """The number of the update in the series `update`, and otherwise of the epoch."""


class Tracker(Protocol):
    """Receives everything that a run logs, on rank 0."""

    def log(self, step: Step, values: dict[str, float]) -> None: ...


class ProgressMeter:
    """Writes the progress lines of the log. In a terminal, one progress bar replaces the lines for updates."""

    REFRESH_SECONDS = 0.5

    def __init__(self, progress: Progress, opt: Options, task: Task) -> None:
        self.progress, self.task, self.num_classes = progress, task, opt.num_classes
        self.epochs, self.epoch_size = opt.epochs, opt.images["train"]
        self.total = self.epochs * self.epoch_size
        self.throughput = AverageMeter("img/s")
        self.bar = tqdm(disable=True)
        self.status = ""
        self._start_clocks()

    @property
    def done(self) -> int:
        """The number of images that the whole run has trained on so far."""
        return self.progress.epoch * self.epoch_size + self.progress.position

    @property
    def epoch(self) -> str:
        """The log counts epochs from 1, and the files count them from 0."""
        return f"epoch {self.progress.epoch + 1}/{self.epochs}"

    def _start_clocks(self) -> None:
        self.started_at, self.done_at_start = time.perf_counter(), self.done
        self.begin_epoch()

    @contextlib.contextmanager
    def running(self, may_show_bar: bool) -> Iterator[None]:
        # mpirun gives its processes a terminal for standard output, and a pipe for errors.
        has_bar = may_show_bar and sys.stdout.isatty() and sys.stderr.isatty()
        layout = {"bar_format": "{percentage:3.0f}%|{bar}| {desc}", "dynamic_ncols": True, "leave": False}
        self._start_clocks()
        with tqdm(total=self.total, initial=self.done, disable=not has_bar, **layout) as self.bar:  # type: ignore[call-overload]
            yield

    def begin_epoch(self) -> None:
        """Restart the clock, so that validation does not lower the throughput."""
        self.refreshed_at, self.done_at_refresh = time.perf_counter(), self.done

    def is_stale(self) -> bool:
        return not self.bar.disable and time.perf_counter() - self.refreshed_at > self.REFRESH_SECONDS

    def refresh(self, means: dict[str, float]) -> None:
        now = time.perf_counter()
        seconds = now - self.refreshed_at
        self.throughput.update((self.done - self.done_at_refresh) / seconds, seconds)
        self.refreshed_at, self.done_at_refresh = now, self.done
        seconds_per_image = (now - self.started_at) / max(1, self.done - self.done_at_start)
        left = tqdm.format_interval((self.total - self.done) * seconds_per_image)
        top1 = f"  top1 {means['top1']:.1f}" if "top1" in means else ""
        self.status = f"loss {means['loss']:.3f}{top1}  {self.throughput.val:,.0f} img/s  {left} left"
        self.bar.n = self.done
        self.bar.set_description_str(f"{self.epoch}  {self.status}")

    def log(self, step: Step, values: dict[str, float]) -> None:
        progress = self.progress
        added = "".join(f"  {name} {values[name]:.4g}" for name in values if not is_builtin_column(name))
        if step.series == "update":
            position = f"{self.epoch} [{progress.position}/{self.epoch_size}]"
            line = f"{position}  lr {values['lr']:.3g}{added}  data wait {progress.data_wait:.0%}  {self.status}"
            log.log(logging.INFO if self.bar.disable else logging.DEBUG, "%s", line)
        elif step.series == "epoch":
            line = f"{self.epoch} done: train loss {values['train_loss']:.4f}{added}"
            if "val_loss" in values:
                line += f"  val {self.task.format_metrics(values, self.num_classes, 'val_')}"
                line += format_skipped(values["val_skipped"])
            if (name := f"ema_{self.task.main_metric}") in values:
                line += f"  {name} {values[name]:.2f}"
            speed = f"{values['images_per_s']:,.0f} img/s, data wait {values['data_wait']:.0%}"
            speed += f", waiting for other ranks {values['rank_wait']:.0%}" if "rank_wait" in values else ""
            log.info("%s  (%s)", line, speed)


class Logger:
    """Writes log.csv. The checkpoint stores its text, so a resumed run neither repeats nor loses a row."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self._set_text("")

    def _set_text(self, table: str) -> None:
        self.table = table
        self.columns = next(csv.reader(io.StringIO(table)), [])
        self.last_row = self.rows[-1] if table else {}

    @property
    def rows(self) -> list[dict[str, float]]:
        return parse_log(self.table)

    def log(self, step: Step, values: dict[str, float]) -> None:
        if step.series != "epoch" or self.file is None:
            return
        row = {"epoch": step.number, **values}
        if row.keys() <= set(self.columns):
            line = format_log_row(row, self.columns)
            self.table, self.last_row = self.table + line, row
            append_bytes(self.file, line.encode())
        else:  # The header changes.
            self._replace(format_log([*self.rows, row]))

    def _replace(self, table: str) -> None:
        self._set_text(table)
        if self.file and table:
            write_text(self.file, table)
        elif self.file:
            self.file.unlink(missing_ok=True)

    def clear(self) -> None:
        self._replace("")

    def state_dict(self) -> dict[str, Any]:
        return {"table": self.table}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._replace(state["table"])


class TBLog:
    """Writes TensorBoard's event files. Its state is their lengths, and a resume truncates them to those."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.file: Path | None = None

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("events.out.tfevents.*.imtrain")) if self.folder else []

    def log(self, step: Step, values: dict[str, float]) -> None:
        if self.folder is None:
            return
        point = Event(wall_time=time.time(), step=step.number)
        for name, value in values.items():
            tag = f"{step.series}/{name}".encode(errors="backslashreplace")  # A class name need not be valid UTF-8.
            point.summary.value.add(tag=tag.decode(), simple_value=value)
        events = [point]
        if self.file is None:  # Each start gets a new file, which a running TensorBoard picks up.
            self.file = self.folder / f"events.out.tfevents.{time.time_ns()}.imtrain"
            events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
            with writing_to(self.folder):
                self.folder.mkdir(exist_ok=True)
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        append_bytes(self.file, records.getvalue())

    def clear(self) -> None:
        """This also creates the folder, which marks a training run that has not saved a checkpoint yet."""
        if self.folder:
            self.folder.mkdir(exist_ok=True)
        for file in self._files():
            file.unlink()

    def state_dict(self) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in self._files()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        for file in self._files():
            if file.name in state:
                os.truncate(file, min(state[file.name], file.stat().st_size))
            else:
                file.unlink()


class WandbLog:
    """Logs to Weights & Biases. A resumed run continues the same W&B run."""

    def __init__(self, opt: Options, run_id: str) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("--wandb needs the wandb package. Run: python -m pip install wandb") from error
        folder = Path(opt.save_dir)
        try:
            settings = wandb.Settings(console="off")  # Otherwise W&B takes over the standard streams.
            self.run = wandb.init(
                project=opt.wandb, dir=folder, id=run_id, name=folder.name, resume="allow", settings=settings
            )
        except wandb.Error as error:
            remedy = "Run `wandb login`, or set WANDB_MODE=offline."
            raise UserError(f"cannot log to the W&B project {opt.wandb}: {first_line(error)} {remedy}") from error
        self.run.config.update(dict(vars(opt)), allow_val_change=True)
        # W&B has one step counter for all curves, so each series needs its own x-axis.
        self.run.define_metric("update/*", step_metric="update")
        self.run.define_metric("epoch/*", step_metric="epoch")

    def log(self, step: Step, values: dict[str, float]) -> None:
        if step.series in ("update", "epoch"):  # A curve for each of a thousand classes would slow W&B's pages down.
            self.run.log({step.series: step.number, **{f"{step.series}/{name}": x for name, x in values.items()}})

    def close(self) -> None:
        self.run.finish()
