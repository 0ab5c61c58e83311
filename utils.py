"""What a run measures and writes down: metrics, meters, losses, logs and checkpoint files."""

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
from torch import Tensor, nn
from tqdm import tqdm

from imtrain.config.options import Options
from imtrain.distributed.comm import ProcessGroup
from imtrain.results.columns import added_names, history_line, history_rows, history_table
from imtrain.results.scores import describe_scores, describe_skipped
from imtrain.system.files import append_bytes, atomic_write, write_text, writing_to
from imtrain.training.progress import Progress

log = logging.getLogger("imtrain")


# Measuring


class Metric:
    """Sample-weighted means by name, over all ranks. The sums stay on the device. All ranks must read together."""

    def __init__(self, names: str | Sequence[str] = (), comm: ProcessGroup | None = None) -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        self.comm = comm or ProcessGroup()
        self.sums = torch.zeros(len(self.names), dtype=torch.float64, device=self.comm.device)
        self.count = self.sums.new_zeros(())

    def update(self, means: Mapping[str, Tensor] | Tensor | float, count: Tensor | int = 1) -> None:
        """Add the means of `count` samples: by name, or in the order of `names`. A count of 0 adds not even a NaN."""
        if isinstance(means, Mapping):
            self._add_names(means)
            # A loss term that a batch lacks has added nothing to its loss.
            means = torch.stack([means[name] if name in means else self.count * 0 for name in self.names])
        count = torch.as_tensor(count)
        self.sums.add_(torch.where(count > 0, torch.as_tensor(means).detach().double() * count, 0))
        self.count.add_(count)

    def _add_names(self, names: Mapping[str, Any]) -> None:
        if new := [name for name in names if name not in self.names]:
            self.names += new
            self.sums = F.pad(self.sums, (0, len(new)))

    def read(self) -> dict[str, float]:
        totals = self.state_dict()
        count = totals.pop("count")
        return {name: total / count if count else math.nan for name, total in totals.items()}

    @property
    def avg(self) -> float:
        """The first name's mean."""
        return self.read()[self.names[0]]

    def reset(self) -> None:
        self.sums.zero_()
        self.count.zero_()

    def state_dict(self) -> dict[str, float]:
        """The sums of all ranks, and their count."""
        totals: Counter[str] = Counter()
        for own in self.comm.gather(dict(zip(self.names, self.sums.tolist(), strict=True), count=self.count.item())):
            totals.update(own)
        return dict(totals)

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Rank 0 takes the sums of all, so the number of ranks may change."""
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


def accuracy(output: Tensor, target: Tensor, topk: Sequence[int] = (1,), per_image: bool = False) -> list[Tensor]:
    """Top-k accuracy in per cent, with k capped by the class count. Of equal scores, the lower class comes first."""
    own = output.gather(1, target[:, None])
    is_lower_class = torch.arange(output.shape[1], device=output.device) < target[:, None]
    # Ties are common in bf16, and `topk` breaks them in another way than `argmax`.
    ahead = torch.where(is_lower_class, output >= own, output > own).sum(1)
    is_finite = output.isfinite().all(1)  # A diverged model is never right.
    hits = [((ahead < k) & is_finite).double() for k in topk]
    return [100 * (hit if per_image else hit.mean()) for hit in hits]


# Losses on the labels


class LabelSmoothLoss(nn.Module):
    """Cross entropy for class numbers or rows of probabilities. The true class keeps 1 - eps; the others share eps."""

    def __init__(self, smoothing: float = 0.0, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is mean, sum or none, not {reduction!r}")
        self.smoothing, self.reduction = smoothing, reduction

    def smoothed(self, logits: Tensor, target: Tensor) -> Tensor:
        """The targets as rows of probabilities."""
        rows = target if target.ndim == 2 else torch.zeros_like(logits).scatter_(1, target[:, None], 1.0)
        if not self.smoothing:
            return rows
        other = self.smoothing / (logits.shape[1] - 1)
        return rows * (1 - self.smoothing - other) + other

    def per_image(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.smoothed(logits, target) if self.smoothing else target, reduction="none")

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        losses = self.per_image(logits, target)
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()


class BinaryLoss(LabelSmoothLoss):
    """Binary cross entropy on the same targets, averaged over the classes."""

    def __init__(self, smoothing: float = 0.0, reduction: str = "mean", threshold: float | None = None) -> None:
        super().__init__(smoothing, reduction)
        self.threshold = threshold

    def per_image(self, logits: Tensor, target: Tensor) -> Tensor:
        rows = self.smoothed(logits, target)
        if self.threshold is not None:
            rows = (rows > self.threshold).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, rows, reduction="none").mean(1)


class ClassWeighted(nn.Module):
    """Weighs each image's loss so that all classes count equally. Over an epoch, the weights have a mean of 1."""

    weights: Tensor

    def __init__(self, loss: nn.Module, counts: np.ndarray) -> None:
        super().__init__()
        self.loss = loss
        weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(1, counts))
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32), persistent=False)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        weights = (target * self.weights).sum(1) if target.ndim == 2 else self.weights[target]
        return weights * self.loss(logits, target)


class TagLoss(nn.Module):
    """For --multi_label: each class is a choice between two. Binary cross entropy, averaged over the classes."""

    weights: Tensor

    def __init__(self, smoothing: float, threshold: float | None, shares: np.ndarray) -> None:
        """A class that this share of the images has counts as much where it is present as where it is absent."""
        super().__init__()
        self.smoothing, self.threshold = smoothing, threshold
        sides = np.stack([1 - shares, shares])
        weights = np.divide(0.5, sides, out=np.ones_like(sides), where=sides > 0)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32), persistent=False)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        rows = target * (1 - 2 * self.smoothing) + self.smoothing
        if self.threshold is not None:
            rows = (rows > self.threshold).to(logits.dtype)
        if_absent, if_present = self.weights.to(target.dtype)
        weights = if_absent.lerp(if_present, target)
        return F.binary_cross_entropy_with_logits(logits, rows, weights, reduction="none").mean(1)


def build_label_loss(opt: Options, class_counts: np.ndarray, images: int) -> nn.Module:
    """From logits and targets to a loss for each image."""
    smoothing = opt.label_smoothing_eps if opt.label_smoothing else 0
    if opt.multi_label:
        shares = class_counts / images if opt.class_weights else np.full(len(class_counts), 0.5)
        return TagLoss(smoothing, opt.bce_target_thresh, shares)
    loss = BinaryLoss(smoothing, "none", opt.bce_target_thresh) if opt.bce_loss else LabelSmoothLoss(smoothing, "none")
    return ClassWeighted(loss, class_counts) if opt.class_weights else loss


# Writing down


class Step(NamedTuple):
    series: str
    """`update` for the epoch's running means, `epoch` for its end, and `class_top1` or `class_ap` by class."""
    number: int
    """Of the update, or else of the epoch."""


class Tracker(Protocol):
    """A receiver of all that a run logs. It is called on rank 0."""

    def log(self, step: Step, values: dict[str, float]) -> None: ...


class ProgressMeter:
    """The log's lines, and in a terminal one bar for the whole run, which takes the place of the updates' lines."""

    REFRESH_SECONDS = 0.5

    def __init__(self, progress: Progress, epochs: int, epoch_size: int, classes: int) -> None:
        self.epochs, self.classes = epochs, classes
        self.progress, self.epoch_size, self.total = progress, epoch_size, epochs * epoch_size
        self.rate = AverageMeter("img/s")
        self.bar = tqdm(disable=True)
        self.figures = ""
        self._start_clocks()

    @property
    def done(self) -> int:
        """The images of the whole run so far."""
        return self.progress.epoch * self.epoch_size + self.progress.position

    @property
    def epoch(self) -> str:
        """As people count. The files count from 0."""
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
        """This leaves the time of validation out of the rate."""
        self.refreshed_at, self.done_at_refresh = time.perf_counter(), self.done

    def is_stale(self) -> bool:
        return not self.bar.disable and time.perf_counter() - self.refreshed_at > self.REFRESH_SECONDS

    def refresh(self, means: dict[str, float]) -> None:
        now = time.perf_counter()
        seconds = now - self.refreshed_at
        self.rate.update((self.done - self.done_at_refresh) / seconds, seconds)
        self.refreshed_at, self.done_at_refresh = now, self.done
        seconds_per_image = (now - self.started_at) / max(1, self.done - self.done_at_start)
        left = tqdm.format_interval((self.total - self.done) * seconds_per_image)
        top1 = f"  top1 {means['top1']:.1f}" if "top1" in means else ""
        self.figures = f"loss {means['loss']:.3f}{top1}  {self.rate.val:,.0f} img/s  {left} left"
        self.bar.n = self.done
        self.bar.set_description_str(f"{self.epoch}  {self.figures}")

    def log(self, step: Step, values: dict[str, float]) -> None:
        progress = self.progress
        added = "".join(f"  {name} {values[name]:.4g}" for name in added_names(values))
        if step.series == "update":
            place = f"{self.epoch} [{progress.position}/{self.epoch_size}]"
            line = f"{place}  lr {values['lr']:.3g}{added}  data wait {progress.data_wait:.0%}  {self.figures}"
            log.log(logging.INFO if self.bar.disable else logging.DEBUG, "%s", line)
        elif step.series == "epoch":
            line = f"{self.epoch} done: train loss {values['train_loss']:.4f}{added}"
            if "val_loss" in values:
                line += (
                    f"  val {describe_scores(values, self.classes, 'val_')}{describe_skipped(values['val_skipped'])}"
                )
            line += "".join(f"  {name} {values[name]:.2f}" for name in ("ema_top1", "ema_map") if name in values)
            speed = f"{values['images_per_s']:,.0f} img/s, data wait {values['data_wait']:.0%}"
            speed += f", waiting for other ranks {values['rank_wait']:.0%}" if "rank_wait" in values else ""
            log.info("%s  (%s)", line, speed)


class Logger:
    """log.csv, which the report draws too. The checkpoint keeps its text, so a resume repeats and loses no row."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self._take("")

    def _take(self, table: str) -> None:
        self.table = table
        self.columns = next(csv.reader(io.StringIO(table)), [])
        self.last_row = self.rows[-1] if table else {}

    @property
    def rows(self) -> list[dict[str, float]]:
        return history_rows(self.table)

    def log(self, step: Step, values: dict[str, float]) -> None:
        if step.series != "epoch" or self.file is None:
            return
        row = {"epoch": step.number, **values}
        if row.keys() <= set(self.columns):
            line = history_line(row, self.columns)
            self.table, self.last_row = self.table + line, row
            append_bytes(self.file, line.encode())
        else:  # The header changes.
            self._replace(history_table([*self.rows, row]))

    def _replace(self, table: str) -> None:
        self._take(table)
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
    """TensorBoard curves. Its state is the length of its files, and a resume cuts off what came after."""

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
        if self.file is None:  # A new file for each start, which a TensorBoard that is watching moves on to.
            self.file = self.folder / f"events.out.tfevents.{time.time_ns()}.imtrain"
            events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
            with writing_to(self.folder):
                self.folder.mkdir(exist_ok=True)
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        append_bytes(self.file, records.getvalue())

    def clear(self) -> None:
        """The folder is made at once, as it marks a training run that has not yet saved."""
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


def save_checkpoint(filename: Path | str, state: dict[str, Any], rank: int = 0) -> None:
    """On rank 0 only. The file is replaced in one move, once the new one is whole and synced."""
    if rank == 0:
        with atomic_write(Path(filename)) as file:
            torch.save(state, file)
