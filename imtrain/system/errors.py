"""The ways a command ends early, and the exit status of each."""

import contextlib
import difflib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from imtrain.system.startup import skip_collection_at_exit

BAD_FLAGS = 2
NOT_FINISHED = 75  # EX_TEMPFAIL: nothing is wrong, run the command again.
INTERRUPTED = 130


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy, and is shown without a traceback."""


class FlagError(UserError):
    """The flags are wrong in themselves, whatever the data and the machine."""


class DataError(UserError):
    """A run that is under way cannot go on for lack of its files. All ranks raise it together, so it can be saved."""


class Stopped(BaseException):
    """A signal ended the run, and its state is on disk. Like KeyboardInterrupt, it passes `except Exception`."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def some_of(names: Sequence[str], most: int = 5) -> str:
    """The first few, for a message."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence with the nearest known word, or nothing."""
    matches = difflib.get_close_matches(word, list(known), 1, cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def exit_now(status: int, message: str = "") -> NoReturn:
    """Leave without exit handlers, which would wait for ranks that are not coming."""
    try:
        with contextlib.suppress(OSError):  # Its reader, such as `tee`, may have gone.
            sys.stdout.flush()
        sys.stderr.write(message)
        sys.stderr.flush()
    finally:
        os._exit(status)


def run_command(main: Callable[[list[str]], object]) -> None:
    """Call `main` with the command line, and turn what it raises into a message and an exit status."""
    try:
        main(sys.argv[1:])
    except Stopped:
        exit_now(NOT_FINISHED)
    except KeyboardInterrupt:
        exit_now(INTERRUPTED)
    except UserError as error:
        exit_now(1, f"error: {error}\n")
    except Exception:
        exit_now(1, traceback.format_exc())
    skip_collection_at_exit()
