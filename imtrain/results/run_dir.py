"""A run's folder: the names of its files, which checkpoint to resume, and which files must not be overwritten."""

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

# A run's folder: the names of its files, who may write there, and which checkpoint to resume.


LATEST, BEST = "latest.pth", "best.pth"
OPTIONS, LOG, HISTORY, CURVES = "options.yaml", "train.log", "log.csv", "tensorboard"
RESULT, REPORT, UNREADABLE, DONE = "result.json", "report.html", "unreadable.txt", "train.done"
SPLIT, LEFT_OUT = "split.csv", "left_out.csv"
OUT_OF_FOLD, DOUBTED = "out_of_fold.csv", "doubted.json"
BATCH_PICTURE = "batch.png"


def fold_name(fold: int) -> str:
    return f"fold{fold}"


def checkpoints_in(path: Path) -> list[Path]:
    """The file itself, a run's best.pth, or that of each fold."""
    if not path.is_dir():
        return [path]
    if (path / BEST).exists():
        return [path / BEST]
    if not (folds := sorted(path.glob("fold[0-9]*"))):
        raise UserError(f"{path} holds no {BEST} and no folds. Give a checkpoint, or the folder of a run.")
    if not ((path / RESULT).exists() and all((fold / DONE).exists() for fold in folds)):
        raise UserError(f"not all folds of {path} are finished. Train on, or name each checkpoint.")
    return [fold / BEST for fold in folds]


def one_checkpoint(path: Path) -> Path:
    first, *others = checkpoints_in(path.expanduser())
    if others:
        raise UserError(f"{path} holds several folds, which only imtrain.predict averages. Give one, such as {first}.")
    return first


def new_run_dir() -> str:
    return str(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute())


@dataclasses.dataclass(frozen=True)
class RunDir:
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

    def _numbered_pattern(self) -> str:
        fixed_parts = re.split(r"\{[^}]*\}", self.checkpoint_format.removeprefix("./"))
        return r"\s*(\d+)".join(map(re.escape, fixed_parts))

    def checkpoints(self) -> list[Path]:
        """Under this command's --checkpoint_format, or the default one."""
        pattern = re.compile(rf"{self._numbered_pattern()}|checkpoint_\d+\.pth|(latest|best)\.pth")
        return [file for file in self.path.glob("*") if pattern.fullmatch(file.name)]

    def holds_a_run(self) -> bool:
        """Be it finished, or in its first epoch."""
        return bool(self.checkpoints()) or (self / HISTORY).exists() or (self / CURVES).exists()

    def holds_folds(self) -> bool:
        return any(self.path.glob(f"fold[0-9]*/{LOG}")) or any(self.path.glob("fold[0-9]*/*.pth"))

    def holds_config(self, config_file: str | None) -> bool:
        """Whether --config names this folder's options.yaml."""
        return bool(config_file) and Path(str(config_file)).resolve() == (self / OPTIONS).resolve()

    def aside_from_training(self, name: str) -> Path:
        """Where to write without touching the files of a training run or the summary of folds."""
        return self / name if self.holds_a_run() or self.holds_folds() else self.path

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. A start that is refused leaves no new folder behind."""
        is_new = not self.path.exists()
        with lock_folder(self.path):
            try:
                yield
            finally:
                if is_new and all(file.name == LOG or file.name.startswith(LOCK) for file in self.path.iterdir()):
                    shutil.rmtree(self.path, ignore_errors=True)

    @property
    def resumes_own_file(self) -> bool:
        return self.resume is not None and Path(self.resume).parent.resolve() == self.path.resolve()

    def _newest_first(self) -> list[Path]:
        # A kill during the first epoch's saves can leave a best.pth with no latest.pth.
        return sorted(self.checkpoints(), key=lambda file: (file.name == LATEST, file.stat().st_mtime_ns), reverse=True)

    def file_to_resume(self) -> Path | None:
        present = self._newest_first()
        if self.auto_resume and present:
            return present[0]
        if present and not self.resumes_own_file:
            raise UserError(
                f"{self.path} holds the checkpoints of an earlier run. "
                "Continue that one with --auto_resume, or choose another --save_dir."
            )
        return Path(self.resume) if self.resume else None

    def read_to_resume(self, file: Path) -> Checkpoint:
        """A damaged file of this folder is named together with the older one that can take its place."""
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
                        f"{file} is cut off or damaged. {older.name}, from after {epochs} epochs, is whole: move "
                        f"{' and '.join(damaged)} away, and --auto_resume goes on from it."
                    ) from error
            raise DamagedFileError(f"{file} is cut off or damaged, and the folder has no whole checkpoint.") from error

    def best_so_far(self, resumed: Checkpoint) -> Checkpoint | None:
        """The outline of best.pth: this folder's, or else that of the run which is resumed into it."""
        own, beside = self / BEST, Path(resumed.file).with_name(BEST)
        with contextlib.suppress(OSError):
            if resumed.training["progress"]["best_scores"]:  # It was there, so it may only be away for a moment.
                Retrier().retry(beside.stat, beside)
        file = own if os.path.lexists(own) else beside
        if not os.path.lexists(file):
            return None
        try:
            best = read_checkpoint(file)
        except UserError as error:  # Going on would replace it with whatever the next epoch gives.
            raise UserError(f"{error} To go on without it, move it away.") from error
        return best.outline() if file == own or best.run_id == resumed.run_id else None

    def take_over(self, best: Checkpoint) -> None:
        """best.pth follows a run that is resumed into a new folder."""
        if Path(best.file) != self / BEST:
            with open(best.file, "rb") as original, atomic_write(self / BEST) as copy:
                shutil.copyfileobj(original, copy)

    def prune(self, epoch: int) -> None:
        """Of the numbered checkpoints up to `epoch`, keep the last --keep_checkpoints and the one that is resumed."""
        if self.keep_checkpoints is not None:
            matches = (re.fullmatch(self._numbered_pattern(), name) for name in os.listdir(self.path))
            numbered = sorted(((int(m[1]), m[0]) for m in matches if m and int(m[1]) <= epoch), reverse=True)
            for _, name in numbered[self.keep_checkpoints :]:
                if not (self.resumes_own_file and name == Path(str(self.resume)).name):
                    (self / name).unlink()


# Refuse to replace a file that imtrain did not write, or that is one of the command's inputs.
#
# imtrain knows its own files by their content, so this also holds for a folder that was copied or that an earlier
# release
# wrote.


HEAD_BYTES, WHOLE_FILE = 2**20, -1
CHECKPOINT = rb"(?s)\APK.{0,400}\x0e\x00\x00\x00format_version"  # The first key of the pickle in torch's zip.
EXPORT = rb"input_image_crop"  # In the metadata of a safetensors or ONNX file.
PREDICTIONS = rb"\A(path|id)(,label,probability(,label_\d+,probability_\d+)*|(,feature_\d+)+)\r\n"
RUN_FILES = {
    OPTIONS: rb"\nderived: \{",
    HISTORY: rb"\Aepoch,lr,train_loss,.*,images_per_s,data_wait,",
    RESULT: rb'"count": \d+,\s+"skipped": \d+',
    REPORT: rb"(?s)\A<!doctype html>.{0,4000}\n\.mistake img \{",
    UNREADABLE: rb"\A[^\t]+\t.+\n",
    DONE: rb"\A\{'status': 'finished'",
    SPLIT: rb"\Apath,label,split\r\n",
    LEFT_OUT: rb"\Apath,label,reason\r\n[^\r]*,(the weights or|it is identical|its (group|class)) ",
    OUT_OF_FOLD: rb"\Apath,label,fold,predicted,doubt(,\"?p_|\r\n)",
    DOUBTED: rb'\A\[(\]\Z|\[[^,]+(, "[^\n]*"){5}\])',
    BATCH_PICTURE: rb"\A\x89PNG",
}
# A user's file may well begin as these do. So train.log must also show that a run has got as far as writing them.
LOGGED_AS = {
    SPLIT: rb"\d (Training: \d+ epoch|Report: )",
    UNREADABLE: rb"\d (Cannot read |Resuming )",
    BATCH_PICTURE: rb"\d One augmented batch: ",
}
ANOTHER_NAME = "Choose another name, or remove the file first."

Inputs = Mapping[str, Iterable[str | Path | None]]
"""The paths that a command reads, by the flag that names them."""


def _contains(file: Path, pattern: bytes, size: int = HEAD_BYTES) -> bool:
    def read() -> bytes:
        with open(file, "rb") as stream:
            return stream.read(size)

    try:
        return file.is_file() and re.search(pattern, Retrier().retry(read, file)) is not None
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check the file and its disk.") from error


def _is_own_run_file(file: Path) -> bool:
    if not _contains(file, RUN_FILES.get(file.name, CHECKPOINT)):
        return False
    if file.name not in LOGGED_AS:
        return True
    # Training and evaluation also leave their options.yaml, in case train.log was deleted.
    if file.name != BATCH_PICTURE and _is_own_run_file(file.with_name(OPTIONS)):
        return True
    return _contains(file.with_name(LOG), LOGGED_AS[file.name], WHOLE_FILE)


def _check(file: Path, is_own: bool, inputs: Inputs, remedy: str) -> None:
    for flag, paths in inputs.items():
        if any(path and os.path.exists(path) and file.samefile(path) for path in paths):
            raise UserError(f"{file} is this command's {flag}, and would be replaced. {remedy}")
    if not (is_own or (file.is_file() and file.stat().st_size == 0)):
        raise UserError(f"{file} would be replaced, and imtrain does not know it as a file of its own. {remedy}")


def check_run_files(files: Iterable[Path], inputs: Inputs, checked_later: Collection[str] = ()) -> None:
    """`files` are those that a run may write or delete. The content of those in `checked_later` is not looked at."""
    for file in filter(Path.exists, files):
        is_own = file.name in checked_later or _is_own_run_file(file)
        _check(file, is_own, inputs, "Choose another --save_dir, or move the file away.")


def check_export(file: Path, inputs: Inputs) -> None:
    if file.exists():
        _check(file, _contains(file, EXPORT, WHOLE_FILE), inputs, ANOTHER_NAME)


def check_predictions(file: Path, inputs: Inputs) -> None:
    if file.exists():
        _check(file, _contains(file, PREDICTIONS) or _was_noted(file), inputs, ANOTHER_NAME)


def _note_of(file: Path) -> tuple[Path, str]:
    name, status = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:24], file.stat()
    return cache_dir() / f"written-{name}", f"{status.st_size} {status.st_mtime_ns}"


def note_predictions(file: Path) -> None:
    """A submission looks like any table of labels. So the cache folder remembers that imtrain has written it."""
    with contextlib.suppress(OSError, UserError):
        write_text(*_note_of(file))


def _was_noted(file: Path) -> bool:
    with contextlib.suppress(OSError, UserError):
        note, stamp = _note_of(file)
        return note.read_text() == stamp
    return False
