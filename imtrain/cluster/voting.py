"""Votes that do not hold the work up. Each tells, for some flags, whether any rank has raised them."""

import time
from collections.abc import Callable, Iterator

from imtrain.cluster.interface import Ballot, Cluster

SLOW_UPDATE_SECONDS = 0.3  # From here on, a round trip costs nothing, and a stop must not wait for another update.
Flags = Callable[[], tuple[bool, ...]]


class UpdateVote:
    """One for each update. It travels during the backward pass, so it is back by the time that the gradients are."""

    def __init__(self, cluster: Cluster, flags: Flags) -> None:
        self.cluster, self.flags = cluster, flags
        self.ballot: Ballot | None = None
        self.is_slow, self.read_at, self.last_seconds = True, time.perf_counter(), 0.0

    def _cast(self) -> Ballot:
        seconds = max(self.last_seconds, time.perf_counter() - self.read_at)
        return self.cluster.cast(seconds > SLOW_UPDATE_SECONDS, *self.flags())

    def send_ahead(self) -> None:
        if self.cluster.size > 1 and not self.is_slow:
            self.ballot = self._cast()

    def read(self) -> list[bool]:
        ballot, self.ballot = self.ballot or self._cast(), None
        self.is_slow, *raised = ballot.read()
        self.last_seconds, self.read_at = time.perf_counter() - self.read_at, time.perf_counter()
        return raised


class RollingVote:
    """For ranks that work at their own pace. All read the same results in the same order, each when it gets to them."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.ballot: Ballot | None = None

    def _read(self, is_busy: bool, flags: Flags) -> list[bool]:
        ballot, self.ballot = self.ballot or self.cluster.cast(is_busy, *flags()), None
        return ballot.read()

    def look(self, flags: Flags) -> Iterator[list[bool]]:
        """The results that have come in. Only a rank that raises a flag waits, until the others know of it."""
        if self.ballot and self.ballot.is_back():
            yield self._read(True, flags)[1:]
        while any(flags()):
            yield self._read(True, flags)[1:]
        self.ballot = self.ballot or self.cluster.cast(True, *flags())

    def finish(self, flags: Flags) -> Iterator[list[bool]]:
        """Go on voting until all ranks have finished."""
        is_anyone_busy = True
        while is_anyone_busy:
            is_anyone_busy, *raised = self._read(False, flags)
            yield raised
