"""A search's results are replaced only while they are the search's own."""

import shutil

import pytest

from conceptry.tune.features import SharedFeatures
from conceptry.tune.results import claim_results, write_results
from conceptry.utils.errors import UserError
from tests.tune.searches import finish, planned, rows, write_search


def publish(folder):
    write_results(folder, SharedFeatures(folder.path / "features"))


@pytest.fixture
def folder(digits, tmp_path):
    folder = planned(write_search(tmp_path, digits, {"space": {"model.residual_size": [1, 2]}}))
    finish(folder.trials[0], {"task_accuracy": 0.5})
    publish(folder)
    return folder


def test_an_edited_best_config_stops_the_next_start(folder):
    (best := folder.path / "best.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"best\.yaml would be overwritten"):
        claim_results(folder)
    claim_results(folder, overwrite=True)
    publish(folder)
    assert best.read_text().startswith("# Trial 000")


def test_an_edit_while_trials_run_is_kept_and_stops_nothing(folder, caplog):
    (folder.path / "best.yaml").write_text("mine")
    finish(folder.trials[1], {"task_accuracy": 0.9})
    publish(folder)
    assert (folder.path / "best.yaml").read_text() == "mine"
    assert "You have changed" in caplog.text
    assert [row["status"] for row in rows(folder.path)] == ["completed"] * 2


def test_a_moved_search_knows_its_results(folder, tmp_path, caplog):
    folder.path = shutil.copytree(folder.path, tmp_path / "moved")
    claim_results(folder)
    publish(folder)
    assert "You have changed" not in caplog.text
    assert not (folder.path / "earlier-results").exists()


def test_a_search_without_a_record_keeps_a_copy_of_its_results(folder):
    (folder.path / ".written").unlink()
    (folder.path / "best.yaml").write_text("mine")
    claim_results(folder)
    publish(folder)
    assert (folder.path / "earlier-results/best.yaml").read_text() == "mine"
    assert (folder.path / "best.yaml").read_text().startswith("# Trial 000")
