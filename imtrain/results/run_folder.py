"""A run's folder: the names of its files, who may write there, and which checkpoint to resume."""

import contextlib
import dataclasses
import logging
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from imtrain.results.checkpoint import Checkpoint, read_checkpoint
from imtrain.system.errors import UserError
from imtrain.system.files import atomic_write, lock_folder

log = logging.getLogger("imtrain")

LATEST, BEST = "latest.pth", "best.pth"
OPTIONS, LOG, HISTORY, CURVES = "options.yaml", "train.log", "log.csv", "tensorboard"
RESULT, REPORT, UNREADABLE, DONE = "result.json", "report.html", "unreadable.txt", "train.done"


def new_run_dir() -> str:
    return str(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute())


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Only rank 0 touches it. The fields are named after their flags."""

    save_dir: str
    checkpoint_format: str
    keep_checkpoints: int | None
    resume: str | None
    auto_resume: bool

    @property
    def path(self) -> Path:
        return Path(self.save_dir)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def numbered_name(self, epoch: int) -> str:
        return self.checkpoint_format.format(epoch=epoch)

    def checkpoints(self) -> list[Path]:
        """Under this command's --checkpoint_format, or the default one."""
        fixed_parts = re.split(r"\{[^}]*\}", self.checkpoint_format.removeprefix("./"))
        numbered = r"\s*\d+".join(map(re.escape, fixed_parts))
        pattern = re.compile(rf"{numbered}|checkpoint_\d+\.pth|(latest|best)\.pth")
        return [file for file in self.path.glob("*") if pattern.fullmatch(file.name)]

    def aside_from_training(self, name: str) -> Path:
        """Where to write without touching a training run's files, be it finished or in its first epoch."""
        is_taken = self.checkpoints() or (self / HISTORY).exists() or (self / CURVES).exists()
        return self / name if is_taken else self.path

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. A start that is refused leaves no new folder behind."""
        is_new = not self.path.exists()
        with lock_folder(self.path):
            try:
                yield
            finally:
                if is_new and {file.name for file in self.path.iterdir()} <= {".lock", LOG}:
                    shutil.rmtree(self.path, ignore_errors=True)

    @property
    def resumes_own_file(self) -> bool:
        return self.resume is not None and Path(self.resume).parent.resolve() == self.path.resolve()

    def file_to_resume(self) -> Path | None:
        present = self.checkpoints()
        if self.auto_resume and present:
            # A kill during the first epoch's saves can leave a best.pth with no latest.pth.
            return max(present, key=lambda file: (file.name == LATEST, file.stat().st_mtime_ns))
        if present and not self.resumes_own_file:
            raise UserError(
                f"{self.path} holds the checkpoints of an earlier run. "
                "Continue that one with --auto_resume, or choose another --save_dir."
            )
        return Path(self.resume) if self.resume else None

    def best_so_far(self, resumed: Checkpoint) -> Checkpoint | None:
        """best.pth, which may be from later than `resumed`. It follows a run that is resumed into a new folder."""
        own = self / BEST
        file = own if own.exists() else Path(resumed.file).with_name(BEST)
        if not file.exists():
            return None
        try:
            best = read_checkpoint(file)
        except UserError as error:
            log.warning("%s The next epoch will write a new %s.", error, BEST)
            return None
        if file != own:
            if best.run_id != resumed.run_id:
                return None
            with open(file, "rb") as original, atomic_write(own) as copy:
                shutil.copyfileobj(original, copy)
        return best

    def prune(self, epoch: int) -> None:
        """Remove all but the last --keep_checkpoints of the numbered checkpoints up to `epoch`."""
        if self.keep_checkpoints is not None:
            newest_first = (self / self.numbered_name(past) for past in range(epoch, 0, -1))
            for file in [file for file in newest_first if file.exists()][self.keep_checkpoints :]:
                file.unlink()
