"""What a search needs from Ray beyond its public interface. Ray is imported on use: see `cluster`."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from conceptry.utils.process import environment, patched

MANY_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # on Linux too, 0 makes loopback Ray's own address
WORKER_HOOK = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"  # names a function that each worker calls first


@contextmanager
def own_address(ip: str) -> Iterator[None]:
    """Left alone, Ray learns a node's address by opening a socket towards a public DNS server.

    So does an agent that it starts, for use in messages. Read that late, the variable affects only the agent.
    """
    from ray._private import services

    with patched(services, node_ip_address_from_perspective=lambda *_: ip), environment({MANY_NODES: "0"}):
        yield


def start_head(ip: str, scratch: str, **options: Any) -> str:
    """Starts a cluster and joins it. Returns its address."""
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, the API server asks three clouds' metadata services
    # where it is. A search needs none of these three processes, and starts faster without them.
    unneeded = dict.fromkeys(
        ("start_api_server", "start_monitor", "start_log_monitor"), lambda *_, **__: None
    )
    with patched(Node, **unneeded), own_address(ip):
        context = ray.init(
            "local", include_dashboard=False, _node_ip_address=ip, _temp_dir=scratch, **options
        )
    return context.address_info["gcs_address"]


def serve_as_node(ip: str, options: Mapping[str, object]) -> None:
    """`ray start --block` in this process, where `own_address` holds."""
    from ray.scripts.scripts import start

    with own_address(ip), redirect_stdout(io.StringIO()):  # Ray's advice there includes `ray stop`
        start.main(
            ["--block", f"--node-ip-address={ip}", *(f"--{key}={value}" for key, value in options.items())]
        )


def job_config() -> Any:
    """Workers import from the working folder only if this process does. Ray would always put it first, and
    a user's own file there could stand in for a library."""
    from ray.job_config import JobConfig

    here = str(Path.cwd())
    return JobConfig(_client_job=True, _py_driver_sys_path=[here] if {"", here} & set(sys.path) else [])


def actor_of(trial: Any) -> Any:
    return trial.temporary_state.ray_actor


def data_parallel_trainer(function: Callable[[], None], **options: Any) -> Any:
    """Not `TorchTrainer`, whose ranks meet at a port that is open on every interface. As under that one,
    the ranks on a node see each other's GPUs, which NCCL needs to connect them directly."""
    from ray.train.backend import Backend, BackendConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class SharedGpus(Backend):
        share_cuda_visible_devices = True

    class SharedGpusConfig(BackendConfig):
        backend_cls = SharedGpus

    return DataParallelTrainer(function, backend_config=SharedGpusConfig(), **options)
