"""No score includes an image that the model, or the run that it started from, trained on."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.evaluation.terminal import print_scores
from conceptry.trainer.inference.export import export
from conceptry.trainer.runs.image_record import FILE_NAME
from conceptry.trainer.runs.migrations.images import dealt_fold
from conceptry.trainer.runs.splits import in_fold
from conceptry.utils.errors import UserError
from tests.running import run
from tests.shards.data import write

BRIEF = {"train.batch_size": 8, "train.max_steps": 2}


def source(**splits):
    """Noise images, by their numbers in each split."""
    samples = [
        conceptry.Sample(
            f"{split}-{at}",
            np.random.default_rng(number).integers(256, size=(8, 8), dtype=np.uint8),
            number % 2,
            np.float32([number % 2]),
            split,
        )
        for split, numbers in splits.items()
        for at, number in enumerate(numbers)
    ]
    return conceptry.Source("noise", [Concept(name="a", group="a")], ["x", "y"], samples)


def shards(folder, **splits):
    return write(source(**splits), folder).location


def counts(scores):
    return scores["samples"], scores["left_out"]


@pytest.fixture
def first(tmp_path):
    data = shards(tmp_path / "first-data", train=range(20), val=range(20, 26), test=range(26, 36))
    return run("digits-cbm", data, tmp_path / "first", BRIEF)


@pytest.fixture
def redrawn(tmp_path):
    """Four of its test images and two of its validation images trained `first`."""
    return shards(
        tmp_path / "redrawn", train=range(26, 50), val=range(18, 24), test=[0, 1, 2, 3, *range(50, 56)]
    )


def test_copies_across_given_splits_are_left_out_and_counted(tmp_path, capsys):
    data = shards(tmp_path / "data", train=range(20), val=range(19, 26), test=[0, 1, 1, *range(26, 36)])
    trained = run("digits-cbm", data, tmp_path / "run", BRIEF)
    metrics, audit = trained.metrics(), evaluate(trained.path)
    assert (counts(metrics["val"]), counts(metrics["test"])) == ((6, 1), (10, 3))
    assert (audit.samples, audit.left_out, audit.data.seen_in_training) == (10, 3, 3)
    assert audit["task_loss"] == pytest.approx(metrics["test"]["task_loss"])
    print_scores(audit, "test")
    assert "3 of 13 images are left out" in capsys.readouterr().out
    assert counts(evaluate(trained.path, "train").model_dump()) == (20, 0)


def test_what_earlier_runs_trained_on_is_left_out_even_once_they_are_gone(first, redrawn, tmp_path):
    shutil.rmtree(tmp_path / "first-data")
    second = run("digits-cbm", redrawn, tmp_path / "second", BRIEF | {"train.init_from": str(first.path)})
    assert (counts(second.metrics()["val"]), counts(second.metrics()["test"])) == ((4, 2), (6, 4))
    shutil.rmtree(first.path)
    longer = BRIEF | {"train.init_from": str(first.path), "train.max_steps": 3}
    assert counts(run("digits-cbm", redrawn, second.path, longer).metrics()["test"]) == (6, 4)
    third = run("digits-cbm", redrawn, tmp_path / "third", BRIEF | {"train.init_from": str(second.path)})
    assert counts(third.metrics()["test"]) == counts(evaluate(third.path).model_dump()) == (6, 4)


def test_other_data_is_scored_without_them_under_any_splits_name(first, redrawn, tmp_path):
    assert counts(evaluate(first.path, data=redrawn).model_dump()) == (6, 4)
    other = shards(tmp_path / "other", train=range(15, 25))
    assert counts(evaluate(first.path, "train", other).model_dump()) == (5, 5)
    with pytest.raises(UserError, match="All 5 images of the test split"):
        evaluate(first.path, data=shards(tmp_path / "seen", test=range(5)))


@pytest.mark.slow
def test_an_export_holds_no_digests_yet_its_maker_scores_it_like_the_run(
    first, redrawn, tmp_path, monkeypatch
):
    export(first.path, tmp_path / "export")
    assert not (tmp_path / "export" / FILE_NAME).exists()
    assert counts(evaluate(tmp_path / "export", data=redrawn).model_dump()) == (6, 4)
    monkeypatch.setenv("CONCEPTRY_CACHE", str(tmp_path / "a colleague's"))
    audit = evaluate(tmp_path / "export", data=redrawn)
    assert (audit.training_images_known, audit.data.seen_in_training) == (False, None)


def test_a_run_with_no_record_is_compared_by_its_shards_unless_they_were_replaced(first, redrawn, tmp_path):
    (first.path / FILE_NAME).unlink()
    assert counts(evaluate(first.path, data=redrawn).model_dump()) == (6, 4)
    shutil.rmtree(tmp_path / "first-data")
    assert "may include some" in evaluate(first.path, data=redrawn).overlap_sentence
    shutil.copytree(redrawn, tmp_path / "first-data")
    with pytest.raises(UserError, match="have been replaced"):
        run("digits-cbm", redrawn, tmp_path / "second", BRIEF | {"train.init_from": str(first.path)})


@pytest.mark.parametrize("grouped", [False, True])
def test_folds_keep_identical_images_together(tmp_path, grouped):
    twice = source(train=[*range(40), *range(40)], val=range(38, 50))
    if grouped:
        samples = [
            replace(sample, columns={"group": str(at // 2)}) for at, sample in enumerate(twice.samples)
        ]
        twice = replace(twice, samples=samples)
    stored, held = write(twice, tmp_path / "data"), []

    def overlap(fold):
        return np.intersect1d(*(fold.split(name).records["digest"] for name in ("train", "val"))).size

    assert overlap(dealt_fold(stored, "1/4"))
    for number in range(1, 5):
        fold = in_fold(stored, f"{number}/4")
        train, val = fold.split("train"), fold.split("val")
        assert not overlap(fold)
        assert not grouped or set(train.columns["group"]).isdisjoint(val.columns["group"])
        assert abs(len(val) - 23) <= 5
        held += val.names
    assert sorted(held) == sorted(sample.name for sample in twice.samples)
