"""Several checkpoints as one model: the mean of their probabilities."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from imtrain.classifier import Answers, Classifier, prediction_device
from imtrain.data.readers.split import Split
from imtrain.models.user_file import names_python_file
from imtrain.results.checkpoint import Checkpoint, read_checkpoint
from imtrain.results.run_dir import checkpoints_in
from imtrain.system.errors import UserError


def _arch_for(saved: Checkpoint, trusted: Sequence[str]) -> str | None:
    """Of the model files that the user has named, the one with this checkpoint's file name and class."""
    stored = saved.architecture.arch
    if not names_python_file(stored):
        return None
    return next((arch for arch in trusted if Path(arch).name == Path(stored).name), None)


class Ensemble:
    def __init__(self, paths: Sequence[str], trusted: Sequence[str]) -> None:
        """Each path is a checkpoint, a run's folder or a folder of folds."""
        files = [file for path in paths for file in checkpoints_in(Path(path).expanduser())]
        self.members: list[Classifier] = []
        self.device = prediction_device()  # One for all members, as they are given the same batches.
        for saved in map(read_checkpoint, files):
            arch = trusted[0] if len(files) == len(trusted) == 1 else _arch_for(saved, trusted)
            member = Classifier(saved, arch, self.device)
            first = self.members[0] if self.members else member
            if (member.classes, member.multi_label) != (first.classes, first.multi_label):
                raise UserError(f"{files[0]} and {saved.file} are not for the same classes. Leave one of them out.")
            self.members.append(member)
        self.classes, self.multi_label = first.classes, first.multi_label

    def answers(
        self, images: Split, compute: Callable[[Classifier, Tensor], Tensor], mirror: bool
    ) -> Iterator[Answers]:
        """Members with the same preprocessing share one reading of the images."""
        groups: dict[str, list[Classifier]] = {}
        for member in self.members:
            groups.setdefault(repr((member.preprocessing, member.has_16_bit_scale)), []).append(member)
        batch_size = min(member.batch_size for member in self.members)

        def share_of(members: list[Classifier], batch: Tensor) -> Tensor:
            views = [batch, batch.flip(3)] if mirror else [batch]
            parts = [compute(member, view) for member in members for view in views]
            return sum(parts[1:], parts[0]) / (len(self.members) * len(views))

        with contextlib.ExitStack() as passes:
            streams = [
                each[0].answers(images, functools.partial(share_of, each), batch_size) for each in groups.values()
            ]
            for shares in zip(*(passes.enter_context(contextlib.closing(each)) for each in streams), strict=True):
                yield functools.reduce(_added, shares)


def _added(first: Answers, second: Answers) -> Answers:
    indices, in_first, in_second = np.intersect1d(first.indices, second.indices, return_indices=True)
    rows = first.rows[in_first.tolist()] + second.rows[in_second.tolist()] if len(indices) else first.rows[:0]
    return Answers(indices, rows, first.failures | second.failures)
