"""External tests: other shards, which lack some of a model's concepts and name others differently."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.trainer.cli.main import app
from conceptry.utils.errors import UserError
from tests.running import run
from tests.shards.data import write

RENAMES = {"ill": "finding", "other": "No Finding", "clear": "No Finding", "Their Name": None}


@pytest.fixture(scope="module")
def trained(screened, tmp_path_factory):
    return run("digits-cbm", screened, tmp_path_factory.mktemp("run"), {"train.epochs": 2})


def elsewhere(folder, names):
    """The test split, with three classes, and with the first concepts alone, reversed and under `names`."""
    source = read_digits()
    samples = [
        replace(
            sample,
            label=2 if sample.label == 8 else sample.label % 2,
            concepts=sample.concepts[: len(names)][::-1],
        )
        for sample in source.samples
        if sample.split == "test"
    ]
    concepts = [Concept(name=name, group=name) for name in reversed(names)]
    write(replace(source, concepts=concepts, classes=["clear", "other", "ill"], samples=samples), folder)
    return folder


@pytest.fixture(scope="module")
def external(trained, tmp_path_factory):
    """Its shards, the model's concepts, and what makes the names agree."""
    ours = [concept.name for concept in trained.network().config.task.concepts]
    folder = elsewhere(
        tmp_path_factory.mktemp("data") / "theirs", ["Their Name", ours[1].upper().replace("_", " ")]
    )
    return folder, ours, RENAMES | {"Their Name": ours[0]}


def test_what_both_sets_have_scores_as_at_home_and_the_rest_is_unknown(trained, external):
    folder, ours, renames = external
    home, away = (
        conceptry.evaluate(trained.path),
        conceptry.evaluate(trained.path, data=folder, rename=renames),
    )
    for name in ("task_auroc", "task_auprc", "sensitivity", "specificity", "threshold"):
        assert away[name] == pytest.approx(home[name])
    aurocs = [concept["auroc"] for concept in home["concepts"][:2]]
    assert [concept["auroc"] for concept in away["concepts"][:2]] == pytest.approx(aurocs)
    assert away["concept_auroc"] == pytest.approx(sum(aurocs) / 2)
    assert {(concept["known"], concept["auroc"]) for concept in away["concepts"][2:]} == {(0, None)}
    assert (away["data"]["lacking_concepts"], away["data"]["renamed"]) == (ours[2:], renames)


def test_the_command_says_what_is_lacking_and_what_could_be_renamed(trained, external):
    folder, ours, _ = external
    options = [f"--rename={theirs}={name}" for theirs, name in RENAMES.items() if name]
    said = CliRunner().invoke(app, ["evaluate", str(trained.path), "--data", str(folder), *options]).stdout
    assert f"lack {len(ours) - 1} of the model's concepts" in said
    assert "--rename THEIRS=OURS: Their Name." in said
    assert "The positive class is 'Finding'" in said


def test_a_set_with_labels_alone_gets_the_tasks_scores_and_no_others(trained, tmp_path):
    renames = {theirs: name for theirs, name in RENAMES.items() if name}
    audit = conceptry.evaluate(trained.path, data=elsewhere(tmp_path / "theirs", []), rename=renames)
    assert audit["sensitivity"] == trained.metrics()["test"]["sensitivity"]
    assert (audit["concept_auroc"], audit["concept_accuracy"]) == (None, None)
    json.dumps(audit, allow_nan=False)


def test_a_name_that_fits_nothing_is_refused_with_the_remedy(trained, external):
    folder, ours, renames = external
    for given, message in [
        ({}, "has the class 'clear', which the model lacks.* --rename 'clear=NAME'"),
        ({"Finding": "ill"}, "no concept or class 'Finding'. The name in those shards comes first"),
        (renames | {"ill": "Findings"}, "no class 'Findings'. Did you mean 'Finding'"),
        (renames | {"Their Name": "Finding"}, "the model has no concept 'Finding'"),
        (renames | {ours[1]: ours[0]}, "another concept is renamed"),
    ]:
        with pytest.raises(UserError, match=message):
            conceptry.evaluate(trained.path, data=folder, rename=given)
    with pytest.raises(UserError, match="for other shards than the run's own"):
        conceptry.evaluate(trained.path, rename={"Finding": "No Finding"})
