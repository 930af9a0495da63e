"""Which device a process takes, torch's global settings for it, and what to record about the machine."""

import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from conceptry.trainer.internals.torch import driver_gpu_count
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch, allocated_gpus
from conceptry.utils.process import patched

_RECORDED = ("conceptry", "torch", "torchvision", "timm", "accelerate", "deepspeed", "ray", "webdataset")
_TORCH_BUILDS = "https://download.pytorch.org/whl"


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
    if named[0] == "cpu":
        return torch.device("cpu")
    if not _start_cuda():
        if name == "auto":
            return torch.device("cpu")
        raise UserError(
            f"The device is set to {name}, but torch sees no GPU. `conceptry doctor` shows what it sees."
        )
    count = torch.cuda.device_count()
    # With GPUs bound to tasks, each rank sees only its own.
    index = local_rank % count if named[1] is None else int(named[1])
    if index >= count:
        raise UserError(f"The device is set to {name}, but torch sees only cuda:0 to cuda:{count - 1}.")
    _require_kernels(device := torch.device("cuda", index))
    return device


def usable_gpus() -> list[torch.device]:
    """All that this process sees. One that torch cannot use is an error."""
    return [
        choose_device("cuda", index) for index in range(torch.cuda.device_count() if _start_cuda() else 0)
    ]


def _start_cuda() -> bool:
    """False where there is no GPU. torch says the same of GPUs that it cannot use, which is an error here."""
    with warnings.catch_warnings(action="ignore"):  # they say what the errors here do
        if not (torch.cuda.is_available() or allocated_gpus() or driver_gpu_count()):
            return False
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
            raise _unusable(str(error).partition(". ")[0].strip()) from None
    return True


def _require_kernels(device: torch.device) -> None:
    """Without this check, a GPU that the build does not cover fails only at its first kernel."""
    if torch.version.cuda is None:  # ROCm
        return
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs within its own generation, and PTX (compute) also on later ones.
    if not any(
        (int(generation), int(revision)) <= (major, minor) and (kind == "compute" or int(generation) == major)
        for kind, generation, revision in built
    ):
        raise _unusable(f"It has no kernels for {device}, whose compute capability is {major}.{minor}")


def _unusable(cause: str) -> UserError:
    cuda = torch.version.cuda
    if cuda and cuda.startswith("12."):
        when, build = "For a GPU from Blackwell on, install the build for CUDA 13", "cu130"
    elif cuda:
        when = "For a driver older than 580, or a GPU older than Turing, install the build for CUDA 12"
        build = "cu126"
    else:
        when, build = "Install a build for CUDA", "cu126"
    wanted = [
        f"{name}=={metadata.version(name).partition('+')[0]}+{build}" for name in ("torch", "torchvision")
    ]
    return UserError(
        f"{platform.node()} has a GPU for this job, but torch {torch.__version__} cannot use it. {cause}.\n"
        f"{when}:\n  pip install {' '.join(wanted)} --index-url {_TORCH_BUILDS}/{build}\n"
        "To run on the CPU, set train.device=cpu, or put CUDA_VISIBLE_DEVICES= before any command."
    )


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
