"""`python -m conceptry.trainer.doctor.checks NAME DEVICE FOLDER`: one offline check of `doctor --gpu`.

Each yields rows. One with `passed` is a verdict (None: it could not be tried), and the others are timings.
"""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.loading.loader import LoaderOptions, evaluation_batches
from conceptry.shards.reader import ShardSet
from conceptry.trainer.bench import langevin, train
from conceptry.trainer.bench.loader import write_photos
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.distributed.ranks import join_ranks
from conceptry.trainer.doctor.examine import all_reduce_trial
from conceptry.trainer.kernels import Sampler, batch_norm
from conceptry.trainer.kernels.cuda import CHECK_TOLERANCE
from conceptry.trainer.kernels.cuda_runtime import Runtime
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.runs.checkpoints import checkpoint_paths, load_checkpoint
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.training import run
from conceptry.utils.launch import RENDEZVOUS_FILE, run_local_ranks

Rows = Iterator[dict[str, Any]]
MODELS = (*BUILT_IN, "eecbm-sealed")
STRATEGIES = ("ddp", "zero1", "zero2", "zero3")
PRECISION_TOLERANCE = 0.05  # of the validation loss, relative
RANKS_TOLERANCE = 1e-4  # of the weights; GPUs choose their kernels by the batch's size
DECODING_TOLERANCE = 2  # of 255; a GPU's decoder interpolates colour in its own way
# The digits, through a ResNet that is small but has BatchNorm.
_SHORT_RUN = {
    "backbone.name": "test_resnet",
    "data.image_size": 64,
    "train.optimizer": "sgd",
    "train.max_steps": 3,
    "train.workers": 1,
    "train.tensorboard_extras": False,
}
_FEW_STEPS_SUFFICE = {"probcbm": {"model.concept_epochs": 0}}  # or its head would wait for a later stage
# One step: over more, a ResNet's ReLUs and BatchNorms amplify float32's rounding beyond the tolerance.
_SMALL_RESNET = {
    "train.precision": "fp32",
    "data.image_size": 32,
    "train.batch_size": 64,
    "train.max_steps": 1,
}
_ALONE: dict[str, dict[str, Any]] = {
    "tiny": {"train.precision": "fp32", "backbone.name": "tiny", "data.image_size": 8},
    "groups": _SMALL_RESNET,
    "one-group": _SMALL_RESNET | {"backbone.batch_norm": "local"},
}
_OFFLOAD = {"train.zero.offload_optimizer": True}
# For each case, the run of `_ALONE` that it must match, and the keys in which it differs.
_ON_RANKS: dict[str, tuple[str, dict[str, Any]]] = {
    **{strategy: ("tiny", {"train.strategy": strategy}) for strategy in STRATEGIES},
    "zero2 with offload": ("tiny", _OFFLOAD | {"train.strategy": "zero2"}),
    "zero3 with offload": (
        "tiny",
        _OFFLOAD | {"train.strategy": "zero3", "train.zero.offload_parameters": True},
    ),
    "grouped BatchNorm": ("groups", {}),
    "BatchNorm with a group that spans ranks": (
        "one-group",
        {"backbone.batch_norm": "grouped", "backbone.batch_norm_group": 64},
    ),
    "synchronised BatchNorm": ("one-group", {"backbone.batch_norm": "sync"}),
}


def kernel(device: torch.device, folder: Path) -> Rows:
    """The fused chain against the reference on the CPU, at the benchmark's sizes; and grouped BatchNorm."""
    cpu = torch.device("cpu")
    for case, sizes in langevin.CASES.items():
        z, weights = langevin.make_problem(sizes, cpu)
        where = {"seed": 0, "step": 1, "sample_ids": torch.arange(len(z))}
        for variant, settings in langevin.own_settings(weights.to(device)).items():
            settings = replace(settings, steps=5, step_size=0.2)  # so that a faulty drift shows
            expected = Sampler(settings, "reference", cpu)(z, weights, **where)  # type: ignore[arg-type]
            fused = Sampler(settings, device.type, device)  # type: ignore[arg-type]
            actual = fused(z.to(device), weights.to(device), **where)  # type: ignore[arg-type]
            error = float((actual.cpu() - expected).abs().max())
            yield _verdict(f"{case} {variant}", "largest error", error, CHECK_TOLERANCE[settings.precision])
    if device.type == "cuda":
        kernels = batch_norm.BatchNormKernels(Runtime(device, batch_norm.SOURCE))
        for dtype, limit in batch_norm.CHECK_TOLERANCE.items():
            error = batch_norm.largest_error(kernels, dtype, sizes=(16,) * 8, cells=28)
            yield _verdict(f"grouped BatchNorm in {dtype}", "largest relative error", error, limit)


def models(device: torch.device, folder: Path) -> Rows:
    for model in MODELS:
        exact, rounded = (
            _train(model, device, folder / model / precision, {"train.precision": precision}).metrics()["val"]
            for precision in ("fp32", "bf16")
        )
        gap = abs(rounded["task_loss"] / exact["task_loss"] - 1)
        yield _verdict(model, "bf16's validation loss beside fp32's", gap, PRECISION_TOLERANCE)


def ranks(device: torch.device, folder: Path) -> Rows:
    """Two ranks, or one where there is one GPU, against a process with no group."""
    count = min(2, torch.cuda.device_count()) if device.type == "cuda" else 2
    obstacles = {
        case: obstacle for case, (_, keys) in _ON_RANKS.items() if (obstacle := _obstacle(keys, device))
    }
    if RENDEZVOUS_FILE in os.environ:  # this is one of the ranks that the lines further down start
        with join_ranks(device.type, need_group=True) as joined:
            trial = all_reduce_trial(joined)
            if joined.is_main:
                yield {
                    "case": f"{trial['backend']} all-reduce on {count} rank(s)",
                    "passed": trial["correct"],
                }
            for number, (case, (alone, keys)) in enumerate(_ON_RANKS.items()):
                if case in obstacles:
                    continue
                trained = _train("eecbm-sealed", device, folder / str(number), _ALONE[alone] | keys)
                if joined.is_main:
                    gap = _weight_gap(trained, RunFolder(folder / alone))
                    yield _verdict(f"{case} on {count} rank(s)", "largest weight gap", gap, RANKS_TOLERANCE)
        return
    for name, settings in _ALONE.items():
        _train("eecbm-sealed", device, folder / name, settings)
    if status := run_local_ranks([sys.executable, *sys.orig_argv[1:]], count):
        sys.exit(status)
    for case, obstacle in obstacles.items():
        yield {"case": case, "passed": None, "reason": obstacle}


def _obstacle(settings: dict[str, Any], device: torch.device) -> str | None:
    if settings.get("train.strategy", "ddp") != "ddp" and not find_spec("deepspeed"):
        return "DeepSpeed is not installed"
    if settings.get("backbone.batch_norm") == "sync" and device.type != "cuda":
        return "it needs GPUs"
    return None


def decoding(device: torch.device, folder: Path) -> Rows:
    """`data.gpu_decode` against the loader's own decoder."""
    split = ShardSet(write_photos(folder / "photos")).split("train")
    options = LoaderOptions(Preprocessing(image_size=64), len(split))
    (expected,), (actual,) = (
        evaluation_batches(split, replace(options, decode_device=place)) for place in (None, device)
    )
    gap = float((actual.inputs.cpu().float() - expected.inputs).abs().mean())
    yield _verdict("data.gpu_decode", "mean gap of the pixels", gap, DECODING_TOLERANCE)


def compiling(device: torch.device, folder: Path) -> Rows:
    eager, compiled = (
        _train("cbm", device, folder / str(wanted), _SMALL_RESNET | {"train.compile": wanted})
        for wanted in (False, True)
    )
    yield _verdict("train.compile", "largest weight gap", _weight_gap(eager, compiled), RANKS_TOLERANCE)


def resume(device: torch.device, folder: Path) -> Rows:
    """SIGKILL after the first checkpoint, then the same run again."""
    settings = {"train.max_steps": 40, "train.checkpoint_every": 2}
    killed = RunFolder(folder / "killed")
    words = [f"{key}={value}" for key, value in _overrides(device, killed.path, settings).items()]
    with subprocess.Popen([sys.executable, "-P", "-m", "conceptry", "train", "digits-eecbm", *words]) as job:
        while job.poll() is None and not checkpoint_paths(killed.checkpoints):
            time.sleep(0.002)
        job.kill()
    starts = _train("eecbm", device, killed.path, settings).record()["starts"]
    if len(starts) != 2 or not starts[1]["step"]:
        sys.exit("The run was not killed between its first checkpoint and its end.")
    gap = _weight_gap(killed, _train("eecbm", device, folder / "whole", settings))
    yield _verdict(f"killed, and resumed from step {starts[1]['step']}", "largest weight gap", gap, 0)


def bench_langevin(device: torch.device, folder: Path) -> Rows:
    for case in ("celeba", "cub"):
        yield from (row.as_json() for row in langevin.run_case(case, device, repeats=15, compiled=True))


def bench_train(device: torch.device, folder: Path) -> Rows:
    for case in ("cached-head", "resnet18", "batch-norm"):
        yield from (row.as_json() for row in train.CASES[case](device, 7))


CHECKS: dict[str, Callable[[torch.device, Path], Rows]] = {
    check.__name__.replace("_", "-"): check
    for check in (kernel, models, ranks, resume, decoding, compiling, bench_langevin, bench_train)
}


def _verdict(case: str, measure: str, value: float, limit: float) -> dict[str, Any]:
    shown = value if math.isfinite(value) else None
    return {"case": case, "passed": value <= limit, "measure": measure, "value": shown, "limit": limit}


def _overrides(device: torch.device, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    return _SHORT_RUN | {"train.device": device.type, "run.dir": str(folder)} | settings


def _train(model: str, device: torch.device, folder: Path, settings: dict[str, Any]) -> RunFolder:
    settings = _FEW_STEPS_SUFFICE.get(model, {}) | settings
    return run.train(load_config(f"digits-{model}", _overrides(device, folder, settings)))


def _weight_gap(first: RunFolder, second: RunFolder) -> float:
    first_weights, second_weights = (
        load_checkpoint(checkpoint_paths(run.checkpoints)[0]).network for run in (first, second)
    )
    return max(float((first_weights[name] - second_weights[name]).abs().max()) for name in first_weights)


if __name__ == "__main__":
    name, device_name, scratch = sys.argv[1:]
    device = choose_device(device_name)
    with torch_settings(device), Path(scratch, "rows.jsonl").open("a") as file:
        for row in CHECKS[name](device, Path(scratch)):
            print(json.dumps(row), file=file, flush=True)  # at once, so that a crash loses none
