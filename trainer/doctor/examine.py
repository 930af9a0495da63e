"""What each rank can use and whether the ranks reach each other; and the verdict of `checks` on the GPUs."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from conceptry.trainer.distributed.devices import device_name, usable_gpus, versions
from conceptry.trainer.distributed.ranks import Ranks, join_ranks
from conceptry.trainer.kernels import available_backends
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch

log = logging.getLogger(__name__)


ELEMENTS = 1 << 20
ROUNDS = 5
CHECKS = ("kernel", "models", "ranks", "resume", "decoding", "compiling", "bench-langevin", "bench-train")
SECONDS_IN_ALL, SECONDS_FOR_ONE = 690, 180
LINES_OF_A_FAILURE = 25


def examine() -> dict[str, Any] | None:
    """The findings on rank 0, and None on the others."""
    with join_ranks(need_group=True) as ranks:
        this_rank = {
            "rank": ranks.rank,
            "host": socket.gethostname(),
            "device": str(ranks.device),
            "hardware": device_name(ranks.device),
            "cpus": ranks.launch.cpus,
            "kernel_backends": available_backends(ranks.device),
        }
        findings = {
            "versions": versions(),
            "ranks": ranks.all_gather(this_rank),
            "all_reduce": all_reduce_trial(ranks),
        }
        return findings if ranks.is_main else None


def all_reduce_trial(ranks: Ranks) -> dict[str, Any]:
    seconds, correct = [], True
    for _ in range(ROUNDS):
        values = torch.full((ELEMENTS,), ranks.rank + 1.0, device=ranks.device)
        started = time.perf_counter()
        dist.all_reduce(values)
        correct &= bool((values == ranks.world * (ranks.world + 1) / 2).all())
        seconds.append(time.perf_counter() - started)
    return {
        "backend": str(dist.get_backend()),
        "correct": not ranks.any(not correct),
        "bytes": 4 * ELEMENTS,
        "seconds": sorted(seconds)[ROUNDS // 2],
    }


def examine_gpus() -> dict[str, Any]:
    if not (devices := usable_gpus()):
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA support"
        raise UserError(
            f"There is no GPU to check: torch {torch.__version__} {build}, and sees none. "
            "On a cluster, run `srun --gpus=2 --cpus-per-task=8 conceptry doctor --gpu`."
        )
    if Launch.from_environment().world > 1:
        raise UserError("doctor --gpu starts its own ranks. Run it as one task that has all the GPUs.")
    nccl = torch.distributed.is_nccl_available() and ".".join(map(str, torch.cuda.nccl.version()))
    libraries = {
        "cuda": torch.version.cuda,
        "cudnn": str(torch.backends.cudnn.version()),
        "nccl": nccl or None,
    }
    gpus = [device_name(device) for device in devices]
    return {"versions": versions() | libraries, "gpus": gpus, **run_checks("cuda", CHECKS, SECONDS_IN_ALL)}


def run_checks(device: str, names: Sequence[str], seconds: float) -> dict[str, Any]:
    """Each in a process of its own, since a CUDA fault spoils its process for good."""
    deadline, checks = time.monotonic() + seconds, []
    for name in names:
        log.info("Checking: %s", name)
        started = time.monotonic()
        outcome = _run_check(name, device, min(SECONDS_FOR_ONE, deadline - started))
        checks.append({"name": name, "seconds": time.monotonic() - started, **outcome})
    return {"passed": all(check["passed"] for check in checks), "checks": checks}


def _run_check(name: str, device: str, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="conceptry-doctor-") as scratch:
        messages, results = Path(scratch, "messages"), Path(scratch, "rows.jsonl")
        results.touch()
        with messages.open("w") as output:
            command = [sys.executable, "-P", "-m", "conceptry.trainer.doctor.checks", name, device, scratch]
            process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            status = process.wait(max(seconds, 0))
            failure = f"It ended with status {status}." if status else None
        except subprocess.TimeoutExpired:
            failure = f"It was stopped after {max(seconds, 0):.0f} s."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        rows = [json.loads(line) for line in results.read_text().splitlines()]
        last_lines = messages.read_text(errors="replace").splitlines()[-LINES_OF_A_FAILURE:]
    passed = failure is None and all(row.get("passed") is not False for row in rows)
    return {"passed": passed, "rows": rows, "error": failure and "\n".join([failure, *last_lines])}
