import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import count, islice

import numpy as np
import pytest

from conceptry.shards.loading.rows import shared_array
from conceptry.utils.errors import WorkerError
from conceptry.utils.workers import AHEAD, ordered_map

# Its workers are stuck in a job, and hold its standard output open for as long as they live.
PARENT = """
import itertools, sys, time
from conceptry.utils.workers import ordered_map
results = ordered_map(lambda job: time.sleep(1000 * (job > 1)), itertools.count, 2)
next(results), next(results)
print("ready", flush=True)
sys.stdin.readline()
"""


def pids(workers=2):
    return closing(ordered_map(lambda _: os.getpid(), count, workers))


@pytest.mark.parametrize("jobs", [0, 1, 3, 20])
def test_results_come_in_order(jobs):
    assert list(ordered_map(lambda job: job * job, lambda: range(jobs), 3)) == [
        job * job for job in range(jobs)
    ]


def test_a_buffer_is_not_reused_while_the_caller_holds_its_result():
    ring = shared_array((2 * AHEAD,), np.int64)
    for job, _ in enumerate(ordered_map(lambda job: ring.put(job % len(ring), job), lambda: range(12), 2)):
        time.sleep(0.01)
        assert ring[job % len(ring)] == job


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_workers_outlive_signals_to_the_job(number):
    with pids() as results:
        workers = set(islice(results, 2))
        for pid in workers:
            os.kill(pid, number)
        assert set(islice(results, 20)) == workers
    assert number not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_killed_worker_raises_and_the_others_end():
    with pids() as results:
        killed, other = islice(results, 2)
        os.kill(killed, signal.SIGKILL)
        with pytest.raises(WorkerError, match=f"{killed} was killed"):
            list(islice(results, 20))
    with pytest.raises(ProcessLookupError):
        os.kill(other, 0)


def test_a_bug_keeps_its_traceback():
    with pytest.raises(WorkerError, match=r"(?s)test_workers.py.*ZeroDivisionError"):
        list(ordered_map(lambda job: 1 / job, lambda: [1, 0], 2))


@pytest.mark.parametrize("killed", [False, True], ids=["exits without closing", "is killed"])
def test_workers_end_with_their_parent(killed):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"ready\n"
        if killed:
            parent.kill()
        parent.communicate(timeout=60)
    assert parent.returncode == (-signal.SIGKILL if killed else 0)
