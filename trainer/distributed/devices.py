"""Which device a process takes, torch's global settings for it, and what to record about the machine."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch
from conceptry.utils.process import patched

_RECORDED = ("conceptry", "torch", "torchvision", "timm", "accelerate", "deepspeed", "ray", "webdataset")


@cache
def versions() -> dict[str, str | None]:
    """None for a package that is not installed."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in _RECORDED:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    if not (named := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name))):
        raise UserError(f"'{name}' is not a device. Give auto, cpu, cuda or cuda:N.")
    if named[0] == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"The device is set to {name}, but torch sees no GPU. `conceptry doctor` shows what it sees."
        )
    count = torch.cuda.device_count()
    # With GPUs bound to tasks, each rank sees only its own.
    index = local_rank % count if named[1] is None else int(named[1])
    if index >= count:
        raise UserError(f"The device is set to {name}, but torch sees only cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", index)


@contextmanager
def torch_settings(device: torch.device) -> Iterator[None]:
    """Sets torch up for work on `device`. Afterwards its global settings and generators are as they were."""
    cuda, cudnn, on_gpu = torch.backends.cuda, torch.backends.cudnn, device.type == "cuda"
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device] if on_gpu else []))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), Launch.from_environment().cpus))
        if on_gpu:
            undo.enter_context(torch.cuda.device(device))
            # TF32 is on by default, and would make float32 results differ by 1e-3.
            undo.enter_context(patched(cudnn, allow_tf32=False, benchmark=cudnn.benchmark))
            undo.enter_context(patched(torch.utils.deterministic, fill_uninitialized_memory=False))
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            undo.callback(cuda.enable_flash_sdp, cuda.flash_sdp_enabled())
            undo.callback(cuda.enable_mem_efficient_sdp, cuda.mem_efficient_sdp_enabled())
            undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        yield
