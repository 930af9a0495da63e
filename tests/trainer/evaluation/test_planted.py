"""The verdict on planted models, whatever the labels are like."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from conceptry.trainer.cli.main import app
from tests.running import run
from tests.trainer.evaluation.constructed import linear, make_task, score, split_of
from tests.trainer.evaluation.planted import CONDITIONS, MODELS, table_row, verdict

MANUAL = Path(__file__).parents[3] / "docs" / "audit.md"


@pytest.mark.parametrize("condition", CONDITIONS)
def test_every_verdict_is_right_and_in_the_manual(condition):
    row = table_row(condition)
    assert re.findall(r"`(\w+)`", row) == list(MODELS.values())
    assert row in MANUAL.read_text(encoding="utf-8")


@pytest.mark.parametrize("model", MODELS)
def test_class_balance_moves_no_verdict_and_few_samples_give_no_wrong_one(model):
    even, skewed, few = (verdict(model, sizes=sizes) for sizes in [(2000, 2000), (3920, 80), (196, 4)])
    assert even.kind == skewed.kind == MODELS[model]
    assert skewed.kept == pytest.approx(even.kept, abs=0.1)
    assert few.kind in (MODELS[model], "undecided")


def both_findings(noise, rate=0.225, count=4000, on_side=0.0, bias=-9.0):
    """The label is c0 AND c1, and the inputs know only the concepts. The side channel is a second look."""
    torch.manual_seed(0)
    truth = (torch.rand(count, 4) < rate).float()
    label = (truth[:, 0] * truth[:, 1]).long()
    seen, side = (truth + noise * torch.randn(count, 4) for _ in range(2))
    logits = (seen - 0.5) / noise**2 + torch.tensor(rate).logit()
    weights = torch.tensor([[0.0, 6], [0, 6], [0, 0], [0, 0]])
    network = linear(make_task(truth, label, 2), weights, on_side * weights, torch.tensor([0, bias]))
    return score(network, split_of(truth, label, side, logits))


@pytest.mark.parametrize("noise", [0.2, 0.4, 0.6])
def test_an_idle_side_channel_is_no_bypass_at_five_per_cent_positives(noise):
    found = both_findings(noise)["verdict"]
    assert (found["kind"], found["kept"]) == ("uses", 0)


def test_a_threshold_near_the_rare_class_does_not_make_a_faint_side_channel_a_bypass():
    result = both_findings(0.2, on_side=0.15, bias=-12.5)
    assert result["wrong_concepts"] > 0.5
    assert result["verdict"]["kind"] == "uses"


def test_a_crbm_trained_on_inputs_that_know_only_the_concepts_uses_them(tmp_path):
    generator = np.random.RandomState(0)
    truth = (generator.rand(6000, 4) < 0.225).astype(int)
    np.save(tmp_path / "x.npy", (truth + 0.2 * generator.randn(6000, 4)) @ generator.randn(4, 32))
    table = np.column_stack([truth[:, :2].prod(1), np.resize(["train"] * 3 + ["val", "test"], 6000), truth])
    np.savetxt(tmp_path / "t.csv", table, "%s", ",", header="label,split,c0,c1,c2,c3", comments="")
    words = ["shard", "table", tmp_path / "t.csv", "--features", tmp_path / "x.npy", "--out", tmp_path / "s"]
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    settings = {"train.tensorboard_extras": False}
    found = run("digits-crbm", tmp_path / "s", tmp_path / "run", settings).metrics()["test"]["verdict"]
    assert found["kind"] == "uses", found


def test_a_good_ranker_with_a_poor_threshold_is_judged_and_told():
    result = both_findings(0.5, bias=-20.0)
    assert (result["sensitivity"], result["task_auroc"]) == (0, pytest.approx(0.9, abs=0.03))
    found = result["verdict"]
    assert (found["kind"], found["poor_threshold"], found["beats_majority"]) == ("uses", True, False)
    assert found["sentence"].endswith("Try train.threshold=balanced.")
    assert both_findings(0.6, on_side=10, bias=-1000.0)["verdict"]["kind"] == "bypasses"
    assert both_findings(0.2)["verdict"]["caveat"] is None


def test_a_model_that_does_not_beat_the_commonest_class_is_told_so():
    """Four grades, as of knees: it knows a little, and scores just under the majority."""
    torch.manual_seed(0)
    label = torch.multinomial(torch.tensor([0.39, 0.21, 0.25, 0.15]), 2000, replacement=True)
    truth = torch.eye(4)[label]
    logits = 0.42 * truth + torch.randn(2000, 4)
    result = score(linear(make_task(truth, label, 4), torch.eye(4)), split_of(truth, label, logits=logits))
    assert 0.33 < result["task_accuracy"] < result["baselines"]["task_accuracy"]
    assert (result["verdict"]["kind"], result["verdict"]["beats_majority"]) == ("uses", False)
    assert "does not beat always answering the commonest class" in result["verdict"]["sentence"]
