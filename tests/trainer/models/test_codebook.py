"""The codebook model against an enumeration of all concept vectors in float64."""

from itertools import product

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Encoding, Intervention, Step
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.fitted_head import FittedHead
from conceptry.trainer.parts.task import Task
from tests.running import run
from tests.trainer.evaluation.constructed import WIDTH, network_of, one_hot

NAMES = ["a", "b", "c::x", "c::y", "c::z"]
VECTORS = torch.tensor([[a, b, *np.eye(3)[c]] for a, b, c in product(range(2), range(2), range(3))])
COUNTS = torch.tensor([40, 20, 0, 10, 5, 0, 0, 9, 1, 0, 1, 14])


def fitted(concepts, label, names, kinds=None, known=None, **keys):
    known = torch.ones_like(concepts, dtype=torch.bool) if known is None else known
    task = Task(
        concepts=[
            Concept(name=name, group=name.partition("::")[0], kind=kind)
            for name, kind in zip(names, kinds or ["binary"] * len(names), strict=True)
        ],
        classes=list(map(str, range(int(label.max()) + 1))),
        concept_mean=concepts.mean(0).tolist(),
        concept_std=concepts.std(0).tolist(),
        class_counts=label.bincount().tolist(),
        categorical=["c"] * ("c::x" in names),
    )
    training = Annotations(concepts * known, known, label)
    model = network_of(task, name="codebook", **({"residual_size": 2} | keys)).model
    model.fit_annotations(training, Criterion(task))
    return model.requires_grad_(False), task


@pytest.fixture(scope="module")
def small():
    entries = torch.arange(12).repeat_interleave(COUNTS)
    return fitted(VECTORS[entries].float(), (entries + (torch.arange(100) % 9 == 0)) % 3, NAMES)


def posterior(logits):
    """(N, 12) over the book's vectors and (N, 12) over the independent ones, by Bayes' rule."""

    def independent(a, b, c):
        pairs = VECTORS[:, :2] * torch.stack([a, b], -1)[..., None, :]
        pairs = pairs + (1 - VECTORS[:, :2]) * (1 - torch.stack([a, b], -1))[..., None, :]
        return pairs.prod(-1) * (c @ VECTORS[:, 2:].T)

    logits, shares = logits.double(), COUNTS / 100.0
    rates, outside = shares.double() @ VECTORS, (2 + 0.5) / 101
    shares = COUNTS * (COUNTS >= 5) / 98.0  # two vectors belong to one sample each
    unconditioned = independent(logits[:, 0].sigmoid(), logits[:, 1].sigmoid(), logits[:, 2:].softmax(1))
    return unconditioned * (1 - outside) * shares / independent(
        rates[0], rates[1], rates[2:]
    ), unconditioned * outside


def agree(mask, values):
    return ((values[:, None] == VECTORS) | ~mask[:, None]).all(2)


@pytest.mark.parametrize("columns", [[], [0], [2, 3, 4], [0, 1, 2, 3, 4]])
def test_a_correction_conditions_the_distribution_over_vectors(small, columns):
    model, _ = small
    torch.manual_seed(0)
    logits, side, values = 2 * torch.randn(24, 5), torch.randn(24, 2), VECTORS.repeat(2, 1).float()
    mask = torch.isin(torch.arange(5), torch.tensor(columns)).expand(24, 5)
    inside, outside = (shares * agree(mask, values) for shares in posterior(logits))
    total = (inside + outside).sum(1, keepdim=True)
    output = model.predict(Encoding(logits, side), Intervention(mask, values))
    torch.testing.assert_close(
        output.concepts.double(), (inside + outside) @ VECTORS / total, rtol=0, atol=1e-3
    )
    weights = inside.scatter_add(1, outside.argmax(1, keepdim=True), outside.sum(1, keepdim=True)) / total
    labels = (model.fitted_head(VECTORS.float()) + model.offset(side)[:, None]).double().softmax(2)
    expected = (weights[:, :, None] * labels).sum(1)
    torch.testing.assert_close(output.label_logits.double().softmax(1), expected, rtol=0, atol=1e-3)
    if not columns:
        torch.testing.assert_close(model.concept_values(logits), output.concepts)


def test_the_vector_loss_is_that_of_the_known_cells_even_outside_the_book(small):
    model, task = small
    torch.manual_seed(0)
    values, known = VECTORS.repeat(3, 1).float(), (torch.rand(36, 3) < 0.7)[:, [0, 1, 2, 2, 2]]
    batch = Batch(5 * torch.randn(36, WIDTH), values * known, known, torch.arange(36) % 3, torch.arange(36))
    weights = sum(posterior(model.encode(batch.inputs).concept_logits))
    expected = -((weights * agree(known, values)).sum(1) / weights.sum(1)).log().mean()
    assert float(model(batch, Step(Criterion(task)))["vector"]) == pytest.approx(float(expected), rel=1e-5)
    assert model.in_book(batch.concepts, known).equal((agree(known, values) & (COUNTS >= 5)).any(1))


def test_grades_are_whole_and_a_corrected_one_moves_the_others():
    label = torch.arange(90) % 3
    concepts = torch.stack([label + 1, 3 * label, label + torch.linspace(0, 1, 90)], 1)
    model, _ = fitted(concepts, label, "ghm", ["graded", "graded", "continuous"], residual_size=0)
    assert sorted(model.concepts.to_data(model.book)[:, :2].round().tolist()) == [[1, 0], [2, 3], [3, 6]]
    encoding, mask = Encoding(torch.zeros(3, 3), torch.zeros(3, 0)), torch.tensor([[True, False, False]] * 3)
    output = model.predict(encoding, Intervention(mask, concepts[:3]))
    torch.testing.assert_close(output.concepts[:, :2], concepts[:3, :2], rtol=0, atol=0.05)
    assert output.concepts[:, 2].tolist() == pytest.approx([float(concepts[:, 2].mean())] * 3)


def test_where_every_vector_is_new_the_model_is_a_hard_bottleneck():
    torch.manual_seed(0)
    concepts, others = (torch.rand(2, 300, 30) < 0.5).float()
    model, _ = fitted(
        concepts, concepts[:, 0].long(), list(map(str, range(30))), residual_size=0, book_size=50
    )
    assert not model.in_book(others, others > -1).any()
    output = model.predict(Encoding(6 * others - 3, others[:, :0]))
    assert output.label_logits.argmax(1).equal(others[:, 0].long())
    assert (output.concepts - (6 * others - 3).sigmoid()).abs().mean() < 1e-3


def test_gaps_are_filled_from_the_same_class():
    torch.manual_seed(0)
    classes, label = (torch.rand(4, 40) < 0.5).float(), torch.randint(4, (200,))
    model, _ = fitted(classes[label], label, list(map(str, range(40))), known=torch.rand(200, 40) < 0.5)
    assert sorted(model.book.tolist()) == sorted(classes.tolist())


def test_the_class_branch_cannot_say_what_the_concepts_do():
    label = torch.arange(120) % 6
    model, _ = fitted(one_hot(label // 2, 3), label, "abd", residual_size=0, lambda_class=1)
    side = model.encode(30 * torch.randn(50, WIDTH)).side
    assert side.abs().max() > 1
    torch.testing.assert_close(side.unflatten(1, (3, 2)).sum(2), torch.zeros(50, 3), rtol=0, atol=1e-4)


@pytest.mark.parametrize("class_weights", [None, {0: 1.0, 1: 5.0, 2: 0.5}])
def test_the_head_is_a_logistic_regression_on_the_labelled_samples(small, class_weights):
    torch.manual_seed(0)
    concepts = VECTORS[torch.randint(12, (400,))].float()
    label = (concepts @ torch.randn(5, 3) + torch.randn(400, 3)).argmax(1)
    task = small[1].model_copy(update={"class_counts": label[:300].bincount().tolist()})
    head, given = FittedHead(task, 0.1), label.where(torch.arange(400) < 300, -1)
    weights = class_weights and torch.tensor(list(class_weights.values()))
    head.fit(small[0].concepts, Annotations(concepts, concepts > -1, given), weights)
    expected = LogisticRegression(
        C=1 / (2 * head.penalty), class_weight=class_weights, tol=1e-10, max_iter=5000
    )
    expected.fit(concepts[:300].double(), label[:300])
    assert head(concepts).softmax(1).numpy() == pytest.approx(expected.predict_proba(concepts), abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 0.1])
@pytest.mark.parametrize("preset", ["digits-codebook", "digits-eecbm-sealed"])
def test_a_trained_model_is_accurate_and_obeys_even_with_few_annotated_samples(
    digits, tmp_path, preset, share
):
    keys = {"data.concept_share": share, "train.epochs": 12, "train.validate_every": 12}
    scores = run(preset, digits, tmp_path, keys | {"train.tensorboard_extras": False}).metrics()["val"]
    assert scores["task_accuracy"] > 0.95  # the true concepts alone allow 0.6
    assert scores["verdict"]["kind"] == "uses"
