import os
import sys
import time
from contextlib import nullcontext

import pytest

from conceptry.trainer.distributed.ranks import require_own_gpus
from conceptry.utils.console import (
    SECONDS_FOR_A_SLOW_START,
    SECONDS_FOR_RANK_0,
    alike_on_all_ranks,
    reported_once,
)
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch, run_local_ranks

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_CPUS_ON_NODE": "8"}
SRUN |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2),2", "SLURM_NODEID": "2"}


@pytest.mark.parametrize(
    ("environment", "launch", "cpus"),
    [
        ({}, Launch(), 64),
        (SRUN, Launch(3, 4, 1), 4),
        (SRUN | {"SLURM_NODEID": "1"}, Launch(3, 4, 1), 8),
        (SRUN | {"SLURM_CPUS_PER_TASK": "3"}, Launch(3, 4, 1), 3),
        (SRUN | {"SLURM_PTY_PORT": "1"}, Launch(), 8),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_CPUS_ON_NODE": "8"}, Launch(), 8),
        (Launch(5, 8, 1, 4).environment() | {"SLURM_CPUS_PER_TASK": "8"}, Launch(5, 8, 1, 4), 2),
    ],
)
def test_rank_and_cpus_on_a_node_of_64_cores(monkeypatch, environment, launch, cpus):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (Launch.from_environment(), Launch.from_environment().cpus) == (launch, cpus)


def test_ranks_may_not_share_a_gpu():
    require_own_gpus(["a", "b"])
    with pytest.raises(UserError, match="3 ranks would share 2 GPU"):
        require_own_gpus(["a", "b", "a"])


@pytest.mark.parametrize(
    ("rank", "scope", "waits"),
    [
        (0, alike_on_all_ranks, []),
        (1, nullcontext, [SECONDS_FOR_RANK_0]),
        (1, alike_on_all_ranks, [SECONDS_FOR_A_SLOW_START]),
    ],
)
def test_other_ranks_leave_a_configs_mistake_to_rank_0_for_longer(monkeypatch, rank, scope, waits):
    monkeypatch.setattr(os, "environ", Launch(rank, 2).environment())
    monkeypatch.setattr(time, "sleep", (slept := []).append)
    with pytest.raises(SystemExit, match="2"), reported_once(), scope():
        raise UserError("no")
    assert slept == waits


@pytest.mark.slow
def test_no_thread_outlives_the_group_to_abort_the_exit():
    script = """
from pathlib import Path
from conceptry.trainer.distributed.ranks import join_ranks
with join_ranks():
    import torch.distributed.nn  # as open_clip does
assert not [file for file in Path("/proc/self/task").glob("*/comm") if "gloo" in file.read_text()]
"""
    assert run_local_ranks([sys.executable, "-c", script], 2) == 0
