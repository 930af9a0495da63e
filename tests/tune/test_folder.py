import json
import re
import shutil

import pytest

from conceptry.trainer.config.loading import load_config
from conceptry.tune.channel import Status
from conceptry.tune.display import Display
from conceptry.tune.driver import AshaScheduler
from conceptry.tune.features import SharedFeatures
from conceptry.tune.results import write_results
from conceptry.utils.errors import UserError
from tests.tune.searches import finish, planned, rows, write_search

SEARCH = {"space": {"model.residual_size": [1, 2, 3, 4]}, "seeds": [0, 1]}


def publish(folder):
    write_results(folder, SharedFeatures(folder.path / "features"))
    return json.loads(folder.record_file.read_text())


@pytest.fixture
def path(digits, tmp_path):
    """Setting 000 has the best seed and the best test scores, 001 the best mean, and the others gaps."""
    path = write_search(tmp_path, digits, SEARCH)
    folder = planned(path)
    lucky, steady, broken, unfinished = (group.seeds for group in folder.groups)
    for trial, accuracy in zip([*lucky, *steady], [0.9, 0.5, 0.7, 0.8], strict=True):
        val = {"task_accuracy": accuracy, "random_concepts": 0.5 if trial in steady else 0.1}
        finish(trial, val, {"task_accuracy": 1.0 if trial in lucky else 0.2})
    for first, second, status in [(*broken, Status.DIVERGED), (*unfinished, Status.FAILED)]:
        finish(first, {"task_accuracy": 1.0, "random_concepts": 0.0})
        second.status, second.reason = status, "=1+1"
        second.save()
    publish(folder)
    return path


def test_the_best_mean_of_all_seeds_on_validation_wins(path):
    out = path.with_name("out")
    assert json.loads((out / "search.json").read_text())["best"] == ["001-seed0", "001-seed1"]
    assert load_config(out / "best.yaml").model.residual_size == 2
    lucky, steady = rows(out, "settings.csv")
    assert (lucky["pareto"], steady["pareto"]) == ("false", "true")
    assert float(steady["val_task_accuracy"]) == pytest.approx(0.75)
    assert float(lucky["val_task_accuracy_sd"]) == pytest.approx(0.4 / 2**0.5)


def test_a_failed_trial_is_tried_again_and_a_diverged_one_is_not(path):
    statuses = [trial.status for trial in planned(path).trials]
    assert statuses == [*["completed"] * 5, "diverged", "completed", "pending"]


def test_another_objective_chooses_again_from_the_same_trials(path, capsys):
    record = publish(planned(path, {"search.objective": ["max task_accuracy", "min random_concepts"]}))
    assert record["pareto"] == ["001-seed0", "001-seed1", "000-seed0", "000-seed1"]
    assert publish(planned(path, {"search.constraints": "random_concepts < 0.2"}))["best"][0] == "000-seed0"
    folder = planned(path, {"search.constraints": "random_concepts < 0.01"})
    assert publish(folder)["best"] == []
    assert not (folder.path / "best.yaml").exists()
    Display(folder).conclude()
    assert "No setting meets the constraints" in capsys.readouterr().out


def test_users_text_stays_text(digits, tmp_path, capsys):
    folder = planned(write_search(tmp_path, digits, {"variants": {"=SUM(A1)[/b]": {}, "b": {"train.lr": 1}}}))
    finish(folder.trials[0], {"task_accuracy": 0.5})
    folder.trials[1].status, folder.trials[1].reason = Status.FAILED, '@a, "b"\nc'
    publish(folder)
    first, second = rows(folder.path)
    assert (first["variant"], second["reason"]) == ("'=SUM(A1)[/b]", '\'@a, "b"\nc')
    display = Display(folder)
    display.console.print(display.trial_table())
    display.conclude()
    assert all("=SUM(A1)[/b]" in stream for stream in capsys.readouterr())


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"train.epochs": 3}, "train.epochs: 30 -> 3"),
        ({"search.seeds": [0]}, "search.seeds: [0, 1] -> [0]"),
        ({"search.space.model.residual_size": [1, 8]}, "grid [1, 2, 3, 4] -> grid [1, 8]"),
        ({"search.asha.grace_epochs": 2}, "grace_epochs: None -> 2"),
    ],
)
def test_another_search_in_a_used_folder_is_refused(change, shown, path):
    with pytest.raises(UserError, match=re.escape(shown)):
        planned(path, change)


def test_the_folder_and_the_data_may_move(path, digits, tmp_path):
    moved = {"search.dir": str(tmp_path / "moved"), "data.path": str(shutil.copytree(digits, tmp_path / "d"))}
    path.with_name("out").rename(tmp_path / "moved")
    assert publish(planned(path, moved))["best"] == ["001-seed0", "001-seed1"]


def test_foreign_files_and_newer_formats_are_refused(path):
    record = path.with_name("out") / "search.json"
    record.write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade conceptry"):
        planned(path)
    record.unlink()
    with pytest.raises(UserError, match="is not a search's"):
        planned(path)


def test_asha_remembers_its_rungs_and_weighs_the_constraint(digits, tmp_path):
    asha = {"asha": {"grace_epochs": 2, "reduction": 2}, "constraints": "random_concepts < 0.5"}
    path = write_search(tmp_path, digits, SEARCH | asha)

    def stops(number, epoch, accuracy, leak=0.0):
        """Each verdict comes from a fresh start."""
        folder = planned(path)
        trial, halving = folder.groups[number].seeds[0], AshaScheduler(folder.spec, folder.trials)
        trial.epoch, trial.val = epoch, {"task_accuracy": accuracy, "random_concepts": leak}
        verdict = halving.should_stop(trial)
        trial.save()
        folder.save()
        return verdict

    assert not stops(0, 2, 0.6)
    assert not stops(1, 1, 0.1), "before the grace period"
    assert stops(1, 2, 0.2)
    assert not stops(2, 2, 0.7)
    assert not stops(2, 3, 0.0), "between rungs"
    assert stops(3, 2, 0.99, leak=0.6)


def test_each_variants_winner_is_retrained_once_all_have_had_their_trials(digits, tmp_path):
    search = {
        "trials_per_variant": 2,
        "retrain": [0, 1],
        "variants": {"small": {"model.residual_size": 2}, "large": {}},
        "space": {"train.lr": {"loguniform": [1e-3, 1e-2]}},
    }
    path = write_search(tmp_path, digits, search)
    folder = planned(path)
    assert [group.setting.variant for group in folder.groups] == ["small", "large"] * 2
    for trial, accuracy in zip(folder.trials, (0.5, 0.9, 0.6, 0.8), strict=True):
        folder.plan_retraining()
        assert folder.winners is None
        finish(trial, {"task_accuracy": accuracy}, {"task_accuracy": 1 - accuracy})
    folder.save()
    folder = planned(path)
    pending = [trial for trial in folder.trials if not trial.ended]
    assert [trial.name for trial in pending] == ["001-seed1", "002-seed1"]
    for trial in pending:
        finish(trial, {"task_accuracy": 0.0})
    write_results(folder := planned(path), SharedFeatures(tmp_path))
    found = [
        (row["setting"], row["seeds"], row["val_task_accuracy"]) for row in rows(folder.path, "winners.csv")
    ]
    assert found == [("002", "2", "0.3"), ("001", "2", "0.45")]
    assert load_config(folder.path / "best.yaml").run.dir == "runs/best"


def test_every_variant_gets_its_own_budget_whatever_the_grid(digits, tmp_path):
    space = {"train.epochs": [1, 2, 3], "train.lr": {"loguniform": [1e-3, 1e-2]}}
    variants = {name: {"model.residual_size": size} for size, name in enumerate("abc")}
    folder = planned(
        write_search(tmp_path, digits, {"trials_per_variant": 4, "variants": variants, "space": space})
    )
    assert sorted(group.setting.variant for group in folder.groups) == sorted("abc" * 4)


def test_a_base_files_key_applies_to_the_compared_models_that_have_it(digits, tmp_path):
    (base := tmp_path / "mine.yaml").write_text("base: digits-crbm\nmodel.residual_size: 7")
    search = {"space": {"model.name": ["cem", "crbm"]}}
    folder = planned(write_search(tmp_path, digits, search, base=str(base)))
    assert folder.space.config(folder.groups[1].setting).model.residual_size == 7


def test_a_stored_setting_cannot_name_code(path, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    record = json.loads((file := path.with_name("out") / "search.json").read_text())
    record["settings"][0]["values"]["model.name"] = f"{tmp_path}/theirs.py:Model"
    file.write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"not in search\.space"):
        planned(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["results.csv", "best.yaml", "winners.csv", ".ray/notes", "hparams/notes"])
def test_a_users_file_in_a_new_folder_is_not_replaced(digits, tmp_path, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(UserError, match="is not a search's"):
        planned(write_search(tmp_path, digits, SEARCH))
