"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a stop that all ranks make at the same update."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from imtrain.distributed.comm import ProcessGroup, Work
from imtrain.system.errors import INTERRUPTED, NOT_FINISHED, DataError, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class ControlFlags(NamedTuple):
    """Requests that any one rank can make, and that all ranks must then follow together."""

    stop: bool = False
    loader_errors: bool = False
    save: bool = False
    refresh_progress_bar: bool = False


class UpdateFlagSync:
    """Synchronises the control flags once per optimizer update."""

    def __init__(self, comm: ProcessGroup, local_flags: Callable[[], ControlFlags]) -> None:
        self.comm, self.local_flags = comm, local_flags
        self.work: Work | None = None
        self.flags = ControlFlags()
        """The latest result, which is the same on all ranks."""

    def start(self) -> None:
        """On GPUs, overlap the exchange with the step. A CPU step is slow, and a stop should not wait for another."""
        if self.comm.size > 1 and self.comm.device.type == "cuda":
            self.work = self.comm.any_async(*self.local_flags())

    def wait(self) -> ControlFlags:
        work, self.work = self.work or self.comm.any_async(*self.local_flags()), None
        self.flags = ControlFlags(*work.flags())
        return self.flags


class AsyncFlagSync:
    """Synchronises the control flags between ranks that work at their own pace, as they do in validation.

    All ranks see the same results in the same order, each when it gets to them.
    """

    def __init__(self, comm: ProcessGroup) -> None:
        self.comm = comm
        self.work: Work | None = None

    def _exchange(self, is_busy: bool, local_flags: Callable[[], ControlFlags]) -> tuple[bool, ControlFlags]:
        work, self.work = self.work or self.comm.any_async(is_busy, *local_flags()), None
        is_any_rank_busy, *flags = work.flags()
        return is_any_rank_busy, ControlFlags(*flags)

    def poll(self, local_flags: Callable[[], ControlFlags]) -> Iterator[ControlFlags]:
        """Yield the results that have arrived. This blocks only on a rank that has a flag set, until all know of it."""
        if self.work and self.work.is_done():
            yield self._exchange(True, local_flags)[1]
        while any(local_flags()):
            yield self._exchange(True, local_flags)[1]
        self.work = self.work or self.comm.any_async(True, *local_flags())

    def finish(self, local_flags: Callable[[], ControlFlags]) -> Iterator[ControlFlags]:
        """Yield results until every rank has finished its work."""
        is_any_rank_busy = True
        while is_any_rank_busy:
            is_any_rank_busy, flags = self._exchange(False, local_flags)
            yield flags


class StopSignal:
    """Records stop signals inside a `with` block.

    Unless it `owns_process`, it runs inside a user's program. It then never exits, and restores the program's handlers.
    """

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.world = ProcessGroup()
        self.world_sync = AsyncFlagSync(self.world)
        self.previous_handlers: dict[int, Any] = {}
        self.has_work_to_save = False
        """Until this is set, a signal ends the run at once."""
        self.received = False
        self.got_ctrl_c = False

    def __enter__(self) -> "StopSignal":
        return self

    def listen(self, world: ProcessGroup) -> None:
        """Install the handlers. `world` is all the launcher's processes, even with --independent_training."""
        self.world, self.world_sync = world, AsyncFlagSync(world)
        if threading.current_thread() is threading.main_thread():  # Only the main thread can handle signals.
            self.previous_handlers = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.owns_process:
            return  # The handlers stay, so that a late signal from the launcher cannot change the exit status.
        for number, handler in self.previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.got_ctrl_c and error_type in (None, Stopped):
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

    def is_requested(self, comm: ProcessGroup) -> bool:
        """Whether this rank should stop. With --independent_training, a signal to any other rank counts too."""
        if comm is not self.world and not self.received:
            self.received |= any(flags.stop for flags in self.world_sync.poll(ControlFlags))
        return self.received

    @contextlib.contextmanager
    def exit_together(self, comm: ProcessGroup) -> Iterator[None]:
        """With --independent_training, wait for the other ranks, because a launcher kills them once one rank exits."""
        try:
            yield
        except (Stopped, DataError):
            if comm is not self.world:
                list(self.world_sync.finish(lambda: ControlFlags(stop=True)))
            raise
        if comm is not self.world:
            self.has_work_to_save = True
            results = list(self.world_sync.finish(lambda: ControlFlags(stop=self.received)))
            if any(flags.stop for flags in results):
                raise Stopped
