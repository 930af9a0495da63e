"""`train.threshold`: chosen on validation data for the kept weights, and behind every predicted class."""

import csv
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn.functional import pad

from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.trainer.evaluation.encoded import EncodedSplit
from conceptry.trainer.evaluation.evaluate import Extras, evaluate
from conceptry.trainer.inference.predictor import Predictor
from conceptry.trainer.parts.contract import Encoding, Intervention, Output
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.training.threshold import choose_threshold
from conceptry.utils.errors import Interrupted, UserError
from tests.running import ROOT, assert_identical_runs, job, run, run_on_ranks
from tests.shards.data import write

BRIEF = {"train.epochs": 3}


@pytest.fixture(scope="module")
def trained(screened, tmp_path_factory):
    return run("digits-cbm", screened, tmp_path_factory.mktemp("run"), BRIEF)


def sample_rows(folder, split, path):
    audit = evaluate(folder.path, split, extras=Extras(samples=path))
    with path.open() as file:
        rows = list(csv.DictReader(file))
    truth = np.array([row["label"] == "Finding" for row in rows])
    return audit, rows, truth, np.array([float(row["probability of Finding"]) for row in rows])


def test_by_default_a_rare_finding_is_found_at_the_best_threshold_of_validation(trained, tmp_path):
    scores = trained.metrics()
    threshold = trained.network().config.threshold
    assert scores["val"]["threshold"] == scores["test"]["threshold"] == threshold
    assert scores["test"]["positive_class"] == "Finding"
    _, _, truth, chances = sample_rows(trained, "val", tmp_path / "val.csv")
    alarms, hits, _ = metrics.roc_curve(truth, chances)
    assert scores["val"]["balanced_accuracy"] == pytest.approx((1 + (hits - alarms).max()) / 2)
    assert chances.max() < 0.5  # so the likeliest class is never the finding
    assert min(scores["test"]["sensitivity"], scores["test"]["specificity"]) > 0.5


def test_scores_corrections_and_predictions_all_follow_it(trained, screened, tmp_path):
    audit, rows, truth, chances = sample_rows(trained, "test", tmp_path / "test.csv")
    found = chances > audit["threshold"]
    assert [row["predicted"] == "Finding" for row in rows] == found.tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        np.where(found, chances, 1 - chances), abs=1e-5
    )
    assert audit["sensitivity"] == trained.metrics()["test"]["sensitivity"] == found[truth].mean()
    assert audit["task_auprc"] == pytest.approx(metrics.average_precision_score(truth, chances), abs=1e-3)
    curve = audit.curves.singly["random"]
    assert (curve[0], curve[-1]) == pytest.approx((audit["task_accuracy"], audit["true_concepts"]))
    split = ShardSet(screened).split("test")
    answers = Predictor(trained.path).predict_all([split.image(at) for at in range(40)])
    assert [answer.label for answer in answers] == [row["predicted"] for row in rows[:40]]


def test_true_concepts_give_the_right_class_under_a_threshold_far_from_a_half(trained):
    """A head that is sure of any finding, beside predictions that are never sure."""
    network = trained.network()
    count, random = len(network.config.task.concepts), np.random.RandomState(0)
    truth = torch.tensor(random.rand(400, count) < 0.2).float()
    label = (truth.sum(1) == 0).long()
    logits = truth + torch.tensor(random.randn(400, count)).float()
    validation = EncodedSplit(logits, torch.empty(400, 0), truth, torch.ones_like(truth).bool(), label)

    def predict(encoding, intervention=None):
        concepts = network.model.activations(encoding.concept_logits, intervention)
        return Output(pad(4 * concepts.sum(1, keepdim=True) - 2, (0, 1)), concepts)

    network.predict = predict
    choose_threshold(network, "balanced", validation)
    encoding = Encoding(logits, validation.side)
    corrected = predict(encoding, Intervention(validation.known, truth)).label_logits
    assert network.config.threshold > 0.99
    assert (network.decide(corrected) != label).float().mean() > 0.5
    assert network.decide(corrected, validation.known).equal(label)
    ends = network.thresholds(torch.tensor([[False], [True]]).expand(2, count))
    assert ends.tolist() == pytest.approx([network.config.threshold, 0.5])


def test_no_code_takes_the_likeliest_class_by_itself():
    likeliest = re.compile(r"label_logits(\.\w+\([^()]*\))*\.(argmax|max|topk)\(")
    files = [file for file in (ROOT / "trainer").rglob("*.py") if file.name != "network.py"]
    assert [file.name for file in files if likeliest.search(file.read_text())] == []


def test_it_is_the_same_on_two_ranks_and_after_an_interruption(trained, screened, tmp_path):
    run_on_ranks(2, [job("digits-cbm", screened, tmp_path / "ranks", BRIEF)])
    alone, shared = trained.metrics()["test"], RunFolder(tmp_path / "ranks").metrics()["test"]
    for name in ("threshold", "corrected_threshold", "sensitivity", "specificity", "task_auprc"):
        assert shared[name] == pytest.approx(alone[name], abs=1e-4)
    stop, thresholds = threading.Event(), []

    def interrupt(_, scores):
        thresholds.extend([scores["threshold"], scores["corrected_threshold"]])
        stop.set()

    with pytest.raises(Interrupted):
        run("digits-cbm", screened, tmp_path / "broken", BRIEF, stop=stop, on_validation=interrupt)
    unfinished = RunFolder(tmp_path / "broken").network().config
    assert [unfinished.threshold, unfinished.corrected_threshold] == thresholds
    assert unfinished.threshold != 0.5
    assert_identical_runs(run("digits-cbm", screened, tmp_path / "broken", BRIEF).path, trained.path)


def test_a_target_is_met_by_the_calibrated_weights_of_the_named_class(screened, tmp_path):
    keys = {"train.threshold": "sensitivity:0.9", "train.positive_class": "no finding", "train.epochs": 1}
    val = run("digits-codebook", screened, tmp_path, keys).metrics()["val"]
    assert val["positive_class"] == "No Finding"
    assert 0.9 <= val["sensitivity"] < 1


@pytest.mark.parametrize(("given", "used"), [(0.02, 0.02), (None, 0.5)])
def test_a_number_or_null_is_kept(screened, tmp_path, given, used):
    folder = run("digits-cbm", screened, tmp_path, {"train.threshold": given, "train.max_steps": 2})
    assert (folder.network().config.threshold, folder.metrics()["test"]["threshold"]) == (given, used)


def test_what_cannot_be_chosen_is_refused_before_training(digits, screened, tmp_path):
    for key, value in (("threshold", 0.5), ("threshold", "balanced"), ("positive_class", 0)):
        with pytest.raises(UserError, match="for two classes, and the data has 10"):
            run("digits-cbm", digits, tmp_path / "run", {f"train.{key}": value})
    with pytest.raises(UserError, match="Give 'Finding' or 'No Finding'"):
        run("digits-cbm", screened, tmp_path / "run", {"train.positive_class": "ill"})
    source = read_digits()
    samples = [replace(row, label=int(row.label == 8 and row.split != "val")) for row in source.samples[::5]]
    write(replace(source, classes=["0", "1"], samples=samples), tmp_path / "data")
    with pytest.raises(UserError, match="validation split has no sample of the class '1'"):
        run("digits-cbm", tmp_path / "data", tmp_path / "run", {"train.threshold": "balanced"})


def test_a_run_on_ordered_classes_can_be_chosen_by_kappa(tmp_path):
    source = read_digits()
    write(replace(source, samples=source.samples[::4], ordinal=True), tmp_path / "data")
    folder = run("digits-cbm", tmp_path / "data", tmp_path / "run", BRIEF | {"train.monitor": "task_kappa"})
    assert folder.network().config.task.ordered
    audit = evaluate(folder.path)
    true, predicted, counts = np.array(
        [
            (int(row.name), int(name), count)
            for row in audit.classes
            for name, count in row.predicted_as.items()
        ]
    ).T
    kappa = metrics.cohen_kappa_score(
        true, predicted, labels=range(10), weights="quadratic", sample_weight=counts
    )
    test = folder.metrics()["test"]
    assert test["task_kappa"] == pytest.approx(kappa)
    assert test["task_mae"] == pytest.approx(
        metrics.mean_absolute_error(true, predicted, sample_weight=counts)
    )
    assert test["threshold"] is test["sensitivity"] is None


def test_with_gaps_the_second_threshold_holds_once_as_many_concepts_are_set_as_were_known(trained):
    network = trained.network()
    count = len(network.config.task.concepts)
    task = network.config.task.model_copy(update={"known_share": 2 / count})
    network.config = network.config.model_copy(update={"task": task}).with_threshold(0.9, 0.1)
    masks = torch.arange(count) < torch.tensor([[0], [1], [2], [count]])
    assert network.thresholds(masks).tolist() == pytest.approx([0.9, 0.5, 0.1, 0.1], abs=1e-6)
