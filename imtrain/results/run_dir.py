"""A run's folder: the names of its files, which checkpoint to resume, and which files must not be overwritten.

imtrain recognises its own files by their content, so that also works in a folder that was copied or moved.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from imtrain.models.tensor_files import DamagedFileError
from imtrain.results.checkpoint import Checkpoint, read_checkpoint
from imtrain.system.errors import UserError
from imtrain.system.files import LOCK, Retrier, atomic_write, cache_dir, lock_folder, write_text

LATEST, BEST = "latest.pth", "best.pth"
OPTIONS, LOG, LOG_CSV, TENSORBOARD = "options.yaml", "train.log", "log.csv", "tensorboard"
RESULT, REPORT, UNREADABLE, DONE = "result.json", "report.html", "unreadable.txt", "train.done"
SPLIT, LEFT_OUT = "split.csv", "left_out.csv"
OUT_OF_FOLD, DOUBTED = "out_of_fold.csv", "doubted.json"
BATCH_PREVIEW = "batch.png"

# Regular expressions that match the content of the files that imtrain writes.
CHECKPOINT_PATTERN = rb"(?s)\APK.{0,400}\x0e\x00\x00\x00format_version"  # The first key of the pickle in torch's zip.
EXPORT_PATTERN = rb"input_image_crop"  # In the metadata of a safetensors or ONNX file.
PREDICTIONS_PATTERN = rb"\A(path|id)(,label,probability(,label_\d+,probability_\d+)*|(,feature_\d+)+)\r\n"
RUN_FILE_PATTERNS = {
    OPTIONS: rb"\nderived: \{",
    LOG_CSV: rb"\Aepoch,lr,train_loss,.*,images_per_s,data_wait,",
    RESULT: rb'"count": \d+,\s+"skipped": \d+',
    REPORT: rb"(?s)\A<!doctype html>.{0,4000}\n\.mistake img \{",
    UNREADABLE: rb"\A[^\t]+\t.+\n",
    DONE: rb"\A\{'status': 'finished'",
    SPLIT: rb"\Apath,label,split\r\n",
    LEFT_OUT: rb"\Apath,label,reason\r\n[^\r]*,(the weights or|it is identical|its (group|class)) ",
    OUT_OF_FOLD: rb"\Apath,label,fold,predicted,doubt(,\"?p_|\r\n)",
    DOUBTED: rb'\A\[(\]\Z|\[[^,]+(, "[^\n]*"){5}\])',
    BATCH_PREVIEW: rb"\A\x89PNG",
}
# A user's file could easily match these three patterns, so train.log must also show that a run wrote the file.
LOG_PATTERNS = {
    SPLIT: rb"\d (Training: \d+ epoch|Report: )",
    UNREADABLE: rb"\d (Cannot read |Resuming )",
    BATCH_PREVIEW: rb"\d One augmented batch: ",
}
HEAD_BYTES, WHOLE_FILE = 2**20, -1
CHOOSE_ANOTHER_NAME = "Choose another name, or remove the file first."

Inputs = Mapping[str, Iterable[str | Path | None]]
"""The paths that a command reads, by the flag that names them."""


def fold_name(fold: int) -> str:
    return f"fold{fold}"


def new_run_dir() -> str:
    return str(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute())


def find_checkpoints(path: Path) -> list[Path]:
    """Return the file itself, a run folder's best.pth, or the best.pth of each fold."""
    if not path.is_dir():
        return [path]
    if (path / BEST).exists():
        return [path / BEST]
    if not (folds := sorted(path.glob("fold[0-9]*"))):
        raise UserError(f"{path} contains no {BEST} and no folds. Pass a checkpoint, or the folder of a run.")
    if not ((path / RESULT).exists() and all((fold / DONE).exists() for fold in folds)):
        raise UserError(f"not all folds of {path} are finished. Finish them, or name each checkpoint.")
    return [fold / BEST for fold in folds]


def find_one_checkpoint(path: Path) -> Path:
    first, *others = find_checkpoints(path.expanduser())
    if others:
        raise UserError(f"{path} has several folds, which only imtrain.predict averages. Pass one, such as {first}.")
    return first


@dataclasses.dataclass(frozen=True)
class RunDir:
    """A run's folder, which only rank 0 accesses. `run_dir / name` is a path. The fields are named after flags."""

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

    def _numbered_pattern(self) -> str:
        literals = re.split(r"\{[^}]*\}", self.checkpoint_format.removeprefix("./"))
        return r"\s*(\d+)".join(map(re.escape, literals))

    def checkpoints(self) -> list[Path]:
        """All checkpoints, including those numbered by this command's --checkpoint_format or by the default one."""
        pattern = re.compile(rf"{self._numbered_pattern()}|checkpoint_\d+\.pth|(latest|best)\.pth")
        return [file for file in self.path.glob("*") if pattern.fullmatch(file.name)]

    def has_training_run(self) -> bool:
        """This is already true during a run's first epoch."""
        return bool(self.checkpoints()) or (self / LOG_CSV).exists() or (self / TENSORBOARD).exists()

    def has_folds(self) -> bool:
        return any(self.path.glob(f"fold[0-9]*/{LOG}")) or any(self.path.glob("fold[0-9]*/*.pth"))

    def is_options_file(self, file: str | None) -> bool:
        """Whether `file` is this folder's options.yaml."""
        return file is not None and Path(file).resolve() == (self / OPTIONS).resolve()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Create and lock the folder. A run that fails during start-up leaves no new folder behind."""
        is_new = not self.path.exists()
        with lock_folder(self.path):
            try:
                yield
            finally:
                if is_new and all(file.name == LOG or file.name.startswith(LOCK) for file in self.path.iterdir()):
                    shutil.rmtree(self.path, ignore_errors=True)

    @property
    def resumes_own_file(self) -> bool:
        """Whether --resume names a file in this folder."""
        return self.resume is not None and Path(self.resume).parent.resolve() == self.path.resolve()

    def _newest_first(self) -> list[Path]:
        # A kill during the first epoch's saves can leave a best.pth without a latest.pth.
        return sorted(self.checkpoints(), key=lambda file: (file.name == LATEST, file.stat().st_mtime_ns), reverse=True)

    def file_to_resume(self) -> Path | None:
        existing = self._newest_first()
        if self.auto_resume and existing:
            return existing[0]
        if existing and not self.resumes_own_file:
            raise UserError(
                f"{self.path} contains the checkpoints of an earlier run. "
                "Continue that run with --auto_resume, or choose another --save_dir."
            )
        return Path(self.resume) if self.resume else None

    def read_to_resume(self, file: Path) -> Checkpoint:
        """If a file of this folder is damaged, the error names an older checkpoint that can replace it."""
        try:
            return read_checkpoint(file)
        except DamagedFileError as error:
            if file.parent.resolve() != self.path.resolve():
                raise
            damaged = [file.name]
            for older in self._newest_first():
                if older.name not in damaged:
                    try:
                        epochs = read_checkpoint(older).epoch
                    except UserError:
                        damaged.append(older.name)
                        continue
                    raise DamagedFileError(
                        f"{file} is truncated or damaged. {older.name}, saved after {epochs} epochs, is intact. Move "
                        f"{' and '.join(damaged)} away, and --auto_resume will continue from it."
                    ) from error
            raise DamagedFileError(f"{file} is truncated or damaged, and no other checkpoint is intact.") from error

    def best_so_far(self, resumed: Checkpoint) -> Checkpoint | None:
        """Return best.pth without its tensors: this folder's, or else that of the run that is being resumed."""
        here, beside_resumed = self / BEST, Path(resumed.file).with_name(BEST)
        with contextlib.suppress(OSError):
            if resumed.training["progress"]["best_scores"]:  # The file existed, so it may only be briefly unavailable.
                Retrier().retry(beside_resumed.stat, beside_resumed)
        file = here if os.path.lexists(here) else beside_resumed
        if not os.path.lexists(file):
            return None
        try:
            best = read_checkpoint(file)
        except UserError as error:  # Continuing would replace it with the next epoch's model, however poor.
            raise UserError(f"{error} To continue without it, move it away.") from error
        return best.without_tensors() if file == here or best.run_id == resumed.run_id else None

    def copy_best_from(self, best: Checkpoint) -> None:
        """A run that is resumed into a new folder takes its best.pth along."""
        if Path(best.file) != self / BEST:
            with open(best.file, "rb") as original, atomic_write(self / BEST) as copy:
                shutil.copyfileobj(original, copy)

    def prune(self, epoch: int) -> None:
        """Of the numbered checkpoints up to `epoch`, keep the last --keep_checkpoints and the one being resumed."""
        if self.keep_checkpoints is not None:
            matches = (re.fullmatch(self._numbered_pattern(), name) for name in os.listdir(self.path))
            numbered = sorted(((int(m[1]), m[0]) for m in matches if m and int(m[1]) <= epoch), reverse=True)
            for _, name in numbered[self.keep_checkpoints :]:
                if not (self.resumes_own_file and name == Path(str(self.resume)).name):
                    (self / name).unlink()


def _content_matches(file: Path, pattern: bytes, size: int = HEAD_BYTES) -> bool:
    def read() -> bytes:
        with open(file, "rb") as stream:
            return stream.read(size)

    try:
        return file.is_file() and re.search(pattern, Retrier().retry(read, file)) is not None
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check the file and its disk.") from error


def _was_written_by_a_run(file: Path) -> bool:
    if not _content_matches(file, RUN_FILE_PATTERNS.get(file.name, CHECKPOINT_PATTERN)):
        return False
    if file.name not in LOG_PATTERNS:
        return True
    # If train.log was deleted, options.yaml still shows that there was a training or an evaluation.
    if file.name != BATCH_PREVIEW and _was_written_by_a_run(file.with_name(OPTIONS)):
        return True
    return _content_matches(file.with_name(LOG), LOG_PATTERNS[file.name], WHOLE_FILE)


def _check_overwrite(file: Path, is_from_imtrain: bool, inputs: Inputs, remedy: str) -> None:
    for flag, paths in inputs.items():
        if any(path and os.path.exists(path) and file.samefile(path) for path in paths):
            raise UserError(f"{file} is this command's {flag}, and would be replaced. {remedy}")
    if not (is_from_imtrain or (file.is_file() and file.stat().st_size == 0)):
        raise UserError(f"{file} would be replaced, but it does not look like a file that imtrain wrote. {remedy}")


def check_run_files(files: Iterable[Path], inputs: Inputs, checked_later: Collection[str] = ()) -> None:
    """Check the files that a run may write or delete. The content of those named in `checked_later` is not read."""
    for file in filter(Path.exists, files):
        is_from_imtrain = file.name in checked_later or _was_written_by_a_run(file)
        _check_overwrite(file, is_from_imtrain, inputs, "Choose another --save_dir, or move the file away.")


def check_export_file(file: Path, inputs: Inputs) -> None:
    if file.exists():
        _check_overwrite(file, _content_matches(file, EXPORT_PATTERN, WHOLE_FILE), inputs, CHOOSE_ANOTHER_NAME)


def _stamp_file(file: Path) -> tuple[Path, str]:
    name, status = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:24], file.stat()
    return cache_dir() / f"written-{name}", f"{status.st_size} {status.st_mtime_ns}"


def remember_predictions_file(file: Path) -> None:
    """A submission looks like any table of labels, so the cache folder records that imtrain wrote it."""
    with contextlib.suppress(OSError, UserError):
        write_text(*_stamp_file(file))


def check_predictions_file(file: Path, inputs: Inputs) -> None:
    if file.exists():
        is_from_imtrain = _content_matches(file, PREDICTIONS_PATTERN)
        with contextlib.suppress(OSError, UserError):
            stamp_file, stamp = _stamp_file(file)
            is_from_imtrain = is_from_imtrain or stamp_file.read_text() == stamp
        _check_overwrite(file, is_from_imtrain, inputs, CHOOSE_ANOTHER_NAME)
