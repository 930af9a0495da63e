"""The Bayes control, above all where concepts repeat each other."""

import pytest
import torch
from sklearn.naive_bayes import BernoulliNB, GaussianNB

from conceptry.trainer.evaluation import bayes
from conceptry.trainer.evaluation.bayes import BayesControl, Evidence
from tests.trainer.evaluation.constructed import Hierarchy, audit, linear, make_task, split_of


def evidence_of(truth, label, classes, kinds=None):
    return Evidence(make_task(truth, label, classes, kinds), split_of(truth, label).annotations)


def test_independent_concepts_give_the_evidence_of_scikit_learns_naive_bayes(monkeypatch):
    monkeypatch.setattr(bayes, "SMOOTHING", 1e-12)
    torch.manual_seed(0)
    label = torch.randint(3, (600,))
    bits = (torch.rand(600, 2) < torch.tensor([[0.2, 0.7], [0.5, 0.4], [0.9, 0.1]])[label]).float()
    truth = torch.cat([bits, (40 + label + (1 + label) * torch.randn(600))[:, None]], 1)
    mask = torch.tensor([False, True, True]).expand(600, 3)
    found = evidence_of(truth, label, 3, ["binary", "binary", "continuous"])(truth, mask)
    expected = sum(
        model.fit(truth[:, [column]].double(), label).predict_log_proba(truth[:, [column]].double())
        for column, model in (
            (1, BernoulliNB(alpha=1e-10, fit_prior=False)),
            (2, GaussianNB(priors=[1 / 3] * 3)),
        )
    )
    torch.testing.assert_close(found.log_softmax(1), torch.tensor(expected).log_softmax(1), rtol=0, atol=1e-4)


def test_counting_corrects_a_model_that_ignores_its_concepts():
    data = Hierarchy()
    network = linear(data.task, 0 * data.by_family, data.by_member)
    curves = audit(network, split_of(data.truth, data.label, data.member))["curves"]["singly"]
    assert set(curves["random"]) == {curves["bayes_control"][0]}
    assert curves["bayes_control"] == sorted(curves["bayes_control"])
    assert (curves["random"][0], curves["bayes_control"][-1]) == (pytest.approx(0.2, abs=0.03), 1)


def copies(count=2000):
    """Twelve nearly equal readings of a finding that is right about 70% of the labels."""
    torch.manual_seed(0)
    label = torch.randint(2, (count,))
    finding = label.bool() ^ (torch.rand(count) < 0.3)
    return (finding[:, None] ^ (torch.rand(count, 12) < 0.01)).float(), label


def test_twelve_copies_count_as_one():
    truth, label = copies()
    evidence, first = evidence_of(truth, label, 2), (torch.arange(12) == 0).expand(2000, 12)
    alone, together = (evidence(truth, mask).diff().abs().mean() for mask in (first, first | True))
    assert float(together) == pytest.approx(float(alone), rel=0.1)


def test_the_control_does_not_fall_as_copies_are_corrected():
    truth, label = copies()
    side = 3.3 * (3.3 * (label[:, None] - 0.5) + torch.randn(2000, 1))
    network = linear(make_task(truth, label, 2), torch.zeros(12, 2), torch.tensor([[0.0, 1]]))
    control = audit(network, split_of(truth, label, side))["curves"]["singly"]["bayes_control"]
    assert control[0] == pytest.approx(0.95, abs=0.01)
    assert min(control) > control[0] - 0.005


def test_the_control_holds_on_910_phrases():
    """The phrases and the model read the same features, which vary most along a few directions."""
    torch.manual_seed(0)
    label, means = torch.arange(3500) % 50, 0.45 * torch.randn(50, 64)
    features = means[label] + torch.randn(3500, 64)
    truth = (features / torch.arange(1, 65) ** 0.7) @ torch.randn(64, 910)
    logits = (features @ means.T - means.square().sum(1) / 2)[3000:]
    samples, task = split_of(truth, label).annotations, make_task(truth, label, 50, ["continuous"] * 910)
    evidence, scored = Evidence(task, samples.take(slice(3000))), samples.take(slice(3000, None))
    masks = [torch.rand(500, 910) < share for share in (0, 0.1, 0.5, 1)]
    curve = list(
        map(BayesControl(task, evidence, scored, logits, lambda rows: rows.argmax(1)).accuracy, masks)
    )
    evidence.overlap.zero_()
    naive = ((logits + evidence(scored.concepts, masks[-1])).argmax(1) == scored.label).double().mean()
    assert naive < curve[0] - 0.2
    assert min(curve) > curve[0] - 0.015


def test_without_a_training_split_it_never_counts_the_sample_that_it_scores():
    torch.manual_seed(0)
    truth, label = (torch.rand(200, 300) < 0.5).float(), torch.randint(2, (200,))
    scored, task = split_of(truth, label).annotations, make_task(truth, label, 2)
    control = BayesControl(task, None, scored, torch.zeros(200, 2), lambda rows: rows.argmax(1))
    assert control.accuracy(scored.known) < 0.6
