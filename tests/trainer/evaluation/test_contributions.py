"""Contributions add up for every model, equal their definitions, and find what was planted."""

import math
from itertools import combinations

import pytest
import torch
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.evaluation.contributions import Explainer
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Encoding, Intervention, Step
from conceptry.trainer.parts.criterion import Criterion
from tests.trainer.evaluation.constructed import make_task, network_of
from tests.trainer.models.test_contract import KINDS, VARIANTS, Case

CAUSAL = [3, 8, 17]


def centred(logits, label):
    return float(logits[0, label].double() - logits.double().mean())


def rows_of(encoding):
    return [Encoding(*parts) for parts in zip(*(part.split(1) for part in encoding), strict=True)]


@torch.no_grad()
def explained(network, features):
    explainer = Explainer(network)
    rows = rows_of(network.encode(features))
    return [explainer(row, None, int(network.predict(row).label_logits.argmax())) for row in rows]


def trained(model, features, truth, label, steps=100, **keys):
    task = make_task(truth, label, int(label.max()) + 1)
    config = network_of(task, **load_config(f"digits-{model}").model.model_dump() | keys).config
    width = features.shape[1]
    inputs = config.features.model_copy(update={"width": width, "mean": [0.0] * width, "std": [1.0] * width})
    network = Network(config.model_copy(update={"features": inputs}))
    model, known, step = network.model, torch.ones_like(truth, dtype=torch.bool), Step(Criterion(task))
    model.fit_annotations(Annotations(truth, known, label), step.criterion)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randint(len(label), (steps, 64)):
        terms = model(Batch(features[rows], truth[rows], known[rows], label[rows], rows), step)
        optimizer.zero_grad()
        sum(model.loss_weights.get(name, 0) * term for name, term in terms.items()).backward()
        optimizer.step()
    return network.eval()


@pytest.mark.parametrize("variant", VARIANTS)
def test_they_add_up_to_the_centred_logit(variant):
    case = Case(variant, KINDS["mixed"])
    network = case.network.eval().requires_grad_(False)
    encoding = network.encode(case.batch.inputs[:1])
    for intervention in (None, Intervention(torch.tensor([[1, 1, 0, 0]]).bool(), case.batch.concepts[1:2])):
        logits, parts = network.predict(encoding, intervention).label_logits, Explainer(network)
        concepts, side_channel, base = parts(encoding, intervention, 1)
        assert float(concepts.sum()) + side_channel + base == pytest.approx(centred(logits, 1), abs=1e-4)
        if mixture := network.model.head_mixture(encoding, intervention):
            answers = (mixture.activations[0] @ mixture.slopes.T + mixture.offsets).softmax(1)
            assert torch.allclose(mixture.weights @ answers, logits.softmax(1), atol=1e-4)


@pytest.mark.parametrize("model", ["cbm", "logitcbm"])
@torch.no_grad()
def test_with_a_linear_head_each_is_the_fall_when_its_concept_is_set_to_its_mean(model):
    case = Case(model, KINDS["mixed"])
    network, means = case.network.eval(), torch.tensor([case.task.concept_mean])
    encoding = network.encode(case.batch.inputs[:1])
    whole = centred(network.predict(encoding).label_logits, 0)
    alone = (Intervention(mask[None], means) for mask in torch.eye(4, dtype=torch.bool))
    falls = [whole - centred(network.predict(encoding, setting).label_logits, 0) for setting in alone]
    parts = Explainer(network)(encoding, None, 0)
    assert parts.concepts.tolist() == pytest.approx(falls, abs=1e-5)
    assert parts.side_share == 0


@torch.no_grad()
def test_with_a_deep_head_they_are_near_the_shapley_values_of_all_subsets():
    torch.manual_seed(0)
    truth, count = torch.rand(200, 6).round(), 6
    network = network_of(make_task(truth, torch.arange(200) % 3, 3), name="cbm", head_layers=3)
    for weight in network.model.head.parameters():
        weight *= 5
    network.model.head[0].weight[:, 5] = 0
    encoding = Encoding(4 * torch.randn(1, count), torch.zeros(1, 0))
    parts = Explainer(network)(encoding, None, 0).concepts
    head, values = network.model.head.double(), encoding.concept_logits.double().sigmoid()

    def worth(members):
        kept = torch.tensor([column in members for column in range(count)])
        return centred(head(values.where(kept, truth.double().mean(0))), 0)

    exact = torch.tensor(
        [
            sum(
                (worth({*others, column}) - worth(others)) / count / math.comb(count - 1, size)
                for size in range(count)
                for others in combinations(set(range(count)) - {column}, size)
            )
            for column in range(count)
        ]
    )
    alone = torch.tensor([worth({column}) - worth(()) for column in range(count)])
    assert (parts - exact).abs().max() < 0.03 * exact.abs().max()
    assert (alone - exact).abs().max() > 0.1 * exact.abs().max()  # the effects do not simply add up
    assert parts[5] == pytest.approx(0, abs=1e-5)


def near_even_chest(findings=12):
    """A codebook model for which findings 0 and 1 speak for disease, and an image whose finding 0 is in
    doubt. The other findings are rare, surely absent, and not read by the head."""
    torch.manual_seed(0)
    truth = (torch.rand(3000, findings) < 0.1).float()
    label = truth[:, :2].amax(1).long()
    network = network_of(task := make_task(truth, label, 2), name="codebook", residual_size=0)
    network.model.fit_annotations(Annotations(truth, truth >= 0, label), Criterion(task))
    head = network.model.fitted_head
    head.weight[:, 2:] = 0
    network.model.answers.copy_(head(network.model.book).softmax(1))
    return network, Encoding(torch.tensor([[0.0] + [-8.0] * (findings - 1)]), torch.zeros(1, 0))


@torch.no_grad()
def test_the_codebook_model_explains_a_near_even_case_by_the_finding_in_doubt():
    network, encoding = near_even_chest()
    logits = network.predict(encoding).label_logits
    assert 0.4 < logits.softmax(1)[0, 1] < 0.6
    parts = Explainer(network)(encoding, None, 1)
    assert parts.concepts[0] > 0 > parts.concepts[1]
    assert not parts.concepts[2:].any()
    assert float(parts.concepts.sum()) + parts.base == pytest.approx(centred(logits, 1), abs=1e-5)


@torch.no_grad()
def test_the_codebook_model_explains_an_image_that_tells_nothing_by_the_base_rate_alone():
    network, encoding = near_even_chest(findings=3)
    task = network.config.task
    parts = Explainer(network)(
        encoding._replace(concept_logits=torch.tensor([task.concept_mean]).logit()), None, 1
    )
    assert parts.concepts.abs().max() < 0.02
    assert 2 * parts.base == pytest.approx(math.log(task.class_counts[1] / task.class_counts[0]), abs=0.05)


def test_a_mixtures_contributions_are_the_gradient_along_the_path_through_the_means():
    network, _ = near_even_chest()
    encoding = Encoding(torch.tensor([[0.2, -1.0] + [-3.0] * 10]), torch.zeros(1, 0))
    model, means = network.model.requires_grad_(False), torch.tensor([network.config.task.concept_mean])

    def from_means(mixture):
        weights, vectors, slopes, offsets = (part.double() for part in mixture)
        times = (
            ((torch.arange(1000.0).double() + 0.5) / 1000)[:, None, None].repeat(1, 1, 12).requires_grad_()
        )
        answers = weights @ ((means + times * (vectors - means)) @ slopes.T + offsets).softmax(2)
        return torch.autograd.grad(answers.log().diff().mean() / 2, times)[0].sum((0, 1))

    typical = model.typical_mixture(encoding._replace(concept_logits=means.logit()))
    expected = from_means(model.head_mixture(encoding, None)) - from_means(typical)
    assert Explainer(network)(encoding, None, 1).concepts.tolist() == pytest.approx(
        expected.tolist(), abs=1e-3
    )


def three_among_twenty():
    torch.manual_seed(0)
    truth = torch.rand(2000, 20).round()
    label = (truth[:, CAUSAL] @ torch.tensor([1.0, 2, 4])).long()
    return 2 * truth - 1 + 0.2 * torch.randn_like(truth), truth, label


def leading_three(parts):
    return sorted(parts.abs().topk(3).indices.tolist())


@pytest.mark.parametrize(
    ("model", "keys"), [("cbm", {}), ("crbm-sealed", {}), ("eecbm-sealed", {"lambda_e": 0}), ("codebook", {})]
)
def test_three_causal_concepts_among_twenty_contribute_most_to_each_answer(model, keys):
    features, truth, label = three_among_twenty()
    parts = explained(trained(model, features, truth, label, **keys), features[:20])
    assert [leading_three(part.concepts) for part in parts] == [CAUSAL] * 20


@pytest.mark.parametrize(("model", "inputs_of_a_concept"), [("crbm", 1), ("eecbm", 16)])
def test_three_concepts_planted_in_a_head_beside_a_side_channel_contribute_most(model, inputs_of_a_concept):
    """Trained without a seal, these two would not answer through their concepts."""
    features, truth, label = three_among_twenty()
    network = trained(model, features, truth, label, steps=0)
    network.model.head.weight.data.unflatten(1, (-1, inputs_of_a_concept))[:, CAUSAL] *= 10
    parts = torch.stack([part.concepts for part in explained(network, 10 * features[:20])])
    assert leading_three(parts.abs().mean(0)) == CAUSAL


@pytest.mark.parametrize(
    ("model", "keys", "hidden"),
    [
        ("ecbm", {"embedding_size": 16, "inference_steps": 10}, True),
        ("probcbm", {"samples": 4}, True),
        ("crbm-sealed", {}, False),
        ("codebook", {}, False),
    ],
)
def test_the_side_channels_share_agrees_with_swapping_it(model, keys, hidden):
    """A `hidden` label is in the features, and no concept tells of it."""
    torch.manual_seed(0)
    truth, label = torch.rand(1000, 4).round(), torch.randint(4, (1000,))
    label = label if hidden else (truth[:, 0] + 2 * truth[:, 1]).long()
    features = torch.cat([2 * truth - 1, 2 * functional.one_hot(label) - 0.5], 1)
    network = trained(model, features, truth, label, **keys)
    with torch.no_grad():
        logits, side = network.encode(features)
        own, swapped = (
            (network.predict(Encoding(logits, given)).label_logits.argmax(1) == label).float().mean()
            for given in (side, side.roll(1, 0))
        )
    share = sum(part.side_share for part in explained(network, features[:8])) / 8
    assert own > 0.9
    assert share == pytest.approx(float((own - swapped) / (own - 0.25)), abs=0.15)  # of the skill


@torch.no_grad()
def test_a_side_channel_that_a_correction_cuts_off_has_no_share():
    case = Case("ecbm", KINDS["binary"])
    network, correction = case.network.eval(), Intervention(torch.eye(4)[:1].bool(), torch.ones(1, 4))
    encoding = network.encode(case.batch.inputs[:1])
    assert Explainer(network)(encoding, correction, 0).side_channel == 0
