"""Which rank this process is and how many CPUs are its own; and `--nproc`, which starts local ranks."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass

from conceptry.utils.errors import EXIT_INTERRUPTED
from conceptry.utils.process import stop_on_signals

# Set by `--nproc`: a file through which its ranks meet, so that they need no port.
RENDEZVOUS_FILE = "CONCEPTRY_RENDEZVOUS"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Launch:
    """This process's place among the ranks of its job."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1  # ranks that share the CPUs this process may use

    @classmethod
    def from_environment(cls) -> "Launch":
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:  # torchrun, accelerate launch, Ray Train, --nproc
            local_rank, local_world = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, local_world)
        if among_srun_tasks():
            return cls(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]))
        return cls()

    def environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world),
        }

    @property
    def cpus(self) -> int:
        return max(1, allocated_cpus() // self.local_world)


def allocated_cpus() -> int:
    """SLURM without cgroups leaves all of a node's cores visible."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    env = os.environ
    if "SLURM_CPUS_PER_TASK" in env:
        return min(visible, int(env["SLURM_CPUS_PER_TASK"]))
    on_node = int(env.get("SLURM_CPUS_ON_NODE", visible))
    return max(1, min(visible, on_node // _tasks_on_node() if among_srun_tasks() else on_node))


def allocated_gpus() -> int:
    """Those that SLURM gave this job or step on this node, less any that the user has hidden."""
    count = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    return min(count, sum(name not in ("", "-1") for name in listed.split(",")))


def among_srun_tasks() -> bool:
    """A batch script has SLURM_NTASKS, and a shell from `srun --pty` a step's tasks; yet each runs alone."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in os.environ


def _tasks_on_node() -> int:
    """SLURM lists them for all the step's nodes, as in `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])]


def run_local_ranks(command: Sequence[str], count: int, *, stop_together: bool = True) -> int:
    """Returns the job's exit status. The first rank to fail ends the others, and so does one that a signal
    stopped, unless they `stop_together`.

    torchrun would not do, since it dies on SIGUSR1.
    """
    with tempfile.TemporaryDirectory(prefix="conceptry-") as folder, stop_on_signals() as stop:
        shared = {
            "OMP_NUM_THREADS": str(Launch(local_world=count).cpus),
            **os.environ,
            **meeting_place(folder),
        }
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(count):
                environment = shared | Launch(rank, count, rank, count).environment()
                ranks.append(subprocess.Popen(command, env=environment, preexec_fn=_tie_to_launcher))
            while True:
                statuses = [process.poll() for process in ranks]
                for rank, status in enumerate(statuses):
                    if status is not None and status < 0:
                        print(f"conceptry: rank {rank} was killed by signal {-status}.", file=sys.stderr)
                        return 128 - status
                    if status and not (stop_together and status == EXIT_INTERRUPTED):
                        return status
                if None not in statuses:
                    return max(process.returncode for process in ranks)
                if stop.is_set():
                    ranks[0].send_signal(signal.SIGUSR1)  # again and again, until it has a handler
                time.sleep(0.05)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def meeting_place(folder: str) -> dict[str, str]:
    """The variables by which ranks on this machine meet, with no port open to other machines."""
    return {
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", LOOPBACK),
        RENDEZVOUS_FILE: f"{folder}/rendezvous",
    }


def _tie_to_launcher() -> None:
    # The launcher takes the signals and passes them on, so none can kill a rank that is still starting.
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # a rank that outlived a killed launcher would keep the run's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
