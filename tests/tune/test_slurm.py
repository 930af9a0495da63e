"""slurm/tune.sh on a real two-node SLURM cluster."""

import subprocess
import sys

import pytest

from conceptry.trainer.config.loading import load_config
from conceptry.trainer.training.run import train
from tests.running import ROOT, WITH_SLURM, require, weight_gap
from tests.tune.searches import LOOPBACK, network_calls, rows, run_traced, starts, write_search

pytestmark = pytest.mark.slow
BARE = {"tensorboard_extras": False}
WAIT = """
while [[ -n $(squeue -h) ]]; do sleep 0.5; done
scontrol show job 1 > job
pgrep -a 'ray|gcs|python|srun' > survivors || true
"""
# The signal is the one that SLURM sends before the time limit.
WARN = """
until compgen -G 'out/trials/000-*/checkpoints/step-*' && [[ -e out/trials/001-seed0/run.json ]]; do
  [[ -n $(squeue -h) ]] || break
  sleep 0.1
done
scancel --batch --signal=USR1 1
"""


@pytest.fixture(autouse=True)
def _slurm():
    require("sbatch", "munged", "ip", "pgrep", "strace", root=True)


def submit(path, meanwhile="", flags=""):
    script = f'sbatch --nodes=2 {flags} --output=log "$@"\n{meanwhile}{WAIT}'
    run_traced(path.parent, WITH_SLURM, "bash", "-c", script, "script", ROOT / "slurm/tune.sh", path)
    called = {address for call, address, _ in network_calls(path.parent) if call == "connect"}
    assert called - LOOPBACK == {"10.77.0.10", "10.77.0.11", "10.77.0.12"}, "only the cluster's own hosts"
    job, log = (path.with_name(name).read_text() for name in ("job", "log"))
    assert "JobState=COMPLETED" in job, log
    assert path.with_name("survivors").read_text() == ""
    return job, path.with_name("out")


@pytest.mark.skipif(sys.prefix != str(ROOT / ".venv"), reason="the script looks for .venv")
def test_the_script_finds_its_own_python(tmp_path):
    script = 'sbatch --export=NONE --output=log "$0" --help; while [[ -n $(squeue -h) ]]; do sleep 0.2; done'
    subprocess.run([WITH_SLURM, "bash", "-c", script, ROOT / "slurm/tune.sh"], cwd=tmp_path, check=True)
    assert "Search hyperparameters" in (tmp_path / "log").read_text()


def test_trials_run_on_both_nodes_and_go_on_after_a_requeue(digits, tmp_path):
    late = {name: {"train.epochs": 1, "train.strategy": name} for name in ("zero1", "zero2", "zero3")}
    search = {"variants": {"one": {}, "other": {"model.residual_size": 2}, **late}}
    path = write_search(tmp_path, digits, search, train=BARE | {"epochs": 30, "checkpoint_every": 40})
    job, out = submit(path, WARN)
    assert "Restarts=1" in job, job + (tmp_path / "log").read_text()
    assert [row["status"] for row in rows(out)] == ["completed"] * 5
    first, second, *rest = (starts(out, row["trial"]) for row in rows(out))
    assert {first[0]["host"], second[0]["host"]} == {"n1", "n2"}
    assert any(start["step"] > 0 for start in first + second)
    assert [[start["strategy"] for start in trial] for trial in rest] == [[name] for name in late]


def test_a_trial_on_two_nodes_matches_one_process(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("WITH_SLURM_DEBIAN", "1")
    strategies = ["ddp", "zero3"]
    search = {"space": {"train.strategy": strategies}, "resources": {"workers": 2}}
    _, out = submit(write_search(tmp_path, digits, search, train=BARE | {"max_steps": 5}), flags="--gpus=4")
    assert "2 node(s), which have 2 CPU(s) and 4 GPU(s)" in (tmp_path / "log").read_text()
    alone = train(
        load_config(out / "best.yaml", {"train.strategy": "ddp", "run.dir": str(out / "retrained/alone")})
    )
    for row, strategy in zip(rows(out), strategies, strict=True):
        assert [(start["ranks"], start["strategy"]) for start in starts(out, row["trial"])] == [(2, strategy)]
        assert weight_gap(alone.path, out / "trials" / row["trial"]) < 1e-4
