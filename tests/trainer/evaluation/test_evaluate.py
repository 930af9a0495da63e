import json
import logging
import shutil
import sys
from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.cli.main import app
from conceptry.trainer.config.documents import flatten
from conceptry.trainer.evaluation import evaluate as evaluation
from conceptry.trainer.evaluation.evaluate import stored_audits
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError
from tests.running import run
from tests.trainer.evaluation.constructed import as_stored
from tests.warm import python, python_on_ranks

evaluate = as_stored(evaluation.evaluate)


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    settings = {"train.epochs": 4, "train.tensorboard_extras": True}
    return run("digits-crbm", digits, tmp_path_factory.mktemp("runs") / "crbm", settings)


@pytest.fixture
def folder(trained, tmp_path):
    return RunFolder(shutil.copytree(trained.path, tmp_path / "run"))


@pytest.fixture(scope="module")
def expected(trained, tmp_path_factory):
    return evaluate(shutil.copytree(trained.path, tmp_path_factory.mktemp("copy") / "run"))


def assert_same_up_to_rounding(found, other, tolerance=1e-4):
    first, second = (
        flatten(
            audit
            | {
                "cost": None,
                "data": None,
                **{key: dict(enumerate(audit[key])) for key in ("concepts", "classes")},
            }
        )
        for audit in (found, other)
    )
    assert first.keys() == second.keys()
    for key, value in first.items():
        assert second[key] == pytest.approx(value, abs=tolerance), key


def test_training_stores_the_verdict_and_the_audit_repeats_its_scores(trained, expected):
    stored = trained.metrics()["test"]
    assert stored["verdict"]["sentence"] == expected["verdict"]["sentence"]
    for key, value in stored.items():
        if key != "verdict":
            assert expected[key] == pytest.approx(value, abs=1e-6)
    # Six concept vectors for ten digits: the audit shows why concepts alone must look bad.
    assert expected["concept_classifier"]["accuracy"] == pytest.approx(0.6, abs=0.01)
    assert expected["baselines"]["task_accuracy"] == pytest.approx(0.1, abs=0.01)


def test_batch_size_changes_nothing(folder, expected):
    assert_same_up_to_rounding(evaluate(folder.path, batch_size=7), expected)


@pytest.mark.slow
def test_two_ranks_change_nothing(folder, expected):
    python_on_ranks(2, "-m", "conceptry", "evaluate", folder.path)
    (found,) = stored_audits(folder)
    assert_same_up_to_rounding(found.model_dump(mode="json"), expected)


def test_the_command_prints_the_audit_and_keeps_splits_apart(folder, expected):
    before = folder.metrics_file.read_bytes()
    text = " ".join(CliRunner().invoke(app, ["evaluate", str(folder.path)]).stdout.split())
    for part in (
        "95% interval",
        "by expected effect",
        "CLUB",
        "closed_loop",
        "FLOPs",
        expected["verdict"]["sentence"],
    ):
        assert part in text
    printed = json.loads(
        CliRunner().invoke(app, ["evaluate", str(folder.path), "--split", "val", "--json"]).stdout
    )
    assert printed["task_accuracy"] == folder.metrics()["val"]["task_accuracy"]
    assert json.loads((folder.path / "audits/val.json").read_text()) == printed
    assert json.loads((folder.path / "audits/test.json").read_text())["samples"] == expected["samples"]
    assert folder.metrics_file.read_bytes() == before


def reordered_digits(out, *, inverted=False, splits=("train", "val", "test"), **changes):
    """The same digits with concepts and classes in reverse order."""
    source = read_digits()
    samples = [
        replace(
            sample,
            label=9 - sample.label,
            concepts=sample.concepts[::-1].copy(),
            image=sample.image ^ (255 * inverted),
        )
        for sample in source.samples
        if sample.split in splits
    ]
    reverse = {"concepts": source.concepts[::-1], "classes": source.classes[::-1], "samples": samples}
    write_shards(replace(source, **reverse | changes), out, workers=1, progress=False)
    return str(out)


def test_other_data_is_matched_by_name_and_kept_apart(folder, expected, tmp_path):
    assert_same_up_to_rounding(
        evaluate(folder.path, data=reordered_digits(tmp_path / "same")), expected, 0.003
    )
    shifted = evaluate(
        folder.path, data=reordered_digits(tmp_path / "shifted", inverted=True, splits=["test"])
    )
    assert shifted["task_accuracy"] < expected["task_accuracy"] - 0.3
    assert shifted["concept_classifier"]["accuracy"] == pytest.approx(0.6, abs=0.1)
    assert len(stored_audits(folder)) == 2
    assert not (folder.path / "audits/test.json").exists()


def test_other_data_with_other_names_is_refused(folder, tmp_path):
    data = reordered_digits(tmp_path / "data", splits=["test"], classes=[*"987654321", "zero"])
    with pytest.raises(UserError, match="has the class 'zero', which the model lacks"):
        evaluate(folder.path, data=data)
    with pytest.raises(UserError, match="has no split 'tset'"):
        evaluate(folder.path, "tset")


def test_a_folder_that_cannot_be_written_is_no_failure(folder, expected, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("conceptry"), "propagate", True)
    (folder.path / "audits").touch()  # permissions would not stop root
    assert evaluate(folder.path)["task_accuracy"] == expected["task_accuracy"]
    assert "The audit was not kept" in caplog.text


def test_a_stored_audit_goes_stale_with_its_weights(folder, digits):
    evaluate(folder.path)
    assert len(stored_audits(folder)) == 1
    best_step = folder.metrics()["best_step"]
    assert run("digits-crbm", digits, folder.path, {"train.epochs": 12}).metrics()["best_step"] > best_step
    assert stored_audits(folder) == []
    (folder.path / "audits/test.json").write_text('{"format_version": 99}')
    for action in (lambda: stored_audits(folder), lambda: evaluate(folder.path)):
        with pytest.raises(UserError, match="Upgrade conceptry"):
            action()


def test_an_audit_of_an_earlier_version_is_computed_again_with_its_subgroups(folder):
    current = evaluate(folder.path, "val", extras=evaluation.Extras(by=["label"]))
    assert (current["chose_weights"], folder.metrics()["val"]["chose_weights"]) == (True, True)
    assert not folder.metrics()["test"]["chose_weights"]
    outdated = current | {"format_version": 3, "subgroups": {"label": {"groups": [], "worst": "7"}}}
    (folder.path / "audits/val.json").write_text(json.dumps(outdated))
    printed = " ".join(
        CliRunner().invoke(app, ["evaluate", str(folder.path), "--split", "val"]).stdout.split()
    )
    assert "val, which chose the weights" in printed
    (stored,) = stored_audits(folder)
    assert stored.model_dump(mode="json") | {"cost": None} == current | {"cost": None}


def test_tensorboard_gets_curves_examples_and_embeddings(trained):
    events = EventAccumulator(str(trained.tensorboard)).Reload()
    curve = events.Scalars("val_accuracy_by_percent_corrected/uncertainty_singly")
    scores = trained.metrics()["val"]
    assert [point.step for point in curve] == [0, 20, 40, 60, 80, 100]
    assert (curve[0].value, curve[-1].value) == pytest.approx(
        (scores["task_accuracy"], scores["true_concepts"])
    )
    assert {"val_examples/right_1", "val_examples/wrong_1"} < set(events.Tags()["images"])
    for name, width in (("val_concepts", 5), ("val_side_channel", 16)):
        (place,) = trained.tensorboard.glob(f"*/{name}")
        vectors, labels = (
            (place / file).read_text().splitlines() for file in ("tensors.tsv", "metadata.tsv")
        )
        assert (len(vectors), len(vectors[0].split("\t"))) == (scores["samples"], width)
        right = [len(set(line.split("\t"))) == 1 for line in labels[1:]]
        assert sum(right) / len(right) == pytest.approx(scores["task_accuracy"])
        assert (place / "sprite.png").exists()


def test_tensorboard_extras_can_be_switched_off_and_change_no_result(trained, digits, tmp_path):
    plain = run("digits-crbm", digits, tmp_path, {"train.epochs": 4, "train.tensorboard_extras": False})
    assert EventAccumulator(str(plain.tensorboard)).Reload().Tags()["images"] == []
    assert plain.metrics_file.read_bytes() == trained.metrics_file.read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_bounded_on_100_000_samples():
    output = python("-m", "tests.trainer.evaluation.large_audit", 100_000, 16, 20, 1000)
    found = json.loads(output.stdout)
    assert found["samples"] == 100_000
    assert found["peak_megabytes"] < 200  # the side channel alone is 400
