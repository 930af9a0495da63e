"""Every launcher on one machine with every strategy. tests/slurm and tests/tune have sbatch's and Ray's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from conceptry.trainer.runs.folder import RunFolder
from tests.running import CONCEPTRY, OFFLINE, ROOT, arguments, job, require, run, weight_gap

pytestmark = pytest.mark.slow
TOOLS = Path(sys.executable).parent
ACCELERATE = ["--multi_gpu", "--num_processes=2", "--no_python"]
LAUNCHERS = {
    "none": [],
    "torchrun": [TOOLS / "torchrun", "--standalone", "--nproc-per-node=2", "--no-python"],
    "accelerate": [TOOLS / "accelerate", "launch", *ACCELERATE],
}
STRATEGIES = ("ddp", "zero1", "zero2", "zero3")
SHORT = {"train.max_steps": 5}


@pytest.fixture(scope="module")
def alone(digits, tmp_path_factory):
    return run("digits-crbm", digits, tmp_path_factory.mktemp("alone"), SHORT).path


def launch(*command):
    require("unshare", "ip", root=True)  # launchers open a port, and look up host names
    result = subprocess.run([OFFLINE, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def check(folder, alone, ranks, strategy):
    (start,) = RunFolder(folder).record()["starts"]
    assert (start["ranks"], start["strategy"]) == (ranks, strategy)
    assert (start["engine"] == "DeepSpeedEngine") == (strategy != "ddp")
    assert weight_gap(alone, folder) < 1e-5


@pytest.mark.parametrize(
    ("launcher", "first"), [("none", "zero3"), ("torchrun", "zero2"), ("accelerate", "ddp")]
)
def test_every_strategy_trains_the_same_weights(alone, digits, tmp_path, launcher, first):
    """One goes through the command. The others share a start, which costs more than their runs."""
    jobs = {
        one: job("digits-crbm", digits, tmp_path / one, SHORT | {"train.strategy": one}) for one in STRATEGIES
    }
    launch(*LAUNCHERS[launcher], CONCEPTRY, "train", *arguments(*jobs.pop(first)))
    launch(
        *LAUNCHERS[launcher], sys.executable, ROOT / "tests/tools/train_jobs.py", json.dumps([*jobs.values()])
    )
    for strategy in STRATEGIES:
        check(tmp_path / strategy, alone, 1 if launcher == "none" else 2, strategy)


def test_nproc_trains_the_same_weights(alone, digits, tmp_path):
    """test_ranks.py starts the other strategies in this way."""
    words = arguments(*job("digits-crbm", digits, tmp_path, SHORT | {"train.strategy": "zero1"}))
    launch(CONCEPTRY, "train", "--nproc=2", *words)
    check(tmp_path, alone, 2, "zero1")
