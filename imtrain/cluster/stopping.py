"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a stop that all ranks make at the same update."""

import os
import signal
import threading
from typing import Any

from imtrain.cluster.interface import Cluster
from imtrain.system.errors import INTERRUPTED, NOT_FINISHED, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopSignal:
    """Listens inside a `with` block. In a user's program, it never exits, and it puts the program's handlers back."""

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.world = Cluster()
        self.earlier_handlers: dict[int, Any] = {}
        self.has_work_to_save = False
        self.received = False
        self.got_ctrl_c = False
        self.agreed = False
        """Whether all ranks know that they are to stop."""

    def __enter__(self) -> "StopSignal":
        return self

    def listen(self, world: Cluster) -> None:
        """`world` is all the launcher's processes, also where they train apart: it kills the rest once one has left."""
        self.world = world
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

    def vote(self, cluster: Cluster, *flags: bool) -> list[bool]:
        """Learn whether to stop, and in the same message, whether any rank of `cluster` has raised each of `flags`."""
        if cluster is self.world:
            self.agreed, *raised = cluster.any(self.received, *flags)
            return raised
        is_busy = True
        self.agreed, _ = self.world.any(self.received, is_busy)
        return list(flags)

    def take_others_along(self, cluster: Cluster) -> None:
        """A rank that trains apart and must end lets the others save, since the launcher would kill them."""
        if cluster is not self.world and not self.agreed:
            self.received = True
            self.vote(cluster)

    def wait_for_others(self) -> None:
        """A rank that trains apart and has finished goes on voting until all have, or until they stop."""
        self.has_work_to_save = True
        is_busy, others_are_busy = False, True
        while others_are_busy:
            self.agreed, others_are_busy = self.world.any(self.received, is_busy)
            if self.agreed and others_are_busy:
                raise Stopped
