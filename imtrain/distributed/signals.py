"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a stop that all ranks make at the same update."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from imtrain.distributed.comm import Ballot, ProcessGroup
from imtrain.system.errors import INTERRUPTED, NOT_FINISHED, DataError, Stopped

# Votes that do not hold the work up. Each tells, for some flags, whether any rank has raised them.


SLOW_UPDATE_SECONDS = 0.3  # From here on, a round trip costs nothing, and a stop must not wait for another update.
Flags = Callable[[], tuple[bool, ...]]


class UpdateVote:
    """One for each update. It travels during the backward pass, so it is back by the time that the gradients are."""

    def __init__(self, comm: ProcessGroup, flags: Flags) -> None:
        self.comm, self.flags = comm, flags
        self.ballot: Ballot | None = None
        self.is_slow, self.read_at, self.last_seconds = True, time.perf_counter(), 0.0

    def _cast(self) -> Ballot:
        seconds = max(self.last_seconds, time.perf_counter() - self.read_at)
        return self.comm.cast(seconds > SLOW_UPDATE_SECONDS, *self.flags())

    def send_ahead(self) -> None:
        if self.comm.size > 1 and not self.is_slow:
            self.ballot = self._cast()

    def read(self) -> list[bool]:
        ballot, self.ballot = self.ballot or self._cast(), None
        self.is_slow, *raised = ballot.read()
        self.last_seconds, self.read_at = time.perf_counter() - self.read_at, time.perf_counter()
        return raised


class RollingVote:
    """For ranks that work at their own pace. All read the same results in the same order, each when it gets to them."""

    def __init__(self, comm: ProcessGroup) -> None:
        self.comm = comm
        self.ballot: Ballot | None = None

    def _read(self, is_busy: bool, flags: Flags) -> list[bool]:
        ballot, self.ballot = self.ballot or self.comm.cast(is_busy, *flags()), None
        return ballot.read()

    def look(self, flags: Flags) -> Iterator[list[bool]]:
        """The results that have come in. Only a rank that raises a flag waits, until the others know of it."""
        if self.ballot and self.ballot.is_back():
            yield self._read(True, flags)[1:]
        while any(flags()):
            yield self._read(True, flags)[1:]
        self.ballot = self.ballot or self.comm.cast(True, *flags())

    def finish(self, flags: Flags) -> Iterator[list[bool]]:
        """Go on voting until all ranks have finished."""
        is_anyone_busy = True
        while is_anyone_busy:
            is_anyone_busy, *raised = self._read(False, flags)
            yield raised


# Turn SIGTERM, SIGUSR1 and Ctrl-C into a stop that all ranks make at the same update.


STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopSignal:
    """Listens inside a `with` block. In a user's program, it never exits, and it puts the program's handlers back."""

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.world = ProcessGroup()
        self.among_all = RollingVote(self.world)
        self.earlier_handlers: dict[int, Any] = {}
        self.has_work_to_save = False
        self.received = False
        self.got_ctrl_c = False
        self.agreed = False
        """Whether all the ranks that train together know that they are to stop."""

    def __enter__(self) -> "StopSignal":
        return self

    def listen(self, world: ProcessGroup) -> None:
        """`world` is all the launcher's processes, also where they train apart: it kills the rest once one has left."""
        self.world, self.among_all = world, RollingVote(world)
        if threading.current_thread() is threading.main_thread():  # Python gives signals to no other thread.
            self.earlier_handlers = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.owns_process:
            return  # A launcher's late signal must not change the exit status.
        for number, handler in self.earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.got_ctrl_c and kind in (None, Stopped):
            raise KeyboardInterrupt from None

    def _handle(self, number: int, frame: object) -> None:
        is_ctrl_c = number == signal.SIGINT
        is_second_ctrl_c = is_ctrl_c and self.got_ctrl_c
        self.received = True
        self.got_ctrl_c |= is_ctrl_c
        if self.has_work_to_save and not is_second_ctrl_c:
            return
        if self.owns_process:
            os._exit(INTERRUPTED if is_second_ctrl_c else NOT_FINISHED)
        raise KeyboardInterrupt if is_ctrl_c else Stopped

    def is_wanted(self, comm: ProcessGroup) -> bool:
        """This rank's vote in `cluster`. One that trains apart hears from the others here, and never waits for them."""
        if comm is not self.world and not self.received:
            self.received |= any(stops for (stops,) in self.among_all.look(lambda: (False,)))
        return self.received

    @contextlib.contextmanager
    def leaving_together(self, comm: ProcessGroup) -> Iterator[None]:
        """Ranks that train apart end together. One that must end early lets the others save first."""
        try:
            yield
        except (Stopped, DataError):
            if comm is not self.world:
                list(self.among_all.finish(lambda: (True,)))
            raise
        if comm is not self.world:
            self.has_work_to_save = True
            results = [stops for (stops,) in self.among_all.finish(lambda: (self.received,))]
            if any(results):
                raise Stopped
