"""Refuse to replace a file that imtrain did not write, or that is one of the command's inputs.

imtrain knows its own files by their content, so this also holds for a folder that was copied or that an earlier release
wrote.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from imtrain.results import run_folder
from imtrain.system.errors import UserError
from imtrain.system.files import cache_dir, write_text
from imtrain.system.retrying import Patience

HEAD_BYTES, WHOLE_FILE = 2**20, -1
CHECKPOINT = rb"(?s)\APK.{0,400}\x0e\x00\x00\x00format_version"  # The first key of the pickle in torch's zip.
EXPORT = rb"input_image_crop"  # In the metadata of a safetensors or ONNX file.
PREDICTIONS = rb"\A(path|id)(,label,probability(,label_\d+,probability_\d+)*|(,feature_\d+)+)\r\n"
RUN_FILES = {
    run_folder.OPTIONS: rb"\nderived: \{",
    run_folder.HISTORY: rb"\Aepoch,lr,train_loss,.*,images_per_s,data_wait,",
    run_folder.RESULT: rb'"count": \d+,\s+"skipped": \d+',
    run_folder.REPORT: rb"(?s)\A<!doctype html>.{0,4000}\n\.mistake img \{",
    run_folder.UNREADABLE: rb"\A[^\t]+\t.+\n",
    run_folder.DONE: rb"\A\{'status': 'finished'",
    run_folder.SPLIT: rb"\Apath,label,split\r\n",
    run_folder.LEFT_OUT: rb"\Apath,label,reason\r\n[^\r]*,(the weights or|it is identical|its (group|class)) ",
    run_folder.OUT_OF_FOLD: rb"\Apath,label,fold,predicted,doubt(,\"?p_|\r\n)",
    run_folder.DOUBTED: rb'\A\[(\]\Z|\[[^,]+(, "[^\n]*"){5}\])',
    run_folder.BATCH_PICTURE: rb"\A\x89PNG",
}
# A user's file may well begin as these do. So train.log must also show that a run has got as far as writing them.
LOGGED_AS = {
    run_folder.SPLIT: rb"\d (Training: \d+ epoch|Report: )",
    run_folder.UNREADABLE: rb"\d (Cannot read |Resuming )",
    run_folder.BATCH_PICTURE: rb"\d One augmented batch: ",
}
ANOTHER_NAME = "Choose another name, or remove the file first."

Inputs = Mapping[str, Iterable[str | Path | None]]
"""The paths that a command reads, by the flag that names them."""


def _contains(file: Path, pattern: bytes, size: int = HEAD_BYTES) -> bool:
    def read() -> bytes:
        with open(file, "rb") as stream:
            return stream.read(size)

    try:
        return file.is_file() and re.search(pattern, Patience().retry(read, file)) is not None
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check the file and its disk.") from error


def _is_own_run_file(file: Path) -> bool:
    if not _contains(file, RUN_FILES.get(file.name, CHECKPOINT)):
        return False
    if file.name not in LOGGED_AS:
        return True
    # Training and evaluation also leave their options.yaml, in case train.log was deleted.
    if file.name != run_folder.BATCH_PICTURE and _is_own_run_file(file.with_name(run_folder.OPTIONS)):
        return True
    return _contains(file.with_name(run_folder.LOG), LOGGED_AS[file.name], WHOLE_FILE)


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
