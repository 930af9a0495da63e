"""One real search with Optuna and ASHA, on a cluster that it joins, serves all of these tests."""

import json
import shlex
from types import SimpleNamespace

import pytest

from conceptry.trainer.runs.folder import RunFolder
from tests.running import OFFLINE, ROOT, require
from tests.tune.searches import rows, starts, write_search
from tests.warm import with_warm_commands

pytestmark = pytest.mark.slow
SEARCH = {
    "trials": 24,
    "seeds": [0, 1],
    "sampler": "optuna",
    "asha": {"grace_epochs": 1, "reduction": 2},
    "space": {"train.head_lr": {"loguniform": [1e-4, 0.1]}},
    "resources": {"gpus": 0.5},
}
SCRIPT = """
RAY_AUTH_TOKEN=wrong {search} search.address=$CLUSTER 2> stranger; echo $? >> stranger
{search} search.address=$CLUSTER search.resources.cpus=5 2> greedy; echo $? >> greedy
{search} search.address=$CLUSTER 2> log || ! cat log
"""


@pytest.fixture(scope="module")
def search(digits, tmp_path_factory):
    require("unshare", "ip", root=True)
    folder = tmp_path_factory.mktemp("joined")
    train = {"epochs": 3, "tensorboard_extras": False}
    path = write_search(folder, digits, SEARCH, train=train, backbone={"frozen": True})
    script = SCRIPT.format(search=shlex.join(["conceptry", "search", str(path)]))
    with_warm_commands(OFFLINE, "python", ROOT / "tests/tools/with_ray.py", script, cwd=folder)
    return SimpleNamespace(folder=folder, out=folder / "out", rows=rows(folder / "out"))


def test_asha_stops_a_setting_by_its_first_seed_and_it_is_never_chosen(search):
    statuses = {}
    for row in search.rows:
        statuses.setdefault(row["setting"], []).append(row["status"])
    assert len(statuses) == 12
    assert set(map(tuple, statuses.values())) == {("stopped",), ("completed", "completed")}
    best = json.loads((search.out / "search.json").read_text())["best"]
    assert [row["status"] for row in search.rows if row["trial"] in best] == ["completed"] * 2


def test_a_stopped_trial_is_an_unfinished_run_that_saw_no_test_data(search):
    for row in search.rows:
        if row["status"] == "stopped":
            run = RunFolder(search.out / "trials" / row["trial"])
            epoch = int(row["reason"].removeprefix("ASHA stopped it after epoch ").rstrip("."))
            assert [path.stem for path in run.checkpoints.iterdir()] == [f"step-{18 * epoch:09d}"]
            assert not run.finished
            assert row["val_task_accuracy"]
            assert not row["test_task_accuracy"]


def test_all_trials_share_one_set_of_features(search):
    (features,) = (search.out / "features").iterdir()
    assert {RunFolder(path).config().data.path for path in (search.out / "trials").iterdir()} == {
        str(features)
    }


def test_two_trials_share_the_gpu_and_keep_to_their_threads(search):
    assert "up to 2 trial(s) at a time" in (search.folder / "log").read_text()
    assert {start["threads"] for row in search.rows for start in starts(search.out, row["trial"])} == {1}


@pytest.mark.parametrize(("name", "message"), [("stranger", "RAY_AUTH_TOKEN"), ("greedy", "cannot hold")])
def test_a_wrong_token_and_an_oversized_trial_are_refused(name, message, search):
    text = (search.folder / name).read_text()
    assert message in text
    assert "Traceback" not in text
    assert text.splitlines()[-1] == "2"
