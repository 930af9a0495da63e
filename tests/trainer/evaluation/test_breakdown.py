"""What applied papers report, against scikit-learn on the rows that `--samples` writes."""

import csv
import json

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013
from sklearn import metrics
from typer.testing import CliRunner

import conceptry
from conceptry.trainer.cli.main import app
from conceptry.trainer.evaluation.breakdown import check_samples
from conceptry.trainer.evaluation.corruption import salt_and_pepper
from conceptry.trainer.evaluation.evaluate import Extras, evaluate
from conceptry.trainer.metrics.concepts import ConceptColumn
from conceptry.trainer.report.page import write_report
from conceptry.utils.errors import UserError
from tests.running import run
from tests.trainer.report.making import page_text, read_table

SHORT = {"train.epochs": 3, "train.tensorboard_extras": False}


@pytest.fixture(scope="module")
def trained(worded, tmp_path_factory):
    return run(
        "digits-codebook", worded, tmp_path_factory.mktemp("run"), SHORT | {"train.monitor": "attribute_f1"}
    )


@pytest.fixture(scope="module")
def evaluated(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("out") / "samples.csv"
    words = ["--by", "Third", "--by", "group", "--samples", str(path), "--corrupt", "0.5", "--corrupt", "0"]
    result = CliRunner().invoke(
        app, ["evaluate", str(trained.path), *words, "--json"], catch_exceptions=False
    )
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return json.loads(result.stdout), {name: np.array([row[name] for row in rows]) for name in rows[0]}


def test_label_scores(evaluated):
    audit, table = evaluated
    true, said, names = table["label"], table["predicted"], [row["name"] for row in audit["classes"]]
    assert 0.3 < audit["task_accuracy"] == table["right"].astype(int).mean() < 1
    assert audit["balanced_accuracy"] == approx(metrics.balanced_accuracy_score(true, said))
    probabilities = np.stack([table[f"probability of {name}"].astype(float) for name in names], 1)
    assert audit["top5_accuracy"] == approx(metrics.top_k_accuracy_score(true, probabilities, k=5))
    matrix = [[row["predicted_as"].get(name, 0) for name in names] for row in audit["classes"]]
    assert matrix == metrics.confusion_matrix(true, said, labels=names).tolist()
    expected = metrics.precision_recall_fscore_support(true, said, labels=names, zero_division=np.nan)
    for key, values in zip(("precision", "recall", "f1", "samples"), expected, strict=True):
        assert np.array([row[key] for row in audit["classes"]], float) == approx(values, nan_ok=True)
    assert audit["true_concepts"] == (table["predicted with true_concepts"] == true).mean()


def test_attribute_f1_is_the_mean_macro_f1_of_words_and_of_yes_or_no(evaluated, trained):
    audit, table = evaluated
    expected = {}
    for name in ("third", "loop", "size"):
        known = table[f"true {name}"] != ""
        true, said = table[f"true {name}"][known], table[name][known]
        if name == "loop":
            true, said = true.astype(float), said.astype(float).round()
        expected[name] = metrics.f1_score(true, said, average="macro")
    assert {concept["name"]: concept["macro_f1"] for concept in audit["concepts"]} == approx(expected)
    assert audit["attribute_f1"] == approx(np.mean(list(expected.values())))
    assert trained.metrics()["test"]["attribute_f1"] == audit["attribute_f1"]


def test_always_answering_the_majority_has_its_known_macro_f1():
    truth = (np.arange(100) < 80).astype(float)
    column = ConceptColumn("binary", truth, truth, truth, truth >= 0)
    assert column.trivial().macro_f1() == approx(0.8 / 1.8)


def test_subgroups(evaluated):
    audit, table = evaluated
    for column, cells in (("Third", table["true third"]), ("group", table["group"])):
        found = audit["subgroups"][column]
        assert sum(group["samples"] for group in found["groups"]) == audit["samples"]
        for group in found["groups"]:
            right = table["right"][cells == group["value"].replace("(unknown)", "")].astype(int)
            assert group["task_accuracy"] == right.mean()
            assert group["interval"][0] <= right.mean() <= group["interval"][1]
        ranked = {group["value"]: group["balanced_accuracy"] for group in found["groups"] if group["ranked"]}
        assert len(ranked) == {"Third": 3, "group": 0}[column]
        assert found["worst"] == min(ranked, key=ranked.get, default=None)


def test_no_noise_gives_the_plain_curve_and_much_lowers_it(evaluated):
    curves, corrupted = evaluated[0]["curves"]["singly"], evaluated[0]["corrupted"]
    assert corrupted["0"]["singly"]["random"] == curves["random"]
    assert corrupted["0.5"]["singly"]["random"][0] < curves["random"][0] - 0.1


def test_a_plain_cbm_with_every_concept_corrected_ignores_the_noise(digits, tmp_path):
    audit = evaluate(run("digits-cbm", digits, tmp_path, SHORT).path, extras=Extras(corrupt=[0.1, 0.5]))
    assert {curves.singly["random"][-1] for curves in audit.corrupted.values()} == {audit["true_concepts"]}


def test_salt_and_pepper_draws_with_replacement():
    noisy = salt_and_pepper(torch.full((3, 100, 100), 7, dtype=torch.uint8), 0.5, seed=0)
    black = 1 - np.exp(-0.25)
    shares = [float((noisy == value).float().mean()) for value in (0, 255)]
    assert shares == approx([black, black * (1 - black)], abs=0.005)


def test_what_was_asked_once_stays_in_the_report(evaluated, trained):
    printed = CliRunner().invoke(app, ["evaluate", str(trained.path), "--by", "loop", "--impurity"]).stdout
    assert all(
        words in printed
        for words in ("The worst group by balanced accuracy is", "Bayes control", "(NIS)", "training")
    )
    report = write_report([trained.path])
    assert {row["Column"] for row in read_table(report, "subgroups")} == {"Third", "loop"}
    patient = evaluated[0]["subgroups"]["group"]["groups"][-1]
    assert patient["individuals"] == 1
    assert patient["value"] in page_text(report.examples)
    assert patient["value"] not in page_text(report.page)
    assert (report.page.parent / "figures" / "corruption.pdf").exists()


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"by": ["thrid"]}, "no such column or concept. Did you mean 'third'"),
        ({"corrupt": [5]}, "from 0 to 1"),
        ({"corrupt": [float("nan")]}, "from 0 to 1"),
    ],
)
def test_a_bad_request_is_refused(trained, extras, message):
    with pytest.raises(UserError, match=message):
        evaluate(trained.path, extras=Extras(**extras))


def test_samples_never_overwrite_a_file_that_is_no_table(trained):
    with pytest.raises(UserError, match=r"\.csv file"):
        evaluate(trained.path, extras=Extras(samples=trained.model_file))


def test_samples_replace_their_own_table_and_no_other(trained, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("image,label,a")
    with pytest.raises(UserError, match="--overwrite"):
        conceptry.evaluate(trained.path, samples=path)
    assert path.read_text() == "image,label,a"
    conceptry.evaluate(trained.path, samples=path, overwrite=True)
    assert path.read_text().startswith("image,label,predicted")
    assert check_samples(path).is_ours(path.name)
