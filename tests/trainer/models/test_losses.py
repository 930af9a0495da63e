"""Each loss of CBM, CRBM and EE-CBM against a plain float64 computation from the papers' formulas."""

import numpy as np
import pytest
import torch

from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.kernels import normal_noise
from conceptry.trainer.models.eecbm import spread_anchors
from conceptry.trainer.network.registry import model_class
from conceptry.trainer.parts.contract import Intervention, Step
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.disentanglers import DisentanglerConfig, build_disentangler
from conceptry.trainer.parts.task import ConceptSpace, Task
from conceptry.utils.errors import UserError

B, D, K, M, CLASSES = 24, 7, 4, 3, 5
CLOSE = {"rel": 2e-5, "abs": 2e-6}


def make_task(kinds=("binary",) * K, known_share=1):
    return Task(
        concepts=tuple(Concept(name=f"c{k}", group=f"c{k}", kind=kind) for k, kind in enumerate(kinds)),
        classes=tuple("abcde"),
        concept_mean=(0.2, 0.5, 0.7, 0.4),
        concept_std=(0.4, 0.5, 2.0, 0.5),
        class_counts=(10, 20, 30, 40, 100),
        known_share=known_share,
    )


@pytest.fixture
def batch():
    torch.manual_seed(1)
    known = torch.rand(B, K) < 0.8
    concepts = (torch.rand(B, K) < 0.5) * known
    return Batch(torch.randn(B, D), concepts.float(), known, torch.randint(CLASSES, (B,)), torch.arange(B))


def build(name, known_share=1, **settings):
    kind = model_class(name)
    model = kind(kind.Config(name=name, **settings), make_task(known_share=known_share), D)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)  # no zero or one hides a missing factor
    return model, {key: f64(value) for key, value in model.state_dict().items()}


def losses(model, batch):
    return model.losses(batch, Step(Criterion(make_task()), seed=5, index=9))


def assert_terms(terms, expected):
    assert {name: value.item() for name, value in terms.items()} == pytest.approx(expected, **CLOSE)


def f64(tensor):
    return tensor.detach().double().numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def two_layers(weights, name, x):
    hidden = linear(weights, f"{name}.0", x)
    return linear(weights, f"{name}.2", hidden * sigmoid(hidden))


def cross_entropies(logits, label):
    return np.array([np.log(np.exp(row).sum()) - row[y] for row, y in zip(logits, label, strict=True)])


def binary_entropies(logits, truth, positive_weight=1):
    return -positive_weight * truth * np.log(sigmoid(logits)) - (1 - truth) * np.log(1 - sigmoid(logits))


def supervised(concept_logits, label_logits, batch):
    return {
        "concept": (binary_entropies(concept_logits, f64(batch.concepts)) * f64(batch.known)).mean(),
        "label": cross_entropies(label_logits, batch.label).mean(),
    }


def z_scores(x, floor):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + floor)


def test_weighted_label_loss(batch):
    logits = torch.randn(B, CLASSES)
    plain = cross_entropies(f64(logits), batch.label)
    balanced = 200 / (5 * np.array([10, 20, 30, 40, 100]))
    for setting, weights in (
        ("balanced", balanced),
        ((1.0, 0.0, 2.0, 3.0, 0.5), np.array([1, 0, 2, 3, 0.5])),
    ):
        loss = Criterion(make_task(), class_weights=setting).label(logits, batch)
        assert loss.item() == pytest.approx((plain * weights[batch.label]).mean(), **CLOSE)


def test_weighted_concept_loss_with_a_graded_concept_and_unknown_cells(batch):
    task = make_task(("binary", "binary", "graded", "binary"))
    batch.concepts[:, 2] *= 3
    batch.concepts[0, 0] = 0.75  # a soft label
    logits, truth = torch.randn(B, K, requires_grad=True), f64(batch.concepts)
    for setting, positive, scale in (
        ("balanced", [4, 1, 1, 1.5], 1),
        ((2.0, 0.0, 3.0, 1.0), 1, [2, 0, 3, 1]),
    ):
        cells = binary_entropies(f64(logits), truth, np.array(positive))
        cells[:, 2] = (f64(logits)[:, 2] - (truth[:, 2] - 0.7) / 2) ** 2
        loss = Criterion(task, concept_weights=setting).concepts(logits, batch)
        assert loss.item() == pytest.approx((cells * scale * f64(batch.known)).mean(), **CLOSE)
        assert not torch.autograd.grad(loss, logits)[0][~batch.known].any()


@pytest.mark.parametrize("all_known", [True, False])
def test_the_concept_loss_and_its_gradient_at_extreme_logits(batch, all_known):
    batch = batch._replace(known=batch.known | all_known)
    logits = (torch.randn(B, K) * torch.tensor([0.1, 3, 30, 300])).requires_grad_()
    exact = logits.detach().double().requires_grad_()
    loss = Criterion(make_task()).concepts(logits, batch)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        exact, batch.concepts.double(), batch.known.double()
    )
    (3 * loss + 3 * expected).backward()
    assert loss.item() == pytest.approx(expected.item(), **CLOSE)
    assert f64(logits.grad) == pytest.approx(f64(exact.grad), abs=1e-8)


def test_a_wrong_number_of_weights_is_refused():
    with pytest.raises(UserError, match=r"train\.class_weights needs 5"):
        Criterion(make_task(), class_weights=(1.0, 2.0))


@pytest.mark.parametrize("mode", ["independent", "sequential", "joint"])
@pytest.mark.parametrize("all_known", [True, False])
def test_cbm(batch, mode, all_known):
    batch = batch._replace(known=batch.known | all_known)
    model, weights = build("cbm", mode=mode)
    logits = linear(weights, "concept_layer", f64(batch.inputs))
    read = (
        np.where(batch.known, batch.concepts, sigmoid(logits)) if mode == "independent" else sigmoid(logits)
    )
    terms = losses(model, batch)
    assert_terms(terms, supervised(logits, linear(weights, "head", read), batch))
    terms["label"].backward()
    assert (model.concept_layer.weight.grad is not None) == (mode == "joint")


def decorrelation(c, r, _):
    c = z_scores(c, 1e-5)
    return {
        "decorrelation": sum(np.mean(c[:, k] * r[:, j]) ** 2 for k in range(K) for j in range(r.shape[1]))
    }


def hsic(c, r, _):
    m = r.shape[1]
    squared = ((r[:, None] - r[None]) ** 2).sum(2)
    kernel = np.mean([np.exp(-squared / width) for width in (m / 4, m, 4 * m)], axis=0)
    centring = np.eye(B) - 1 / B
    return {"hsic": np.trace(kernel @ centring @ (c @ c.T) @ centring) / B**2}


def club_terms(log_likelihood):
    pairs = np.array([[log_likelihood(given, target) for target in range(B)] for given in range(B)])
    return {"club": pairs.diagonal().mean() - pairs.mean(), "critic": -pairs.diagonal().mean()}


def gaussian_club(c, r, weights):
    mean, raw = np.split(two_layers(weights, "disentangler.critic", c), 2, axis=1)
    variance = np.exp(2 * np.tanh(raw))
    return club_terms(lambda i, j: -0.5 * ((r[j] - mean[i]) ** 2 / variance[i] + np.log(variance[i])).sum())


def bernoulli_club(c, r, weights):
    logits = two_layers(weights, "disentangler.critic", r)
    return club_terms(lambda i, j: -binary_entropies(logits[i], c[j]).sum())


def newton_whitening(x, steps):
    covariance = np.cov(x.T, bias=True) + 1e-5 * np.eye(x.shape[1])
    p = np.eye(len(covariance))
    for _ in range(steps):
        p = (3 * p - p @ p @ p @ covariance / np.trace(covariance)) / 2
    return (x - x.mean(0)) @ p / np.sqrt(np.trace(covariance))


@pytest.mark.parametrize(
    ("settings", "penalties"),
    [
        ({"name": "none"}, lambda *_: {}),
        ({"name": "iternorm"}, lambda *_: {}),
        ({"name": "decorrelation"}, decorrelation),
        ({"name": "hsic"}, hsic),
        ({"name": "club", "critic_size": 6}, gaussian_club),
        ({"name": "club", "critic_size": 6, "critic": "bernoulli"}, bernoulli_club),
    ],
)
def test_crbm(batch, settings, penalties):
    model, weights = build("crbm", residual_size=M, hidden_size=6, disentangler=settings)
    z = f64(batch.inputs)
    logits, r = (
        two_layers(weights, "concept_layer", z),
        z_scores(two_layers(weights, "residual_layer.0", z), 0),
    )
    c = np.where(batch.known, batch.concepts, sigmoid(logits))
    joined = np.hstack([c, r])
    if settings["name"] == "iternorm":
        joined = newton_whitening(joined, 5)
    terms = losses(model, batch)
    assert_terms(terms, supervised(logits, linear(weights, "head", joined), batch) | penalties(c, r, weights))
    sum(term for name, term in terms.items() if name != "concept").backward()
    assert all(parameter.grad is None for parameter in model.concept_layer.parameters())


def test_with_joint_unknowns_the_label_trains_the_unknown_concepts_and_no_others(batch):
    model, weights = build(
        "crbm", residual_size=M, hidden_size=0, joint_unknowns=True, disentangler={"name": "hsic"}
    )
    z = f64(batch.inputs)
    p = sigmoid(linear(weights, "concept_layer", z))
    r = z_scores(linear(weights, "residual_layer.0", z), 0)
    label_logits = linear(weights, "head", np.hstack([np.where(batch.known, batch.concepts, p), r]))
    errors = np.exp(label_logits) / np.exp(label_logits).sum(1, keepdims=True) - np.eye(CLASSES)[batch.label]
    by_logit = errors @ weights["head.weight"][:, :K] * p * (1 - p) * f64(~batch.known) / B
    terms = losses(model, batch)
    (terms["label"] + terms["hsic"]).backward()  # the penalty adds nothing to it
    assert f64(model.concept_layer.weight.grad) == pytest.approx(by_logit.T @ z, **CLOSE)


@pytest.mark.parametrize(
    ("penalty", "fitted_head", "trains_the_backbone"),
    [(hsic, True, False), (hsic, False, True), (decorrelation, True, True)],
)
def test_a_sealed_crbm_keeps_its_penalty_out_of_the_backbone(
    batch, penalty, fitted_head, trains_the_backbone
):
    name = penalty.__name__
    model, weights = build(
        "crbm", residual_size=M, hidden_size=6, fitted_head=fitted_head, disentangler={"name": name}
    )
    z = f64(batch.inputs.requires_grad_())
    c = np.where(batch.known, batch.concepts, sigmoid(two_layers(weights, "concept_layer", z)))
    r = two_layers(weights, "residual_layer.0", z)
    (term := losses(model, batch)[name]).backward()
    assert term.item() == pytest.approx(penalty(c, z_scores(r, 0), weights)[name], **CLOSE)
    assert all(parameter.grad.any() for parameter in model.residual_layer.parameters())
    assert (batch.inputs.grad is not None) == trains_the_backbone
    assert f64(model.residual_layer[1].mean) == pytest.approx(0.1 * r.mean(0), **CLOSE)


def test_iternorm_reaches_zca_and_keeps_it_for_inference():
    torch.manual_seed(0)
    x = torch.randn(400, K + M) @ (torch.eye(K + M) + 0.15 * torch.randn(K + M, K + M)) + 3
    layer = build_disentangler(
        DisentanglerConfig(name="iternorm", iterations=12), ConceptSpace(make_task()), M
    )
    values, vectors = np.linalg.eigh(np.cov(f64(x).T, bias=True))
    zca = (f64(x) - f64(x).mean(0)) @ vectors @ np.diag(values**-0.5) @ vectors.T
    for _ in range(120):
        assert f64(layer.mix(x[:, :K], x[:, K:])) == pytest.approx(zca, abs=1e-3)
    assert f64(layer.eval().mix(x[:2, :K], x[:2, K:])) == pytest.approx(zca[:2], abs=1e-3)


def test_the_critic_learns_only_from_its_own_loss_and_teaches_nothing_else(batch):
    model, _ = build("crbm", disentangler={"name": "club"})
    for term, taught in (("club", "residual_layer"), ("critic", "disentangler")):
        model.zero_grad()
        losses(model, batch)[term].backward()
        assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {taught}


@pytest.mark.parametrize("name", ["decorrelation", "hsic", "club"])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_scaling_the_residual_does_not_change_a_penalty(batch, name, scale):
    model, _ = build("crbm", residual_size=M, hidden_size=0, disentangler={"name": name})
    before = losses(model, batch)[name].item()
    model.residual_layer[0].weight.data *= scale
    assert losses(model, batch)[name].item() == pytest.approx(before, rel=1e-2)


class PaperEECBM:
    """Algorithm 1: a loop over the concepts."""

    def __init__(self, weights, size):
        self.weights, self.size = weights, size

    def energies(self, z):
        hidden = np.split(linear(self.weights, "energies.hidden", z), K, axis=1)
        a, c = self.weights["energies.readout.weight"], self.weights["energies.readout.bias"]
        return np.stack([(hidden[k] * sigmoid(hidden[k])) @ a[k] + c[k] for k in range(K)], axis=1)

    def features(self, z):
        side = linear(self.weights, "side_layer", z)
        return np.split(side[:, : K * self.size], K, axis=1), side[:, K * self.size :]

    def label_logits(self, z, probabilities):
        features, context = self.features(z)
        gated = [
            probabilities[:, [k]] * self.weights["gate_scale"] * linear(self.weights, "gate_mix", features[k])
            + (context if context.size else 0)
            for k in range(K)
        ]
        return linear(self.weights, "head", np.hstack(gated))

    def energy_gradient(self, z):
        nudges = 1e-6 * np.eye(D)
        return np.stack(
            [(self.energies(z + n) - self.energies(z - n)).mean(1) / 2e-6 for n in nudges], axis=1
        )

    def mmd(self, z, batch):
        distances = []
        for k, feature in enumerate(self.features(z)[0]):
            if (has := batch.concepts[:, k].bool().numpy()).any():
                mean = feature[has].mean(0)
                distances.append(((mean / np.linalg.norm(mean) - self.weights["anchors"][k]) ** 2).sum())
        return np.mean(distances)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("context", [True, False])
def test_eecbm(batch, backend, context):
    batch.concepts[:, 1] = 0  # absent from the whole batch
    langevin = {"steps": 3, "step_size": 0.3, "noise_scale": 0.0, "backend": backend}
    model, weights = build("eecbm", feature_size=3, energy_size=2, context=context, langevin=langevin)
    paper, z = PaperEECBM(weights, 3), f64(batch.inputs)
    samples = z
    for _ in range(3):
        samples = samples - 0.15 * paper.energy_gradient(samples)
    logits = paper.energies(z)
    of_data, of_samples = logits.mean(1), paper.energies(samples).mean(1)
    expected = supervised(logits, paper.label_logits(z, sigmoid(logits)), batch) | {
        "energy": of_data.mean() - of_samples.mean() + 0.1 * ((of_data**2).mean() + (of_samples**2).mean()),
        "energy/data": of_data.mean(),
        "energy/samples": of_samples.mean(),
        "mmd": paper.mmd(z, batch),
    }
    assert_terms(losses(model, batch), expected)
    output = model.predict(model.encode(batch.inputs), Intervention(batch.known, batch.concepts))
    corrected = np.where(batch.known, batch.concepts, sigmoid(logits))
    assert f64(output.label_logits) == pytest.approx(paper.label_logits(z, corrected), abs=1e-5)


def test_the_chain_takes_its_noise_from_seed_step_and_sample(batch):
    model, weights = build("eecbm", feature_size=3, energy_size=2, langevin={"steps": 1, "step_size": 0.25})
    batch = batch._replace(sample_id=batch.sample_id * 7 + 3)
    paper, z = PaperEECBM(weights, 3), f64(batch.inputs)
    samples = z - 0.125 * paper.energy_gradient(z) + 0.5 * f64(normal_noise(5, 9, batch.sample_id, D))
    assert losses(model, batch)["energy/samples"].item() == pytest.approx(
        paper.energies(samples).mean(), **CLOSE
    )


@pytest.mark.parametrize(
    ("settings", "trains_the_backbone"),
    [({"disentangler": {"name": "hsic"}}, True), ({"unknown_hsic": 0.1}, False)],
)
def test_eecbm_disentangles_its_whole_side_channel(batch, settings, trains_the_backbone):
    model, weights = build("eecbm", known_share=0.8, feature_size=3, energy_size=2, **settings)
    z = f64(batch.inputs.requires_grad_())
    c = np.where(batch.known, batch.concepts, sigmoid(PaperEECBM(weights, 3).energies(z)))
    expected = hsic(c, z_scores(linear(weights, "side_layer", z), 0), weights)["hsic"]
    (penalty := losses(model, batch)["hsic"]).backward()
    assert penalty.item() == pytest.approx(expected, **CLOSE)
    assert model.side_layer.weight.grad.any()
    assert (batch.inputs.grad is not None) == trains_the_backbone


@pytest.mark.parametrize(
    ("ablation", "terms"),
    [
        ({"probability_branch": False}, {"concept", "label", "mmd"}),
        ({"lambda_e": 0}, {"concept", "label", "mmd"}),
        ({"lambda_mmd": 0}, {"concept", "label", "energy", "energy/data", "energy/samples"}),
    ],
)
def test_ablations_drop_their_terms(batch, ablation, terms):
    assert set(losses(build("eecbm", **ablation)[0], batch)) == terms


def test_anchors_are_orthonormal_if_they_fit_and_else_spread():
    few, many = spread_anchors(5, 16), spread_anchors(112, 16)
    assert torch.allclose(few @ few.T, torch.eye(5), atol=1e-6)
    assert torch.allclose(many.norm(dim=1), torch.ones(112), atol=1e-6)
    assert (many @ many.T).square().sum().item() == pytest.approx(112**2 / 16, rel=1e-4)  # Welch's bound
