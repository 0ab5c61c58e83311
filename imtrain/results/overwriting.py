"""Refuse to replace a file that imtrain did not write, or that is one of the command's inputs.

imtrain knows its own files by their content, so this also holds for a folder that was copied or that an earlier release
wrote.
"""

import contextlib
import hashlib
import mmap
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from imtrain.results import run_folder
from imtrain.system.errors import UserError
from imtrain.system.files import cache_dir, write_text

CHECKPOINT = rb"(?s)\APK.{0,400}\x0e\x00\x00\x00format_version"  # The first key of the pickle in torch's zip.
EXPORT = rb"input_image_crop"  # In the metadata of a safetensors or ONNX file.
PREDICTIONS = rb"\A(path|id),(label,probability|feature_0)[,\r]"
RUN_FILES = {
    run_folder.OPTIONS: rb"\nderived: \{",
    run_folder.HISTORY: rb"\Aepoch,lr,train_loss,.*,images_per_s,data_wait,",
    run_folder.RESULT: rb'"count": \d+,\s+"skipped": \d+',
    run_folder.REPORT: rb"(?s)\A<!doctype html>.{0,4000}\n\.mistake img \{",
    run_folder.UNREADABLE: rb"\A[^\t]+\t.+\n",
    run_folder.DONE: rb"\A\{'status': 'finished'",
    run_folder.SPLIT: rb"\Apath,label,split\r\n",
    run_folder.LEFT_OUT: rb"\Apath,label,reason\r\n",
    run_folder.OUT_OF_FOLD: rb"\Apath,label,fold,predicted,doubt",
    run_folder.DOUBTED: rb'\A\[(\]\Z|\[[^,]+(, "[^\n]*"){5}\])',
    run_folder.BATCH_PICTURE: rb"\A\x89PNG",
}
# A user's file may well begin as these do. They count as imtrain's only in a folder where a run has started before.
UNMARKED = (run_folder.SPLIT, run_folder.LEFT_OUT, run_folder.UNREADABLE, run_folder.BATCH_PICTURE)
SIGNS_OF_A_RUN = {run_folder.OPTIONS: RUN_FILES[run_folder.OPTIONS], run_folder.LOG: rb"\d Back end: \w+, \d+ rank"}

Inputs = Mapping[str, Iterable[str | Path | None]]
"""The paths that a command reads, by the flag that names them."""


def _contains(file: Path, pattern: bytes) -> bool:
    try:
        with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return re.search(pattern, content) is not None
    except (OSError, ValueError):
        return False


def _check(file: Path, is_own: bool, inputs: Inputs, remedy: str) -> None:
    for flag, paths in inputs.items():
        if any(path and os.path.exists(path) and file.samefile(path) for path in paths):
            raise UserError(f"{file} is this command's {flag}, and would be replaced. {remedy}")
    if not (is_own or (file.is_file() and file.stat().st_size == 0)):
        raise UserError(f"{file} would be replaced, and imtrain does not know it as a file of its own. {remedy}")


def check_run_files(files: Iterable[Path], inputs: Inputs, checked_later: Collection[str] = ()) -> None:
    """`files` are those that a run may write or delete. The content of those in `checked_later` is not looked at."""
    for file in filter(Path.exists, files):
        is_own = file.is_file() and _contains(file, RUN_FILES.get(file.name, CHECKPOINT))
        if file.name in UNMARKED:
            is_own &= any(_contains(file.with_name(name), sign) for name, sign in SIGNS_OF_A_RUN.items())
        _check(file, is_own or file.name in checked_later, inputs, "Choose another --save_dir, or move the file away.")


def check_output(file: Path, pattern: bytes, inputs: Inputs) -> None:
    """For the one file that `predict` or `export` writes."""
    if file.exists():
        is_own = file.is_file() and (_contains(file, pattern) or _was_noted(file))
        _check(file, is_own, inputs, "Choose another name, or remove the file first.")


def _note_of(file: Path) -> tuple[Path, str]:
    name, status = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:24], file.stat()
    return cache_dir() / f"written-{name}", f"{status.st_size} {status.st_mtime_ns}"


def note_output(file: Path) -> None:
    """A submission looks like any table of labels. So the cache folder remembers that imtrain has written it."""
    with contextlib.suppress(OSError, UserError):
        write_text(*_note_of(file))


def _was_noted(file: Path) -> bool:
    with contextlib.suppress(OSError, UserError):
        note, stamp = _note_of(file)
        return note.read_text() == stamp
    return False
