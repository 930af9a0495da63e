"""The baselines' mathematics, against float64 references that loop over samples and concepts."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.models.coopcbm import orthogonal_loss
from conceptry.trainer.network.registry import build_model, model_class
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Encoding, Intervention, Step
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.task import Task

B, K, M, WIDTH = 6, 3, 4, 5
CELLS = list(itertools.product(range(B), range(K)))
TASK = Task(
    concepts=[Concept(name=f"c{k}", group=f"c{k}") for k in range(K)],
    classes=[f"y{m}" for m in range(M)],
    concept_mean=[0.5] * K,
    concept_std=[0.5] * K,
    class_counts=[1] * M,
)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    known = torch.rand(B, K) < 0.8
    concepts = torch.rand(B, K).round().double() * known
    return Batch(torch.randn(B, WIDTH).double(), concepts, known, torch.arange(B) % M, torch.arange(B))


def build(name, **options):
    return build_model(model_class(name).Config(name=name, **options), TASK, WIDTH).double()


def losses(model, batch):
    """Leaves the generator where the model found it, so that a reference can repeat its draws."""
    with torch.random.fork_rng(devices=[]):
        return model(batch, Step(Criterion(TASK)))


def assert_terms(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


def concept_loss(probabilities, batch):
    chance = [probabilities[i][k] if batch.concepts[i, k] else 1 - probabilities[i][k] for i, k in CELLS]
    return -sum(p.log() for p, cell in zip(chance, CELLS, strict=True) if batch.known[cell]) / (B * K)


def label_loss(probabilities, batch):
    return -sum(probabilities[i][batch.label[i]].log() for i in range(B)) / B


def reached(model, term):
    """The top-level modules and parameters to which a term gives a gradient."""
    model.zero_grad()
    term.backward()
    return {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}


@pytest.mark.parametrize("hard", [False, True], ids=["fuzzy", "bool"])
def test_joint_cbm(batch, hard):
    model = build("cbm", mode="joint", hard=hard)
    concepts = model.concept_layer(batch.inputs).sigmoid()
    logits = model.head(concepts.round() if hard else concepts)
    terms = losses(model, batch)
    assert_terms(
        terms, {"concept": concept_loss(concepts, batch), "label": label_loss(logits.softmax(1), batch)}
    )
    assert_terms(tuple(model.predict(model.encode(batch.inputs))), (logits, concepts))
    assert reached(model, terms["label"]) == ({"head"} if hard else {"head", "concept_layer"})


def test_crbm_with_dropout_and_scaled_concepts(batch):
    model = build("crbm", residual_size=2, hidden_size=0, dropout=0.25, concept_scale=10)
    terms = losses(model, batch)
    kept = batch.inputs * torch.empty_like(batch.inputs).bernoulli_(0.75) / 0.75
    concepts = model.concept_layer(kept).sigmoid()
    truth = torch.where(batch.known, batch.concepts, concepts)
    classes = model.head(torch.cat([10 * truth, model.residual_layer(kept)], 1)).softmax(1)
    assert_terms(terms, {"concept": concept_loss(concepts, batch), "label": label_loss(classes, batch)})
    concepts = model.eval().concept_layer(batch.inputs).sigmoid()
    logits = model.head(torch.cat([10 * concepts, model.residual_layer(batch.inputs)], 1))
    assert_terms(tuple(model.predict(model.encode(batch.inputs))), (logits, concepts))


def test_the_black_box_probe_cannot_affect_the_label(batch):
    model = build("blackbox")
    batch.inputs.requires_grad_()
    assert reached(model, losses(model, batch)["concept"]) == {"probe"}
    assert batch.inputs.grad is None
    assert reached(model, losses(model, batch)["label"]) == {"head"}


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_cem(batch, rate):
    model = build("cem", embedding_size=2, intervention_rate=rate)
    terms = losses(model, batch)
    corrected = batch.known & (torch.rand(B, K, dtype=torch.float64) < rate)
    assert corrected.any() == (rate > 0)
    concepts, mixed = torch.empty(B, K).double(), torch.empty(B, K, 2).double()
    for i, k in CELLS:
        linear = model.embedding_layer(batch.inputs[i])[4 * k : 4 * k + 4]
        both = torch.maximum(linear, 0.01 * linear)
        concepts[i, k] = model.scorer(both).sigmoid()[0]
        weight = batch.concepts[i, k] if corrected[i, k] else concepts[i, k]
        mixed[i, k] = weight * both[:2] + (1 - weight) * both[2:]
    classes = model.head(mixed.flatten(1)).softmax(1)
    assert_terms(terms, {"concept": concept_loss(concepts, batch), "label": label_loss(classes, batch)})


def test_coopcbm(batch):
    model = build("coopcbm", hidden_size=7, lambda_concept_col=0.001)
    shared = model.shared(batch.inputs)
    logits = model.concept_layer(shared)

    def col(labels, known):
        cosines = {True: [], False: []}
        for i, j in itertools.permutations(known.nonzero().flatten().tolist(), 2):
            cosines[bool(labels[i] == labels[j])].append(torch.cosine_similarity(shared[i], shared[j], 0))
        return (
            1
            - sum(cosines[True]) / len(cosines[True])
            + 0.5 * sum(cosines[False]) / max(len(cosines[False]), 1)
        )

    expected = {
        "concept": concept_loss(logits.sigmoid(), batch),
        "label": label_loss(model.head(logits).softmax(1), batch),
        "auxiliary": label_loss(model.auxiliary(shared).softmax(1), batch),
        "orthogonal": col(batch.label, batch.label >= 0),
        "concept_orthogonal": sum(map(col, batch.concepts.T, batch.known.T)),
    }
    assert_terms(losses(model, batch), expected)


def test_the_orthogonal_loss_of_classes_on_axes_and_of_identical_features():
    classes = torch.eye(3).repeat(4, 1)
    found = [
        float(orthogonal_loss(features, classes[:, None] > 0)) for features in (classes, classes * 0 + 1)
    ]
    assert found == pytest.approx([0, 0.5], abs=1e-6)


@pytest.mark.parametrize("name", ["logitcbm", "hybridcbm", "coopcbm"])
@pytest.mark.parametrize(
    ("correction", "ends"), [(None, [-5, 5]), ("percentile", [5, 95]), ("median", [48.5, 99])]
)
def test_a_correction_writes_a_training_logit(batch, name, correction, ends):
    model, logits = (
        build(name, correction=correction or "percentile"),
        torch.arange(101.0)[:, None].repeat(1, K),
    )
    if correction:
        model.calibrate(Encoding(logits, logits), Annotations((logits > 97).float(), logits >= 0, None))
    encoding = model.encode(batch.inputs)
    written = torch.tensor(ends).double()[batch.concepts.long()].where(batch.known, encoding.concept_logits)
    corrected = model.predict(encoding, Intervention(batch.known, batch.concepts))
    assert_terms(corrected.label_logits, model.predict(Encoding(written, encoding.side)).label_logits)
    assert encoding.side.shape[1] == 15 * K * (name == "hybridcbm")


class TestIntCEM:
    def test_the_closed_form_gain_is_that_of_trying_every_group(self, batch):
        model = build("intcem", embedding_size=2)
        encoding = model.encode(batch.inputs)
        errors = (batch.concepts - encoding.concept_logits.sigmoid()) * batch.known
        tried = [
            model.predict(encoding, Intervention(batch.known & column, batch.concepts)).label_logits
            - model.predict(encoding).label_logits
            for column in torch.eye(K) > 0
        ]
        assert_terms(
            model.gains(encoding.side, errors, batch.label), torch.stack(tried, 2)[range(B), batch.label]
        )

    def test_the_rollout_lengthens_and_stays_within_its_limits(self):
        model = build("intcem")
        early, late = (
            {model._lengths(Step(None, 0, index)) for index in range(first, first + 80)} for first in (0, 999)
        )
        assert early == {(0, 1), (1, 1)}
        assert late == {(0, 1), (0, 2), (1, 1), (2, 0), (3, 0)}

    def test_the_label_loss_reaches_the_policy_through_its_choice(self, batch):
        model = build("intcem", intervention_rate=0)
        assert "policy" in reached(model, losses(model, batch)["label"])


class TestMixCEM:
    def test_an_unsure_concept_hides_its_residual(self, batch):
        model = build("mixcem").eval()
        model.calibration[0] = 0
        corrected = Intervention(batch.known[:1].expand(B, K), batch.concepts[:1].expand(B, K))
        logits = model.predict(model.encode(batch.inputs), corrected).label_logits
        assert_terms(logits, logits[:1].expand(B, M))

    def test_inference_is_the_mean_over_all_masks(self, batch):
        model = build("mixcem", embedding_size=2).eval()
        residuals = torch.nn.functional.leaky_relu(model.embedding_layer(batch.inputs)).view(B, K, 2, 2)
        vectors = model.vectors.view(K, 2, 2)
        concepts = model.scorer((vectors + residuals).flatten(2))[..., 0].sigmoid()
        sure = 1 - torch.distributions.Bernoulli(concepts).entropy() / math.log(2)
        weights, total = batch.concepts.where(batch.known, concepts)[..., None], 0
        for mask in itertools.product((0, 1), repeat=K):
            both = vectors + (torch.tensor(mask) * sure)[..., None, None] * residuals
            total += model.head((weights * both[:, :, 0] + (1 - weights) * both[:, :, 1]).flatten(1)) / 2**K
        output = model.predict(model.encode(batch.inputs), Intervention(batch.known, batch.concepts))
        assert_terms(output.label_logits, total)

    def test_calibration_undoes_overconfidence(self):
        torch.manual_seed(0)
        model, logits = build("mixcem"), 2 * torch.randn(20_000, K)
        truth = logits.sigmoid().bernoulli()
        model.calibrate(Encoding(4 * logits + 2, None), Annotations(truth, truth >= 0, None))
        assert model.calibration.numpy() == pytest.approx(np.array([[0.25] * K, [-0.5] * K]), abs=0.05)


class TestSCBM:
    @pytest.fixture(autouse=True)
    def _model(self):
        torch.manual_seed(0)
        self.model = build("scbm", samples=4000).requires_grad_(False)
        self.mean, self.side = 2 * torch.randn(20, K).double(), torch.randn(20, 6).double()
        self.factor = self.model.cholesky(self.side)
        self.covariance = self.factor @ self.factor.mT
        self.values = torch.rand(20, K).round().double()

    def predict(self, columns, side=None):
        mask = torch.isin(torch.arange(K), torch.tensor(columns)).expand(20, K)
        return self.model.predict(
            Encoding(self.mean, self.side if side is None else side), Intervention(mask, self.values)
        )

    def test_one_concept_goes_to_the_edge_and_the_others_follow(self):
        deviation = self.covariance[:, 0, 0].sqrt()
        move = (2 * self.values[:, 0] - 1) * stats.norm.ppf(0.995) * deviation
        mean = self.mean[:, 1:] + self.covariance[:, 1:, 0] * (move / deviation**2)[:, None]
        output = self.predict([0])
        torch.testing.assert_close(output.concepts[:, 1:], mean.sigmoid())
        rest = (
            self.covariance[:, 1:, 1:]
            - self.covariance[:, 1:, :1] @ self.covariance[:, :1, 1:] / deviation[:, None, None] ** 2
        )
        drawn = torch.distributions.MultivariateNormal(mean, rest).sample((4000,)).sigmoid().bernoulli()
        labels = (
            self.model.head(torch.cat([self.values[:, :1].expand(4000, -1, -1), drawn], 2)).softmax(2).mean(0)
        )
        torch.testing.assert_close(output.label_logits.softmax(1), labels, rtol=0, atol=0.01)

    def test_without_covariance_nothing_else_moves(self):
        diagonal = self.side * torch.tensor([1, 0, 1, 0, 0, 1])
        assert_terms(self.predict([1], diagonal).concepts[:, ::2], self.mean[:, ::2].sigmoid())

    def test_several_concepts_reach_the_optimum_of_slsqp(self):
        precisions = self.covariance.inverse()
        found = self.model.corrected_logits(self.mean, precisions, self.values >= 0, self.values) - self.mean
        limit = stats.chi2.ppf(0.99, K)
        for move, mean, precision, sign in zip(
            *(tensor.numpy() for tensor in (found, self.mean, precisions, 2 * self.values - 1)), strict=True
        ):

            def loss(sizes, mean=mean, sign=sign):
                return -special.log_expit(sign * mean + sizes).sum()

            signed = precision * np.outer(sign, sign)
            region = optimize.NonlinearConstraint(lambda t, signed=signed: t @ signed @ t, 0, limit)
            best = optimize.minimize(
                loss, np.zeros(K), method="SLSQP", bounds=[(0, None)] * K, constraints=region
            )
            assert (move * sign >= 0).all()
            assert move @ precision @ move == pytest.approx(limit)
            assert loss(move * sign) <= best.fun + 0.01 * (loss(0) - best.fun)

    def test_losses(self, batch):
        model = build("scbm", samples=5)
        terms = losses(model, batch)
        mean, side = model.encode(batch.inputs)
        factor = model.cholesky(side)
        draws = mean + torch.einsum("bij,mbj->mbi", factor, torch.randn(5, B, K, dtype=torch.float64))
        fits = (
            (torch.distributions.Bernoulli(logits=draws).log_prob(batch.concepts) * batch.known).sum(2).exp()
        )
        off_diagonal = (factor @ factor.mT).inverse()[:, torch.eye(K) == 0]
        assert_terms(
            (terms["concept"] * K, terms["precision"]),
            (-fits.mean(0).log().mean(), off_diagonal.abs().mean()),
        )


class TestProbCBM:
    SAMPLES, SIZE = 3, 4

    @pytest.fixture(autouse=True)
    def _model(self, batch):
        self.model = build("probcbm", embedding_size=self.SIZE, samples=self.SAMPLES, hidden_size=0)
        raw = self.model.embedding_layer(batch.inputs).view(B, 2, K, self.SIZE)
        self.mean = raw[:, 0] / raw[:, 0].norm(dim=2, keepdim=True)
        self.deviation = (raw[:, 1].exp() / (4 * self.SIZE)).sqrt()
        self.anchors = self.model.anchors / self.model.anchors.norm(dim=2, keepdim=True)

    def concepts(self, draws):
        probabilities = torch.empty(B, K).double()
        for i, k in CELLS:
            distances = torch.cdist(draws[:, i, k], self.anchors[:, k])
            probabilities[i, k] = (-self.model.log_scale.exp() * distances).softmax(1)[:, 1].mean()
        return probabilities

    def classes(self, embeddings, corrected, batch):
        embeddings, head = embeddings.clone(), self.model.head
        for i, k in corrected.nonzero():
            embeddings[i, k] = self.anchors[int(batch.concepts[i, k]), k]
        gaps = head.projection(embeddings.flatten(1))[:, None] - head.anchors
        scale = head.log_scale.exp() * 128**0.5
        assert scale.item() == pytest.approx(5)
        return (-scale * gaps.square().mean(2).sqrt()).softmax(1)

    def test_losses(self, batch):
        terms = losses(self.model, batch)
        draws = self.mean + self.deviation * torch.randn(self.SAMPLES, B, K, self.SIZE, dtype=torch.float64)
        corrected = batch.known & (torch.rand(self.SAMPLES, B, 1, dtype=torch.float64) < 0.5)
        classes = (
            sum(self.classes(*pair, batch) for pair in zip(draws, corrected, strict=True)) / self.SAMPLES
        )
        normal = torch.distributions.Normal
        divergence = torch.distributions.kl_divergence(normal(self.mean, self.deviation), normal(0, 1))
        expected = {
            "concept": concept_loss(self.concepts(draws), batch),
            "label": label_loss(classes, batch),
            "kl": divergence.sum() / B,
        }
        assert_terms(terms, expected)
        assert reached(self.model, terms["label"]) == {"head"}

    def test_splitting_off_the_side_channel_leaves_the_prediction_as_it_was(self, batch):
        encoding = self.model.eval().encode(batch.inputs)
        assert_terms(encoding.concept_logits.sigmoid(), self.concepts(self.mean[None]))
        spread = self.deviation.square().log().mean(2).exp() * 4 * self.SIZE
        assert self.model.correction_priorities(encoding, None).argsort(1).equal(spread.argsort(1))
        output = self.model.predict(encoding, Intervention(batch.known, batch.concepts))
        assert_terms(output.label_logits.softmax(1), self.classes(self.mean, batch.known, batch))


class TestECBM:
    """The reference has the energies as their authors write them, with nothing folded, and torch's Adam."""

    @pytest.fixture(autouse=True)
    def _model(self, batch):
        self.model = build("ecbm", embedding_size=8, global_weight=0.5).eval()

    def energy(self, readout, hidden, embedding):
        return (readout * (hidden * (1 + embedding / embedding.norm())).relu()).sum()

    def label_embedding(self, label):
        return label @ torch.nn.functional.normalize(self.model.class_embeddings, dim=1)

    def class_energy(self, features, label):
        hidden = self.model.class_network[0](features)
        return self.energy(self.model.class_readout, hidden, self.label_embedding(label))

    def global_energy(self, concepts, label):
        hidden = self.model.global_network(self.model.concept_embeddings[concepts.long(), range(K)].flatten())
        return self.energy(self.model.global_readout, hidden, self.label_embedding(label))

    def concepts(self, features):
        hidden, model = self.model.concept_network[0](features), self.model
        energies = [
            torch.stack(
                [
                    self.energy(model.concept_readouts[k], hidden, embeddings[k])
                    for embeddings in model.concept_embeddings
                ]
            )
            for k in range(K)
        ]
        return (-torch.stack(energies)).softmax(1)[:, 1]

    def test_losses(self, batch, monkeypatch):
        monkeypatch.setattr(self.model, "FLIPPED", 0.6)
        terms, concepts = losses(self.model, batch), torch.stack(list(map(self.concepts, batch.inputs)))
        flipped = (torch.rand(B, 1, dtype=torch.float64) < 0.6) & (
            torch.rand(B, K, dtype=torch.float64) < 0.6
        )
        noisy = (batch.concepts.where(batch.known, concepts) > 0.5) ^ flipped

        def classes(energy, rows):
            return [
                (-torch.stack([energy(row, label) for label in torch.eye(M).double()])).softmax(0)
                for row in rows
            ]

        expected = {
            "concept": concept_loss(concepts, batch),
            "label": label_loss(classes(self.class_energy, batch.inputs), batch),
            "global": label_loss(classes(self.global_energy, noisy), batch),
        }
        assert flipped.any()
        assert_terms(terms, expected)

    def test_inference_takes_adams_steps(self, batch):
        mask = batch.known & (torch.arange(B) % 2 == 0)[:, None]
        output = self.model.predict(self.model.encode(batch.inputs), Intervention(mask, batch.concepts))
        for i, features in enumerate(batch.inputs):
            concepts, logits = (
                batch.concepts[i].where(mask[i], self.concepts(features)).round(),
                torch.zeros(M).double(),
            )
            optimizer = torch.optim.Adam([logits.requires_grad_()], 0.1)
            for _ in range(60):
                joint = self.global_energy(concepts, logits.softmax(0))
                energy = (
                    3 * joint
                    if mask[i].any()
                    else self.class_energy(features, logits.softmax(0)) + 0.5 * joint
                )
                (logits.grad,) = torch.autograd.grad(energy, logits)
                optimizer.step()
            torch.testing.assert_close(output.label_logits[i], logits)

    def test_with_every_concept_corrected_the_label_ignores_the_input(self, batch):
        same = Intervention(batch.known | True, batch.concepts[:1].expand(B, K))
        logits = self.model.predict(self.model.encode(batch.inputs), same).label_logits
        assert_terms(logits, logits[:1].expand(B, M))
