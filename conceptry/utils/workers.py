"""An ordered map over forked processes, with the signal behaviour that a preemptible job needs.

SLURM and a terminal signal every process of a job. Workers ignore that, so that their parent can finish its
step and save. The pools of multiprocessing and torch stop workers with SIGTERM, and would then hang.
"""

import gc
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import count, islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

from conceptry.utils.errors import UserError, WorkerError

Job = TypeVar("Job")
Result = TypeVar("Result")

AHEAD = 2  # jobs that a worker may have in hand
_IGNORED = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
_RESULT, _END, _USER_ERROR, _BUG = range(4)


def ordered_map(
    function: Callable[[Job], Result], jobs: Callable[[], Iterable[Job]], workers: int
) -> Generator[Result, None, None]:
    """`map(function, jobs())`, here if `workers` is 0. Only results are pickled: each worker lists the jobs.

    Job `n + workers * AHEAD` starts only once the caller has asked for the result after that of job `n`,
    so the two may share a buffer.
    """
    if workers == 0:
        yield from map(function, jobs())
        return
    owner = os.getpid()
    pool: list[_Worker] = []
    try:
        for first in range(workers):
            pool.append(_Worker(map(function, _every(jobs, first, workers))))
        for number in count():
            worker = pool[number % workers]
            kind, value = worker.receive()
            if kind == _END:
                return
            if kind != _RESULT:
                raise UserError(value) if kind == _USER_ERROR else WorkerError(f"A worker failed:\n{value}")
            yield value
            worker.allow_another()
    finally:
        if os.getpid() == owner:  # a later fork inherits this generator, and may collect it
            for worker in pool:
                worker.stop()


def _every(jobs: Callable[[], Iterable[Job]], first: int, stride: int) -> Generator[Job, None, None]:
    yield from islice(jobs(), first, None, stride)


class _Worker:
    def __init__(self, results: Iterable[Any]) -> None:
        self._connection, theirs = Pipe()
        parent = os.getpid()
        # Blocked until the child has set them to be ignored.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
        try:
            self._pid = os.fork()
            if self._pid == 0:
                _serve(results, theirs, parent)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)

    def receive(self) -> tuple[int, Any]:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise WorkerError(
                f"Data worker {self._pid} was killed. If memory ran out, use fewer workers."
            ) from None

    def allow_another(self) -> None:
        with suppress(OSError):  # `receive` reports a dead worker
            self._connection.send_bytes(b".")

    def stop(self) -> None:
        self._connection.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _serve(results: Iterable[Any], connection: Connection, parent: int) -> NoReturn:
    try:
        gc.freeze()  # inherited objects are the parent's to finalise
        for number in _IGNORED:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
        try:
            for sent, result in enumerate(results, 1):
                connection.send((_RESULT, result))
                if sent >= AHEAD:
                    connection.recv_bytes()
            connection.send((_END, None))
        except UserError as error:
            connection.send((_USER_ERROR, str(error)))
        except Exception:
            connection.send((_BUG, traceback.format_exc()))
        while True:  # leaving with permits unread could reset the connection before the parent has read it
            connection.recv_bytes()
    finally:
        os._exit(0)


def _die_with(parent: int) -> NoReturn:
    # Polled, because Linux's parent-death signal follows the forking thread and not its process.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
