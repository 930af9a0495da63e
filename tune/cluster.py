"""The Ray cluster of a search: its own on this machine or on a SLURM job's nodes, or one that it joins.

Ray reads its environment when first imported, so nothing here imports it at the top.
"""

import logging
import math
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import psutil

from conceptry.tune.ray_internals import MANY_NODES, WORKER_HOOK, job_config, own_address, start_head
from conceptry.utils.errors import UserError
from conceptry.utils.launch import LOOPBACK, allocated_cpus, allocated_gpus
from conceptry.utils.process import environment
from conceptry.utils.urls import secrets_environment

log = logging.getLogger(__name__)
SLURM = "slurm"
SECONDS_TO_JOIN = 300  # a cold network file system can take minutes over Python's imports
SECONDS_TO_DIE = 30  # a killed process may be held in a GPU driver or a network file system
# Trials pass only small messages. Ray would set aside 30% of the memory.
OBJECT_STORE_BYTES = 128 * 2**20
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
# The variables in which srun finds what the job asked for, and binds GPUs to tasks.
_GPU_REQUEST = re.compile(r"SLURM_(GPUS|GPU_BIND|GRES$|TRES_|NTASKS_PER_GPU|CPUS_PER_GPU)")

Node = Mapping[str, float]  # its resources, under Ray's names


def is_local(address: str | None) -> bool:
    return address is None or (address == SLURM and os.environ.get("SLURM_JOB_NUM_NODES") == "1")


def this_machine() -> Node:
    import torch

    return {"CPU": allocated_cpus(), "GPU": allocated_gpus() or torch.cuda.device_count()}


def live_nodes() -> list[Node]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def count_slots(nodes: Iterable[Node], workers: int, cpus: int, gpus: float) -> int:
    """How many trials fit at once. Ray would wait for ever for one that does not fit, so that is refused."""
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    # A share of a GPU cannot straddle two. Ray counts in ten-thousandths.
    on_one_gpu = math.floor(1 / gpus + 1e-4) if gpus else 0
    places = sum(min(cores // cpus, cards * on_one_gpu) if gpus else cores // cpus for cores, cards in sizes)
    if places < workers:
        have = "; ".join(f"{cores} CPU(s) and {cards} GPU(s)" for cores, cards in sizes)
        raise UserError(
            f"A trial needs {workers} worker(s) with {cpus} CPU(s) and {gpus:g} GPU(s) each, which the "
            f"{len(sizes)} node(s) here cannot hold ({have}). Lower search.resources.workers, .cpus or .gpus."
        )
    return places // workers


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    variables = {"RAY_USAGE_STATS_ENABLED": "0"} | secrets_environment()
    if address in (None, SLURM):
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Tune's actors need workers with their own environment, so those started ahead would go unused.
        variables |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        variables["RAY_worker_niceness"] = "0"  # Ray's 15 starves the trials on a busy machine
        variables[WORKER_HOOK] = "conceptry.utils.process.collect_garbage_less_often"
    if is_local(address):
        variables |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
        variables[MANY_NODES] = "0"
    with environment(variables), ExitStack() as stack:
        import ray

        if is_local(address):
            _start_head(stack, "127.0.0.1")
        elif address == SLURM:
            _span_allocation(stack)
        else:
            assert address is not None
            stack.callback(ray.shutdown)
            _join(address)
        yield


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """For Ray's sockets and logs. A socket's path holds about 100 bytes, and Ray uses 70 of them."""
    parent = None if len(tempfile.gettempdir()) <= 16 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)


def address_towards(head: str, patience: float = 10) -> str:
    """This machine's address on the route to the cluster's head."""
    host, _, port = head.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise UserError(f"search.address={head} is not HOST:PORT, as `ray start --head` prints it.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), patience) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        raise UserError(f"No Ray cluster answers at search.address={head}: {error}.") from error


def node_processes() -> list[psutil.Process]:
    """The workers and agents of the Ray node that this process started.

    Ray forgets a worker once it begins to exit, and one that is slow about it outlives the node, with its
    memory and its GPU. Only while the node runs can they be told from other processes.
    """
    processes = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name() == "raylet":
                processes += child.children(recursive=True)
    return processes


def kill_and_wait(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + SECONDS_TO_DIE
    while left := [process.pid for process in processes if not _has_ended(process)]:
        if time.monotonic() > deadline:
            log.warning(
                "Ray's processes %s on %s were killed and have not ended.", left, socket.gethostname()
            )
            return
        time.sleep(0.02)


def _has_ended(process: psutil.Process) -> bool:
    """Not `psutil.wait_procs`: in a container with no init process, nothing reaps an orphan."""
    try:
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        )
    except psutil.NoSuchProcess:
        return True


def _stop_head() -> None:
    import ray

    processes = node_processes()
    ray.shutdown()
    kill_and_wait(processes)


def _start_head(stack: ExitStack, ip: str) -> str:
    machine, scratch = this_machine(), stack.enter_context(scratch_folder())
    stack.callback(_stop_head)
    resources = {"num_cpus": int(machine["CPU"]), "num_gpus": int(machine["GPU"])}
    return start_head(
        ip, scratch, object_store_memory=OBJECT_STORE_BYTES, job_config=job_config(), **resources, **_QUIET
    )


def _join(address: str) -> None:
    import ray

    with own_address(address_towards(address)):
        try:
            ray.init(address=address, job_config=job_config(), **_QUIET)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise UserError(
                f"The Ray cluster at {address} could not be joined: {error}\nRun the search on one of its "
                "nodes, with the same version of Ray and its RAY_AUTH_TOKEN."
            ) from error


def _span_allocation(stack: ExitStack) -> None:
    """This process is the head. Job steps hold the other nodes, and end when their input closes."""
    from conceptry.trainer.distributed.rendezvous import (
        own_address_towards,
        routable_address,
        slurm_addresses,
    )

    if "SLURMD_NODENAME" not in os.environ:
        raise UserError("search.address=slurm works inside a batch job. Submit slurm/tune.sh with sbatch.")
    count, here = int(os.environ["SLURM_JOB_NUM_NODES"]), socket.gethostname()
    if (ip := routable_address([here])) is None:  # as on Debian, where a host's own name gives 127.0.1.1
        if (peer := routable_address(slurm_addresses(os.environ["SLURM_JOB_NODELIST"]))) is None:
            raise UserError(f"No node of the job has an address on {here} but loopback. Run on one node.")
        ip = own_address_towards(peer)
    head = _start_head(stack, ip)
    steps = start_on_other_nodes([sys.executable, "-Pm", "conceptry.tune.node", head])
    for step in steps:
        stack.callback(_end_step, step)
    deadline = time.monotonic() + SECONDS_TO_JOIN
    while (joined := len(live_nodes())) < count:
        if any(step.poll() is not None for step in steps) or time.monotonic() > deadline:
            raise UserError(
                f"Only {joined} of the job's {count} nodes joined the Ray cluster at {head}. "
                "They must reach that address, and see the same Python environment."
            )
        time.sleep(0.2)


def start_on_other_nodes(command: list[str]) -> "list[subprocess.Popen[bytes]]":
    """Runs it once on each of the job's other nodes, with all that the job has there.

    A step that names no GPUs gets the job's request, such as one GPU for its one task, or the whole job's on
    one node. So there is a step for each number of GPUs that a node has, which asks for that number.
    """
    others = _gpus_by_node()
    del others[os.environ["SLURMD_NODENAME"]]
    variables = {name: value for name, value in os.environ.items() if not _GPU_REQUEST.match(name)}
    steps = []
    for gpus in sorted(set(others.values())):
        nodes = [node for node in others if others[node] == gpus]
        layout = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
        layout += ["--ntasks-per-node=1", "--whole", f"--gres=gpu:{gpus}" if gpus else "--gres=none"]
        steps.append(subprocess.Popen(["srun", *layout, *command], stdin=subprocess.PIPE, env=variables))
    return steps


def _gpus_by_node() -> dict[str, int]:
    """From lines such as `Nodes=n[1-2] CPU_IDs=0-15 Mem=0 GRES=gpu:a100:4(IDX:0-3)`."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task has the number of the whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    described = subprocess.check_output(["scontrol", "--details", "show", "job", job], text=True)
    return {
        node: sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)", resources)))
        for nodes, resources in re.findall(r"^ *Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", described, re.MULTILINE)
        for node in subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()
    }


def _end_step(step: "subprocess.Popen[bytes]") -> None:
    try:
        step.communicate(timeout=2 * SECONDS_TO_DIE)
    except subprocess.TimeoutExpired:
        step.terminate()
        step.wait()
