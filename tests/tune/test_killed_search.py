"""One real search that is killed and resumed serves all of these tests."""

import json
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from conceptry.trainer.config.loading import load_config
from conceptry.trainer.training.run import train
from tests.running import OFFLINE, ROOT, assert_identical_runs, require
from tests.tune.searches import LOOPBACK, network_calls, rows, run_traced, starts, write_search
from tests.warm import with_warm_commands

pytestmark = pytest.mark.slow
SEARCH = {
    "seeds": [0, 1],
    "variants": {
        "wild": {"train.lr": 1e30, "model.residual_size": 2},
        "short": {},
        "long": {"train.epochs": 20, "model.residual_size": 2},
    },
    "space": {"model.residual_size": [0, 8]},
}
# When some trials are over and one has saved midway, kills that one's process and then the search.
SCRIPT = """
export TMPDIR=/dev/shm SLURM_CPUS_ON_NODE=2
"$@" & search=$!
until [[ -e out/trials/001-seed0/metrics.json ]] && compgen -G 'out/trials/003-seed0/checkpoints/step-*'; do
  kill -0 $search || exit 1
  sleep 0.1
done
read -r _ worker _ < out/trials/003-seed0/.lock-owner
kill -9 $worker
until [[ -e out/trials/003-seed0/trial.json ]]; do kill -0 $search || exit 1; sleep 0.1; done
kill -9 $search
for _ in {1..150}; do
  pgrep -l 'ray|gcs|python' | grep -Ev 'Dashboard|RuntimeEnv' > survivors || break
  sleep 0.2
done
cp -a out killed
"$@" > printed
"""


@pytest.fixture(scope="module")
def search(digits, tmp_path_factory):
    require("unshare", "ip", "strace", "pgrep", root=True)
    folder = tmp_path_factory.mktemp("killed")
    keys = {"epochs": 2, "checkpoint_every": 30, "tensorboard_extras": False}
    path = write_search(folder, digits, SEARCH, train=keys)
    run_traced(folder, OFFLINE, "bash", "-c", SCRIPT, "script", "python", ROOT / "tune/search.py", path)
    return SimpleNamespace(folder=folder, out=folder / "out", rows=rows(folder / "out"))


@pytest.fixture(scope="module")
def retrained(search):
    """An unbroken run of the best trial, which is the long one that was killed."""
    return train(load_config(search.out / "best.yaml", {"run.dir": str(search.folder / "again")}))


def test_every_trial_ends_exactly_once(search):
    names = [f"{setting:03d}-seed{seed}" for setting in range(4) for seed in (0, 1)]
    assert [row["trial"] for row in search.rows] == names
    assert sorted(path.name for path in (search.out / "trials").iterdir()) == names
    assert [row["status"] for row in search.rows] == ["diverged"] * 2 + ["completed"] * 6
    killed = search.folder / "killed"
    finished = [path.parent.name for path in killed.glob("trials/*/metrics.json")]
    assert 0 < len(finished) < 6
    assert all(starts(search.out, name) == starts(killed, name) for name in [*finished, "000-seed0"])


def test_a_trial_cut_short_goes_on_from_its_checkpoint_to_the_same_result(search, retrained):
    record = json.loads((search.folder / "killed/trials/003-seed0/trial.json").read_text())
    assert record["status"] == "failed"
    assert "ray-error.log" in record["reason"]
    assert [start["step"] > 0 for start in starts(search.out, "003-seed0")] == [False, True]
    assert_identical_runs(search.out / "trials/003-seed0", retrained.path)


def test_the_trials_and_the_cluster_die_with_the_search(search):
    """Ray's two idle agents are let off: they take a minute to give up."""
    assert (search.folder / "survivors").read_text() == ""


def test_a_diverged_trial_has_its_reason(search):
    assert "the loss term 'concept' is nan" in search.rows[0]["reason"]
    assert f"000-seed0 diverged: {search.rows[0]['reason']}" in (search.folder / "printed").read_text()


def test_the_best_config_retrains_to_its_trials_metrics(search, retrained):
    best = json.loads((search.out / "search.json").read_text())["best"][0]
    assert retrained.path != search.out / "trials" / best
    assert_identical_runs(retrained.path, search.out / "trials" / best)
    (row,) = (row for row in search.rows if row["trial"] == best)
    assert float(row["test_task_accuracy"]) == retrained.metrics()["test"]["task_accuracy"] > 0.3


def test_the_python_api_gives_the_trials_with_the_best_first(search):
    script = "import conceptry; print(*(row['run'] for row in conceptry.search('search.yaml')), sep='\\n')"
    printed = with_warm_commands(OFFLINE, "python", "-c", script, cwd=search.folder).stdout
    runs = printed.splitlines()[-len(search.rows) :]
    assert sorted(runs) == [str(search.out / "trials" / row["trial"]) for row in search.rows]
    best = json.loads((search.out / "search.json").read_text())["best"]
    assert runs[:2] == [str(search.out / "trials" / name) for name in best]


def test_tensorboard_has_each_trials_hyperparameters_and_scores(search):
    for row in search.rows[2:]:
        events = EventAccumulator(str(search.out / "hparams" / row["trial"])).Reload()
        start = parse_session_start_info_plugin_data(
            events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
        )
        assert start.hparams["model.residual_size"].number_value == int(row["model.residual_size"])
        (point,) = events.Scalars("search/val_task_accuracy")
        assert point.value == pytest.approx(float(row["val_task_accuracy"]))


def test_it_listens_on_and_calls_loopback_alone(search):
    calls, addresses, ports = map(set, zip(*network_calls(search.folder), strict=True))
    assert calls == {"bind", "connect"}
    assert addresses <= LOOPBACK
    assert 53 not in ports, "a local resolver would pass a DNS query on"
