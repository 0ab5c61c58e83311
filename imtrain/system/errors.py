"""Exceptions, exit statuses, and helpers for error messages."""

import contextlib
import difflib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from imtrain.system.startup import skip_collection_at_exit

BAD_FLAGS = 2
NOT_FINISHED = 75  # EX_TEMPFAIL: the run was stopped cleanly, and can be resumed.
INTERRUPTED = 130


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the remedy, and is shown without a traceback."""


class FlagError(UserError):
    """The flags are invalid, regardless of the data and the machine."""


class DataError(UserError):
    """The data became unreadable during a run. All ranks raise this together, so that a checkpoint can be saved."""


class Stopped(BaseException):
    """A signal stopped the run, and its state was saved. As with KeyboardInterrupt, `except Exception` misses it."""


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def join_first_few(names: Sequence[str], limit: int = 5) -> str:
    """Join the first few names for a message, and count the rest."""
    listed = ", ".join(names[:limit])
    return f"{listed} and {len(names) - limit:,} more" if len(names) > limit else listed


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.8) -> str:
    """Return a "Did you mean" sentence if a known word differs only by a typo, and otherwise an empty string."""
    # Leading hyphens would make any two flags look alike.
    word, by_bare_word = word.lstrip("-"), {each.lstrip("-"): each for each in known}
    matches = difflib.get_close_matches(word, by_bare_word, 1, cutoff)
    matches += [each for each in by_bare_word if sorted(each) == sorted(word)]  # Short words with swapped letters.
    return f" Did you mean {by_bare_word[matches[0]]}?" if matches else ""


def exit_now(status: int, message: str = "") -> NoReturn:
    """Exit without running exit handlers, which could wait forever for other ranks."""
    try:
        with contextlib.suppress(OSError):  # The pipe's reader, such as `tee`, may have exited.
            sys.stdout.flush()
        sys.stderr.write(message)
        sys.stderr.flush()
    finally:
        os._exit(status)


def run_command(main: Callable[[list[str]], object]) -> None:
    """Call `main` with the command-line arguments, and turn any exception into a message and an exit status."""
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
