"""`python -m conceptry.tune.node HEAD`: this SLURM node serves a search until standard input closes."""

import atexit
import os
import signal
import sys
import threading

import psutil

from conceptry.tune.cluster import (
    OBJECT_STORE_BYTES,
    address_towards,
    kill_and_wait,
    node_processes,
    scratch_folder,
)
from conceptry.tune.ray_internals import serve_as_node
from conceptry.utils.launch import allocated_cpus, allocated_gpus


def _leave_at_end_of_input() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGUSR2)  # on SIGTERM, Ray would first wait for the node to drain


def main(head: str) -> None:
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)  # these tasks are nodes, not the ranks of one run
    ip, scratch = address_towards(head), scratch_folder()
    processes: list[psutil.Process] = []
    # Hooks run in reverse: Ray's own ends the node, and then these two follow.
    atexit.register(scratch.cleanup)
    atexit.register(kill_and_wait, processes)
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))
    threading.Thread(target=_leave_at_end_of_input, daemon=True).start()
    options = {
        "address": head,
        "num-cpus": allocated_cpus(),
        "num-gpus": allocated_gpus(),
        "object-store-memory": OBJECT_STORE_BYTES,
        "temp-dir": scratch.name,
        "include-log-monitor": False,
        # Free ports, since other jobs may run Ray on this node.
        **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
    }
    try:
        serve_as_node(ip, options)
    finally:
        processes += node_processes()


if __name__ == "__main__":
    main(sys.argv[1])
