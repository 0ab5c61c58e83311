"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a stop that all ranks make at the same update."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from imtrain.cluster.interface import Cluster
from imtrain.cluster.voting import RollingVote
from imtrain.system.errors import INTERRUPTED, NOT_FINISHED, DataFailure, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopSignal:
    """Listens inside a `with` block. In a user's program, it never exits, and it puts the program's handlers back."""

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.world = Cluster()
        self.among_all = RollingVote(self.world)
        self.earlier_handlers: dict[int, Any] = {}
        self.has_work_to_save = False
        self.received = False
        self.got_ctrl_c = False
        self.agreed = False
        """Whether all the ranks that train together know that they are to stop."""

    def __enter__(self) -> "StopSignal":
        return self

    def listen(self, world: Cluster) -> None:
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

    def is_wanted(self, cluster: Cluster) -> bool:
        """This rank's vote in `cluster`. One that trains apart hears from the others here, and never waits for them."""
        if cluster is not self.world and not self.received:
            self.received |= any(stops for (stops,) in self.among_all.look(lambda: (False,)))
        return self.received

    @contextlib.contextmanager
    def leaving_together(self, cluster: Cluster) -> Iterator[None]:
        """Ranks that train apart end together. One that must end early lets the others save first."""
        try:
            yield
        except (Stopped, DataFailure):
            if cluster is not self.world:
                list(self.among_all.finish(lambda: (True,)))
            raise
        if cluster is not self.world:
            self.has_work_to_save = True
            results = [stops for (stops,) in self.among_all.finish(lambda: (self.received,))]
            if any(results):
                raise Stopped
