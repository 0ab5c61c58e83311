"""Forked processes that take tasks from one queue, so that a slow image or a busy core holds no other task up."""

import atexit
import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import pickle
import selectors
import signal
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from imtrain.distributed.signals import STOP_SIGNALS
from imtrain.system import linux
from imtrain.system.errors import UserError
from imtrain.system.hardware import core_share, worker_count

log = logging.getLogger("imtrain")
MAX_RESTARTS = 3
POLL_SECONDS = 0.25
START_SECONDS = 2.0
MAX_TASK_BYTES = 4096
TASKS_AHEAD = 3  # For each worker. More would fill the queue.


class WorkerError(RuntimeError):
    """A task has raised something other than a UserError. The message holds the traceback."""


class LoaderTimeoutError(Exception):
    """`gives_up` has ended the wait for a result."""


class _Worker(NamedTuple):
    process: BaseProcess
    answers: Connection


class WorkerPool:
    """Tasks are pure, so if a worker is killed, the pool starts again with the unanswered ones.

    multiprocessing's pools answer through threads, which would compete with the training step for the interpreter.
    With no workers, a task is done when its result is asked for.
    """

    def __init__(self, work: Callable[[Any], Any], size: int) -> None:
        self.work, self.size = work, size
        self.unanswered: dict[int, Any] = {}
        self.answers: dict[int, Any] = {}
        self.tickets = itertools.count()
        self.restarts = 0
        self.gives_up: Callable[[float], bool] = lambda seconds: False
        """Asked now and then, with the seconds for which no worker has answered."""
        self._start()

    def _start(self) -> None:
        """A child hangs at birth if another thread, such as Gloo's, held one of Python's locks during the fork."""
        patience = START_SECONDS
        self._fork()
        while not all(worker.answers.poll(patience) for worker in self.workers):
            self.close()
            self._fork()
            patience *= 2  # In case the machine is only slow.

    def _fork(self) -> None:
        # Each message reaches one reader, whole, and there is no lock for a dying worker to take with it.
        self.queue, far_end = linux.message_sockets()
        self.replies = selectors.DefaultSelector()
        self.workers: list[_Worker] = []
        pid = os.getpid()
        # Until a child ignores them, it would die of the signals that ask the whole process group to stop.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        for _ in range(self.size):
            reader, writer = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.get_context("fork").Process(target=self._serve, args=(far_end, writer, pid))
            self.workers.append(_Worker(process, reader))
            self.replies.register(reader, selectors.EVENT_READ, self.workers[-1])
            process.start()
            writer.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        far_end.close()
        atexit.register(self.close)  # multiprocessing's own clean-up would wait for the workers for ever.

    def _serve(self, queue: socket.socket, replies: Connection, parent: int) -> None:
        gc.freeze()  # Collecting the parent's objects would copy their pages, and free CUDA memory that is not ours.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        linux.end_with_parent(parent)
        self.queue.close()
        for worker in self.workers:
            worker.answers.close()
        torch.set_num_threads(1)
        linux.keep_small_buffers()
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.nice(5)  # The step comes first.
        try:
            replies.send((None, "started"))
            while message := queue.recv(MAX_TASK_BYTES):
                ticket, task = pickle.loads(message)
                replies.send((ticket, self._answer(task)))
        finally:
            os._exit(0)  # Without flushing: what the parent's streams hold is the parent's to write.

    def _answer(self, task: Any) -> Any:
        try:
            return self.work(task)
        except UserError as error:
            return error
        except Exception:
            return WorkerError(f"in a loader worker:\n{traceback.format_exc()}")

    def _send(self, ticket: int) -> None:
        with contextlib.suppress(ConnectionError):  # All workers are dead, which `result` finds out and mends.
            self.queue.send(pickle.dumps((ticket, self.unanswered[ticket])))

    def submit(self, task: Any) -> int:
        """Returns the ticket for `result`."""
        ticket = next(self.tickets)
        self.unanswered[ticket] = task
        if self.size:
            self._send(ticket)
        return ticket

    def result(self, ticket: int) -> Any:
        if not self.size:
            self.answers[ticket] = self._answer(self.unanswered.pop(ticket))
        while ticket not in self.answers:
            self._receive()
        self.restarts = 0
        answer = self.answers.pop(ticket)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _receive(self) -> None:
        started = time.monotonic()
        while not (ready := self.replies.select(POLL_SECONDS)):
            if self.gives_up(time.monotonic() - started):
                raise LoaderTimeoutError(f"no image has been read for {time.monotonic() - started:.0f} s")
        for key, _ in ready:
            worker: _Worker = key.data
            try:
                ticket, answer = worker.answers.recv()
            except (EOFError, OSError):
                return self._restart(worker.process)
            if ticket is not None:
                del self.unanswered[ticket]
                self.answers[ticket] = answer

    def _restart(self, dead: BaseProcess) -> None:
        dead.join()
        self.close()
        self.restarts += 1
        ending = f"loader worker ended with status {dead.exitcode}"
        if self.restarts > MAX_RESTARTS:
            raise UserError(f"a {ending}, again and again. If memory ran out, lower --workers_per_gpu.")
        log.warning("A %s, so the workers are started again.", ending)
        self._start()
        for ticket in self.unanswered:
            self._send(ticket)

    def drain(self) -> None:
        """Let the tasks that are under way end, and forget their results."""
        while self.size and self.unanswered:
            self._receive()
        self.unanswered.clear()
        self.answers.clear()

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self.workers:
            worker.process.kill()
        for worker in self.workers:
            worker.process.join(POLL_SECONDS)  # One that waits for a hung mount dies only when the mount answers.
            worker.answers.close()
        self.replies.close()
        self.queue.close()


def map_in_workers[T](work: Callable[[int], T], count: int, per_task: int = 32) -> Iterator[T]:
    """`work(0)` to `work(count - 1)`, in order, on all the cores of this process."""

    def work_on(start: int) -> list[T]:
        return [work(index) for index in range(start, min(start + per_task, count))]

    with contextlib.closing(WorkerPool(work_on, worker_count(min(core_share(), count // per_task)))) as pool:
        tickets: deque[int] = deque()
        for start in range(0, count, per_task):
            tickets.append(pool.submit(start))
            if len(tickets) >= TASKS_AHEAD * pool.size:
                yield from pool.result(tickets.popleft())
        while tickets:
            yield from pool.result(tickets.popleft())


def run_apart[T](work: Callable[[], T]) -> T:
    """In a process of its own, so that the memory which it takes goes back to the system."""
    with contextlib.closing(WorkerPool(lambda _: work(), worker_count(1))) as pool:
        return pool.result(pool.submit(None))
