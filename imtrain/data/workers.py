"""A pool of forked worker processes, which load batches for prefetch.py and index files for the readers.

All workers take their tasks from one queue, so a slow image or a busy core delays only its own task.
"""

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
from imtrain.system.hardware import cores_per_rank, worker_count

log = logging.getLogger("imtrain")

MAX_RESTARTS = 3
POLL_SECONDS = 0.25
START_TIMEOUT_SECONDS = 2.0
MAX_TASK_BYTES = 4096
QUEUED_TASKS_PER_WORKER = 3  # More could fill the queue.


class WorkerError(RuntimeError):
    """A task raised an exception other than UserError. The message contains the traceback."""


class LoaderTimeoutError(Exception):
    """`WorkerPool.should_give_up` ended the wait for a result."""


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection
    """Carries the worker's results to the parent."""


class WorkerPool:
    """Calls `function` on tasks in `size` forked processes. With size 0, a task runs when its result is requested.

    If a worker dies, the pool restarts and runs the unfinished tasks again, so tasks must be safe to repeat.
    multiprocessing.Pool is not used because its threads would compete with the training step for the GIL.
    """

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        self.function, self.size = function, size
        self.unfinished: dict[int, Any] = {}
        self.results: dict[int, Any] = {}
        self.task_ids = itertools.count()
        self.restarts = 0
        self.should_give_up: Callable[[float], bool] = lambda seconds: False
        """Polled while waiting, with the number of seconds for which no result has arrived."""
        self._start()

    def submit(self, task: Any) -> int:
        """Queue a task, and return the id to pass to `result`."""
        task_id = next(self.task_ids)
        self.unfinished[task_id] = task
        if self.size:
            self._send(task_id)
        return task_id

    def result(self, task_id: int) -> Any:
        """Wait for a task, and return its result or raise its exception."""
        if not self.size:
            self.results[task_id] = self._run_task(self.unfinished.pop(task_id))
        while task_id not in self.results:
            self._receive()
        self.restarts = 0
        result = self.results.pop(task_id)
        if isinstance(result, Exception):
            raise result
        return result

    def drain(self) -> None:
        """Wait for all submitted tasks, and discard their results."""
        while self.size and self.unfinished:
            self._receive()
        self.unfinished.clear()
        self.results.clear()

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self.workers:
            worker.process.kill()
        for worker in self.workers:
            worker.process.join(POLL_SECONDS)  # A worker that is blocked on a hung mount cannot die until it responds.
            worker.pipe.close()
        self.selector.close()
        self.queue.close()

    def _send(self, task_id: int) -> None:
        with contextlib.suppress(ConnectionError):  # All workers are dead. `_receive` will notice and restart them.
            self.queue.send(pickle.dumps((task_id, self.unfinished[task_id])))

    def _receive(self) -> None:
        started = time.monotonic()
        while not (ready := self.selector.select(POLL_SECONDS)):
            if self.should_give_up(time.monotonic() - started):
                raise LoaderTimeoutError(f"no image has been read for {time.monotonic() - started:.0f} s")
        for key, _ in ready:
            worker: _Worker = key.data
            try:
                task_id, result = worker.pipe.recv()
            except (EOFError, OSError):
                return self._restart(worker.process)
            if task_id is not None:  # None is the message that a worker sends when it has started.
                del self.unfinished[task_id]
                self.results[task_id] = result

    def _restart(self, dead: BaseProcess) -> None:
        dead.join()
        self.close()
        self.restarts += 1
        if self.restarts > MAX_RESTARTS:
            raise UserError(
                f"loader workers keep exiting (status {dead.exitcode}). If memory ran out, lower --workers_per_gpu."
            )
        log.warning("A loader worker exited with status %s. Restarting the workers.", dead.exitcode)
        self._start()
        for task_id in self.unfinished:
            self._send(task_id)

    def _start(self) -> None:
        """Fork the workers, and retry until all of them respond.

        A child deadlocks at once if another thread, such as Gloo's, held one of Python's locks during the fork.
        """
        timeout = START_TIMEOUT_SECONDS
        self._fork()
        while not all(worker.pipe.poll(timeout) for worker in self.workers):
            self.close()
            self._fork()
            timeout *= 2  # The machine may just be slow.

    def _fork(self) -> None:
        # Each message on this socket reaches exactly one worker, and there is no lock that a dying worker could hold.
        self.queue, worker_end = linux.message_sockets()
        self.selector = selectors.DefaultSelector()
        self.workers: list[_Worker] = []
        context, pid = multiprocessing.get_context("fork"), os.getpid()
        # Stop signals go to the whole process group, and would kill a child that has not yet set them to be ignored.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        for _ in range(self.size):
            reader, writer = multiprocessing.Pipe(duplex=False)
            process = context.Process(target=self._worker_loop, args=(worker_end, writer, pid))
            self.workers.append(_Worker(process, reader))
            self.selector.register(reader, selectors.EVENT_READ, self.workers[-1])
            process.start()
            writer.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        worker_end.close()
        atexit.register(self.close)  # multiprocessing's own exit handler would wait for the workers forever.

    def _worker_loop(self, queue: socket.socket, pipe: Connection, parent_pid: int) -> None:
        gc.freeze()  # Collecting the parent's objects would copy their pages and free the parent's CUDA memory.
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        linux.exit_with_parent(parent_pid)
        self.queue.close()
        for worker in self.workers:
            worker.pipe.close()
        torch.set_num_threads(1)
        linux.keep_small_buffers()
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.nice(5)  # The training step has priority.
        try:
            pipe.send((None, "started"))
            while message := queue.recv(MAX_TASK_BYTES):
                task_id, task = pickle.loads(message)
                pipe.send((task_id, self._run_task(task)))
        finally:
            os._exit(0)  # A normal exit would flush the output buffers that were inherited from the parent.

    def _run_task(self, task: Any) -> Any:
        """Return the task's result, or the exception that `result` should raise."""
        try:
            return self.function(task)
        except UserError as error:
            return error
        except Exception:
            return WorkerError(f"in a loader worker:\n{traceback.format_exc()}")


def map_in_workers[T](function: Callable[[int], T], count: int, per_task: int = 32) -> Iterator[T]:
    """Yield `function(0)` to `function(count - 1)` in order, computed on all the cores available to this rank."""

    def run_chunk(start: int) -> list[T]:
        return [function(index) for index in range(start, min(start + per_task, count))]

    with contextlib.closing(WorkerPool(run_chunk, worker_count(min(cores_per_rank(), count // per_task)))) as pool:
        task_ids: deque[int] = deque()
        for start in range(0, count, per_task):
            task_ids.append(pool.submit(start))
            if len(task_ids) >= QUEUED_TASKS_PER_WORKER * pool.size:
                yield from pool.result(task_ids.popleft())
        while task_ids:
            yield from pool.result(task_ids.popleft())


def run_in_subprocess[T](function: Callable[[], T]) -> T:
    """Call `function` in a forked process, so that the memory it uses is returned to the system afterwards."""
    with contextlib.closing(WorkerPool(lambda _: function(), worker_count(1))) as pool:
        return pool.result(pool.submit(None))
