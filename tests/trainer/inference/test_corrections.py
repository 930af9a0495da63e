"""Corrections by `--set` and from a file, the range of a grade, and contributions that wait to be read."""

import csv
import json
import pickle
import shutil
from dataclasses import asdict, replace
from unittest.mock import patch

import numpy as np
import pytest
from typer.testing import CliRunner

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.cli.main import app
from conceptry.trainer.evaluation.contributions import Explainer
from conceptry.trainer.runs.weights import MODEL_VERSION, read_tensors, write_tensors
from tests.running import run

NAMES = ["a.png", "b.png", "c.png"]


@pytest.fixture(scope="module")
def study(worded, tmp_path_factory):
    """A run with a binary, a graded and two categorical concepts. The ink is predicted far below
    its scale, which runs from 0 to 3."""
    folder, shards, samples = tmp_path_factory.mktemp("study"), ShardSet(worded), []
    for name in shards.splits:
        split = shards.split(name)
        for at in range(40):
            values = np.float32([*np.where(split.known[at], split.concepts[at], np.nan), at % 4])
            image = np.asarray(split.image(at))
            samples.append(conceptry.Sample(f"{name}{at}", image, at % 2, values, name))
    concepts = [*shards.manifest.concepts, conceptry.Concept(name="ink", group="ink", kind="graded")]
    source = conceptry.Source("study", concepts, ["no", "yes"], samples)
    conceptry.write_shards(source, folder / "shards", workers=1, progress=False)
    keys = {"train.max_steps": 4, "train.batch_size": 8, "train.tensorboard_extras": False}
    trained = run("digits-cbm", folder / "shards", folder / "run", keys | {"train.threshold": 0.2})
    weights, record = read_tensors(trained.model_file, MODEL_VERSION)
    weights["model.concept_layer.bias"][-1] = -20
    write_tensors(trained.model_file, weights, record, MODEL_VERSION)
    (folder / "images").mkdir()
    for at, name in enumerate(NAMES):
        shards.split("test").image(at).save(folder / "images" / name)
    return folder


@pytest.fixture(scope="module")
def model(study):
    return conceptry.load(study / "run")


def command(study, *words):
    words = ["predict", study / "run", study / "images", *words]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def table_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_each_image_gets_its_own_corrections_by_every_route(study, model, tmp_path):
    (file := tmp_path / "corrections.csv").write_text(
        "image,concept,value\nimages/a.png,ink,2\nimages/a.png,third,b\nimages/a.png,label,yes\n"
        "c.png,loop,0\nc.png,ink,unknown\nelsewhere.png,loop,1\n"
    )
    shared = {"loop": 1, "third::a": 1}
    settings = [{"loop": 1, "ink": 2, "third": "b"}, shared, {"loop": 0, "third::a": 1}]
    expected = [
        model.predict(study / "images" / name, own) for name, own in zip(NAMES, settings, strict=True)
    ]
    words = ["--corrections", file, "--set", "loop=1", "--set", "third::a=1"]
    command(study, *words, "--out", tmp_path / "p.csv")
    for alone, together, printed, row in zip(
        expected,
        model.predict_all(study / "images", shared, corrections=file),
        json.loads(command(study, *words, "--json"))["predictions"],
        table_of(tmp_path / "p.csv"),
        strict=True,
    ):
        assert together.probabilities == pytest.approx(alone.probabilities, abs=1e-6)
        assert printed["probabilities"] == together.probabilities
        assert float(row["confidence"]) == pytest.approx(alone.confidence, abs=1e-5)
        for field in ("intervened", "contribution"):
            own = [getattr(concept, field) for concept in alone.concepts]
            assert [concept[field] for concept in printed["concepts"]] == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("z.png,loop,1", "corrects none of these images: it names z.png"),
        ("a.png,ink,99", "ink"),
        ("a.png,lop,1", "Did you mean 'loop'"),
    ],
)
def test_a_file_that_cannot_be_applied_is_refused(study, model, tmp_path, row, message):
    (file := tmp_path / "corrections.csv").write_text(f"image,concept,value\n{row}\n")
    with pytest.raises(conceptry.UserError, match=message):
        list(model.predict_all(study / "images", corrections=file))


def test_the_table_never_replaces_the_corrections(study, tmp_path):
    (file := tmp_path / "corrections.csv").write_text(text := "image,concept,value\na.png,loop,1\n")
    with pytest.raises(conceptry.UserError):
        command(study, "--corrections", file, "--out", file, "--overwrite")
    assert file.read_text() == text


@pytest.mark.parametrize("grade", [99, -1, "3.01", "nan"])
def test_a_grade_outside_its_levels_is_refused(study, model, grade):
    with pytest.raises(conceptry.UserError, match=f"give a grade from 0 to 3, not {grade}"):
        model.predict(study / "images/a.png", {"ink": grade})


def test_shown_grades_stay_in_their_range(study, model, tmp_path):
    ink = model.predict(study / "images/a.png").concepts[-1]
    assert (ink.value, ink.predicted) == (0, 0)
    ink = model.predict(study / "images/a.png", {"ink": 1.5}).concepts[-1]
    assert (ink.value, ink.predicted) == (pytest.approx(1.5), 0)
    command(study, "--out", tmp_path / "p.csv")
    assert {float(row["ink"]) for row in table_of(tmp_path / "p.csv")} == {0}


def test_a_run_that_stored_no_levels_takes_them_from_its_shards(study, tmp_path):
    file = shutil.copytree(study / "run", tmp_path / "run") / "model.safetensors"
    weights, record = read_tensors(file, MODEL_VERSION)
    assert record["blueprint"]["task"]["concepts"][-1].pop("levels") == [0, 1, 2, 3]
    write_tensors(file, weights, record, MODEL_VERSION)
    with pytest.raises(conceptry.UserError, match="from 0 to 3"):
        conceptry.load(file.parent).predict(study / "images/a.png", {"ink": 4})
    assert conceptry.load(file).predict(study / "images/a.png", {"ink": 4}).concepts[-1].intervened


def test_contributions_are_computed_once_and_only_when_read(study, model):
    with patch.object(Explainer, "__call__", autospec=True, side_effect=Explainer.__call__) as explain:
        answer = model.predict(study / "images/a.png", {"size": "low"})
        assert (answer.categorical[1].value, answer.concepts[4].value, explain.call_count) == ("low", 1, 0)
        parts = sum(concept.contribution for concept in answer.concepts)
        assert parts + answer.side_channel_contribution + answer.base_value == pytest.approx(answer.logit)
        assert explain.call_count == 1
    other = min(set(model.classes) - {answer.label})
    assert answer.logit == pytest.approx(
        np.log(answer.confidence / answer.probabilities[other]) / 2, abs=1e-4
    )
    assert answer.categorical[0].contribution == pytest.approx(
        sum(c.contribution for c in answer.concepts[:3])
    )


def test_a_prediction_is_still_plain_data(study, model):
    answer = model.predict(study / "images/a.png")
    stored = pickle.dumps(answer)
    assert b"torch" not in stored
    assert pickle.loads(stored) == answer == replace(answer)
    assert (
        json.loads(json.dumps(asdict(answer)))["concepts"][0]["contribution"]
        == answer.concepts[0].contribution
    )


def test_the_terminal_shows_a_sum_that_adds_up_and_the_threshold(study, model):
    answer, printed = model.predict(study / "images/a.png"), command(study).split("\n\n")[0]
    assert f"above its threshold of {'20.0%' if answer.label == 'yes' else '80.0%'}" in printed
    lines = command(study).partition("The side channel's share")[0].splitlines()[3:]
    *parts, total = (float(line.split()[-1]) for line in lines if line.strip()[-1:].isdigit())
    assert (len(parts), sum(parts)) == (6, pytest.approx(total, abs=0.03))
