"""Every launcher on one machine with every strategy. tests/slurm and tests/tune have sbatch's and Ray's."""

import sys
from pathlib import Path

import pytest

from conceptry.trainer.runs.folder import RunFolder
from tests.running import OFFLINE, arguments, conceptry, job, require, run, training, weight_gap
from tests.warm import with_warm_commands

pytestmark = pytest.mark.slow
TOOLS = Path(sys.executable).parent
LAUNCHERS = {
    "torchrun": [TOOLS / "torchrun", "--standalone", "--nproc-per-node=2", "--no-python"],
    "accelerate": [TOOLS / "accelerate", "launch", "--multi_gpu", "--num_processes=2", "--no_python"],
}
STRATEGIES = ("ddp", "zero1", "zero2", "zero3")
SHORT = {"train.max_steps": 5}


@pytest.fixture(scope="module")
def alone(digits, tmp_path_factory):
    return run("digits-crbm", digits, tmp_path_factory.mktemp("alone"), SHORT).path


def short_job(digits, folder, strategy):
    return job("digits-crbm", digits, folder / strategy, SHORT | {"train.strategy": strategy})


def check(folder, alone, ranks, strategy):
    (start,) = RunFolder(folder).record()["starts"]
    assert (start["ranks"], start["strategy"]) == (ranks, strategy)
    assert (start["engine"] == "DeepSpeedEngine") == (strategy != "ddp")
    assert weight_gap(alone, folder) < 1e-5


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_ranks_train_the_same_weights_with_every_strategy(alone, digits, tmp_path, launcher):
    """The commands share a start, which costs more than their runs."""
    require("unshare", "ip", root=True)  # launchers open a port, and look up host names
    rank = ["python", *training(short_job(digits, tmp_path, strategy) for strategy in STRATEGIES)]
    with_warm_commands(OFFLINE, *LAUNCHERS[launcher], *rank)
    for strategy in STRATEGIES:
        check(tmp_path / strategy, alone, 2, strategy)


@pytest.mark.parametrize(("ranks", "strategy"), [*((1, strategy) for strategy in STRATEGIES), (2, "zero1")])
def test_the_command_needs_no_launcher(alone, digits, tmp_path, ranks, strategy):
    """test_ranks.py starts two ranks with the other strategies as `--nproc` does."""
    conceptry("train", f"--nproc={ranks}", *arguments(*short_job(digits, tmp_path, strategy)))
    check(tmp_path / strategy, alone, ranks, strategy)
