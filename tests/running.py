"""Ways to run conceptry from a test, and to compare what it leaves."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from conceptry.trainer.config.loading import load_config
from conceptry.trainer.runs.checkpoints import checkpoint_paths
from conceptry.trainer.training.run import train
from tests.warm import python, python_on_ranks

ROOT = Path(__file__).resolve().parent.parent
CONCEPTRY = str(Path(sys.executable).with_name("conceptry"))
OFFLINE = str(ROOT / "tests/tools/offline")
WITH_SLURM = str(ROOT / "tests/tools/with-slurm")
TRAIN_JOBS = str(ROOT / "tests/tools/train_jobs.py")


def require(*programs, root=False):
    """Skips where a real component is missing; in CI that is a failure."""
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    missing = [program for program in programs if not shutil.which(program, path=path)]
    if root and os.geteuid() != 0:
        missing.append("root")
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def blocks(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def documented_model():
    """The manual's my_models.py."""
    source, _ = blocks("docs/own-model.md", "python")
    return source


def job(preset, data, folder, overrides=None):
    places = {"data.path": str(data), "run.dir": str(folder)}
    return preset, places | {"train.tensorboard_extras": False} | (overrides or {})


def run(preset, data, folder, overrides=None, **options):
    """Trains in this process, and returns the RunFolder."""
    return train(load_config(*job(preset, data, folder, overrides)), **options)


def arguments(preset, overrides):
    return [preset, *(f"{key}={value}" for key, value in overrides.items())]


def training(jobs):
    """Python's arguments for a rank that trains each `job` in turn."""
    return [TRAIN_JOBS, json.dumps([arguments(*job) for job in jobs])]


def run_on_ranks(count, jobs):
    python_on_ranks(count, *training(jobs))


def conceptry(*words, **options):
    """Runs the command in a process of its own, whose imports are done."""
    return python("-m", "conceptry", *words, **options)


def installed_conceptry(*words, status=0, **options):
    """Runs the command in a new Python."""
    result = subprocess.run([CONCEPTRY, *map(str, words)], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited event did not happen"
        time.sleep(0.02)
    return result


def final_state(folder):
    """The kept model, and the last checkpoint with its optimiser state."""
    last = checkpoint_paths(Path(folder) / "checkpoints")[0]
    return load_file(Path(folder) / "model.safetensors") | load_file(last)


def weight_gap(first_run, second_run):
    """The largest difference between two runs' weights and running statistics."""
    first, second = final_state(first_run), final_state(second_run)
    assert first.keys() == second.keys()
    names = [name for name in first if not name.startswith("optimizer/")]
    return max(float((first[name] - second[name]).abs().max()) for name in names)


def assert_identical_runs(first_run, second_run):
    first, second = final_state(first_run), final_state(second_run)
    assert first.keys() == second.keys()
    assert [name for name in first if not first[name].equal(second[name])] == []
    for file in ("model.safetensors", "metrics.json"):
        assert (Path(first_run) / file).read_bytes() == (Path(second_run) / file).read_bytes()
