import resource

import numpy as np
import pytest
import torch

from conceptry.trainer.evaluation import encoded as encoding
from conceptry.trainer.evaluation.corrections import Corrector, sample_limit
from conceptry.trainer.evaluation.leakage import club, cross_correlation
from conceptry.trainer.evaluation.reference import Reference, concept_bound
from conceptry.trainer.evaluation.scores import own_reference
from conceptry.trainer.metrics.statistics import halves
from conceptry.trainer.parts.annotations import Annotations
from conceptry.utils.errors import UserError
from tests.trainer.evaluation.constructed import Hierarchy, audit, leakage, linear, make_task, split_of


def binary_concepts(count=1000, concepts=3):
    torch.manual_seed(0)
    truth = (torch.rand(count, concepts) < 0.5).float()
    return truth, truth[:, 0].long()


def leakage_of(truth, label, side, kinds=None, known=None):
    return leakage(make_task(truth, label, 2, kinds), split_of(truth, label, side, known=known))


def test_leakage_is_the_same_at_any_scale():
    truth, label = binary_concepts()
    side = truth + 0.5 * torch.randn_like(truth)
    plain = leakage_of(truth, label, side)
    assert plain["club"] > 1
    for scale in (1000, 0.001):
        scaled = leakage_of(truth, label, scale * side)
        for measure in ("club", "probe_auroc", "cross_correlation"):
            assert scaled[measure] == pytest.approx(plain[measure], rel=0.01)


def test_wide_noise_is_not_mistaken_for_leakage():
    """There are more dimensions than samples, so a critic scored on its own data would find plenty."""
    truth, label = binary_concepts(400)
    found = leakage_of(truth, label, torch.randn(400, 600))
    assert found["club"] == pytest.approx(0, abs=0.3)
    assert found["probe_auroc"] == pytest.approx(0.5, abs=0.07)


def test_the_probe_finds_what_correlation_misses():
    truth, label = binary_concepts()
    found = leakage_of(truth, label, truth * torch.randn_like(truth).sign())
    assert found["cross_correlation"] < 0.05
    assert found["probe_auroc"] > 0.99
    assert found["club"] > 1


def test_club_of_correlated_gaussians_is_near_its_known_value():
    torch.manual_seed(0)
    side, correlation = torch.randn(6000, 1), 0.8
    truth = 100 + 20 * (correlation * side + (1 - correlation**2) ** 0.5 * torch.randn(6000, 1))
    known = torch.rand(6000, 1) < 0.7
    found = leakage_of(truth, torch.zeros(6000, dtype=torch.long), side, ["continuous"], known)
    scored = known[:, 0] & ~halves(6000, None)
    best = np.corrcoef(side[scored, 0], truth[scored, 0])[0, 1] ** 2
    assert found["club"] == pytest.approx(correlation**2 / (1 - correlation**2), rel=0.15)
    assert found["probe_r2"] == pytest.approx(best, abs=0.015)
    assert found["probe_auroc"] is None
    assert found["shuffled"]["club"] == pytest.approx(0, abs=0.02)


def test_club_equals_its_definition_over_all_pairs():
    truth, _ = binary_concepts(60)
    logits, known = (torch.randn(60, 3) + truth).double(), torch.rand(60, 3) < 0.7
    expected = 0
    for index in range(3):
        rows = known[:, index]
        pairs = torch.distributions.Bernoulli(logits=logits[rows, index, None]).log_prob(
            truth[rows, index].double()
        )
        expected += pairs.diagonal().mean() - pairs.mean()
    assert club(logits, truth * known, known) == pytest.approx(float(expected))


def test_cross_correlation_matches_numpy_on_the_known_rows():
    truth, _ = binary_concepts(200)
    truth[:, 2] = 0.3
    side, known = torch.randn(200, 3) + truth, torch.rand(200, 3) < 0.7
    side[:, 2] = 0
    found = cross_correlation(side, truth * known, known)
    for concept, dimension in np.ndindex(2, 2):
        rows = known[:, concept]
        expected = np.corrcoef(truth[rows, concept], side[rows, dimension])[0, 1]
        assert found[concept, dimension] == pytest.approx(expected, abs=1e-5)
    assert found[2].isnan().all()
    assert found[:, 2].isnan().all()


def curves_when(truth, logits, weights, **options):
    """The label is the first concept."""
    label, known = truth[:, 0].long(), options.pop("known", None)
    on_concepts = torch.stack([-weights, weights], dim=1)
    network = linear(
        make_task(truth, label, 2, **options), on_concepts, bias=torch.tensor([0.5, -0.5]) * weights[0]
    )
    return audit(network, split_of(truth, label, logits=logits, known=known))["curves"]


def test_each_policy_takes_its_own_order():
    """The concept that matters is wrong in every sample, and the second least certain."""
    truth, _ = binary_concepts(concepts=4)
    logits = (2 * truth - 1) * torch.tensor([-1, 0.1, 5, 5])
    curves = curves_when(truth, logits, torch.tensor([5.0, 0, 0, 0]))["singly"]
    assert curves["shares"] == [0, 0.25, 0.5, 0.75, 1]
    assert curves["expected_effect"] == [0, 1, 1, 1, 1]
    assert curves["uncertainty"] == [0, 0, 1, 1, 1]
    assert curves["random"] == pytest.approx(curves["shares"], abs=0.05)


def test_a_group_is_corrected_whole():
    truth, _ = binary_concepts(concepts=4)
    logits = (2 * truth - 1) * torch.tensor([-5, 1, 1, 0.01])
    curves = curves_when(truth, logits, torch.tensor([5.0, 0, 0, 0]), groups=["a", "a", "a", "b"])
    assert curves["by_group"]["shares"] == [0, 0.5, 1]
    assert curves["by_group"]["uncertainty"] == [0, 1, 1]
    assert curves["singly"]["uncertainty"] == [0, 0, 0, 0, 1]


def test_an_unknown_concept_is_never_corrected_and_wastes_no_turn():
    truth, _ = binary_concepts(concepts=2)
    known = torch.stack([torch.arange(1000) % 2 == 0, torch.zeros(1000, dtype=torch.bool)], dim=1)
    curves = curves_when(
        truth, (2 * truth - 1) * torch.tensor([-5, 0.1]), torch.tensor([5.0, 0]), known=known
    )
    assert curves["singly"]["uncertainty"] == curves["singly"]["random"] == [0, 0.5, 0.5]


def test_more_concepts_get_fewer_samples():
    assert [sample_limit(count) for count in (5, 50, 112, 312)] == [2000, 2000, 892, 500]


def annotations(truth, label):
    return Annotations(truth, torch.ones_like(truth, dtype=torch.bool), label)


def test_the_concept_classifier_is_not_fooled_by_concept_vectors_that_are_all_different():
    truth, label = binary_concepts(3000, 30)
    for labels, expected in ((label, 1), (torch.randint(2, (3000,)), 0.5)):
        samples = annotations(truth, labels)
        found = Reference(make_task(truth, labels, 2), samples.take(slice(2000)), "train").accuracy(
            samples.take(slice(2000, None))
        )
        assert found == pytest.approx(expected, abs=0.05)


def test_the_gain_is_that_of_correcting_one_concept_where_it_is_known():
    truth, label = binary_concepts()
    known = torch.ones(1000, 3, dtype=torch.bool)
    known[600:, 0] = False
    weights = torch.tensor([[0.0, 10], [0, 0], [0, 0]])
    network = linear(make_task(truth, label, 2), weights, bias=torch.tensor([5.0, 0]))
    found = audit(network, split_of(truth, label, logits=12 - 24 * truth, known=known))
    assert [concept["gain"] for concept in found["concepts"]] == pytest.approx([0.6, 0, 0])


def test_the_work_on_effects_grows_no_faster_than_the_concepts():
    work = []
    for count in (112, 1120):
        truth, label = binary_concepts(1000, count)
        network, rows = linear(make_task(truth, label, 2), torch.randn(count, 2)), []
        network.model.head.register_forward_hook(lambda _, inputs, out, rows=rows: rows.append(len(out)))
        encoded = split_of(truth, label)
        drawn = encoded.take(torch.arange(sample_limit(count)))
        with torch.no_grad():
            effects = Corrector(network, drawn, own_reference(network.config.task, encoded)).effects()
        assert effects.expected.shape == (len(drawn), count)
        assert (effects.causal > 0).all()
        work.append(sum(rows) * count)
    assert work[1] < 10 * work[0]


def test_the_bound_is_the_commonest_label_of_each_vector():
    truth = torch.tensor([[0, 1], [0, 1], [0, 1], [1, 0], [1, 0], [0, 0]]).float()
    samples = annotations(truth, torch.tensor([2, 0, 2, 1, 0, 1]))
    assert concept_bound(samples, np.ones(6)) == 4 / 6
    assert concept_bound(samples, np.array([1, 5, 1, 1, 1, 1])) == 7 / 10
    samples.known[1, 0] = False
    assert concept_bound(samples, np.ones(6)) == 5 / 6


def test_arrays_in_temporary_files_give_the_same_audit(monkeypatch):
    data = Hierarchy(300)
    network, encoded = linear(data.task, data.by_family), split_of(data.truth, data.label)
    expected = audit(network, encoded) | {"cost": None}
    monkeypatch.setattr(encoding, "IN_MEMORY_BYTES", 0)
    assert audit(network, encoded) | {"cost": None} == expected


def test_a_temporary_file_that_cannot_fit_is_refused():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (encoding.IN_MEMORY_BYTES, limits[1]))
    try:
        with pytest.raises(UserError, match="Set TMPDIR"):
            encoding.allocate((encoding.IN_MEMORY_BYTES,))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_models_own_order_never_asks_twice(monkeypatch):
    """It always wants the last concept most, and the first, which is the label, least."""
    truth, label = binary_concepts(concepts=4)
    weights = torch.tensor([[0.0, 10], [0, 0], [0, 0], [0, 0]])
    network, asked = linear(make_task(truth, label, 2), weights, bias=torch.tensor([5.0, 0])), []

    def priorities(encoding, done):
        asked.append(done.mask[0].tolist())
        return torch.arange(4.0).expand(len(done.mask), 4)

    monkeypatch.setattr(network.model, "correction_priorities", priorities)
    curves = audit(network, split_of(truth, label, logits=12 - 24 * truth))["curves"]["singly"]
    assert curves["learned"] == [0, 0, 0, 0, 1]
    assert asked == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 1]]
