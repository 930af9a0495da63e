"""A browser repeats what torch computed, for every operation that it offers and for every model."""

import base64
import json
from importlib import resources

import pytest
import torch
from torch.nn import functional

from conceptry.shards.format.source import Concept
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.report import replay
from conceptry.trainer.report.replay import NotReplayable, Recording, replay_of
from tests.trainer.evaluation.constructed import WIDTH, make_task, network_of

pytestmark = pytest.mark.slow
VARIANTS = [
    {"name": "cbm", "hard": True},
    {"name": "cbm", "head_layers": 2},
    {"name": "crbm", "disentangler": {"name": "iternorm"}},
    {"name": "codebook", "lambda_class": 1},
]


@pytest.fixture(scope="module")
def script(browser):
    page = browser.new_page()
    page.add_script_tag(
        content=(resources.files("conceptry.trainer.report") / "assets/replay.js").read_text()
    )
    return page


def everything(x, y):
    """(2, 3, 4) and (3, 1), through each operation."""
    fixed, places = torch.linspace(-1, 1, 24).view(2, 3, 4), x.topk(2, 1).indices
    high, low = x > 0, y <= 0.2
    pieces = [x.abs(), x.add(y, alpha=2), fixed.addcdiv(x, y, value=3), high & low, ~high, high | low]
    pieces += [
        x.clamp(-0.5, 0.5),
        x.clamp(max=0.1),
        x.clamp_max(0),
        x.clamp_min(0),
        x / y,
        x.round() == 0,
        x.exp(),
    ]
    pieces += [
        x.floor(),
        x >= y,
        functional.leaky_relu(x, 0.2),
        fixed.lerp(x, y),
        fixed.lerp(x, 0.3),
        x.abs().log(),
    ]
    pieces += [x.abs().log1p(), high.logical_and(low), high.logical_not(), high.logical_or(low), x < y, -x]
    pieces += [
        x.masked_fill(low, -1e30),
        x.maximum(y),
        x.minimum(y),
        x * y,
        x.round() != 1,
        x**3,
        x.reciprocal(),
    ]
    pieces += [
        x.relu(),
        ((4 * x).round() / 2).round(),
        x.abs().rsqrt(),
        1 - x,
        x.sigmoid(),
        functional.silu(x),
    ]
    pieces += [functional.softplus(x, 2), x.abs().sqrt(), x.sub(y, alpha=2), x.tanh(), x.where(low, y)]
    pieces += [(3 * x).long(), x.double() / 3, fixed.clone().mul_(x), x.clone().add_(1)]
    for dim in range(3):
        pieces += [high.all(dim), high.any(dim), x.amax(dim), x.amin(dim), x.argmax(dim), x.argmin(dim)]
        pieces += [
            x.logsumexp(dim),
            x.mean(dim, keepdim=True),
            x.softmax(dim),
            x.log_softmax(dim),
            x.cumsum(dim),
        ]
        pieces += [*x.max(dim), *x.min(dim), *x.topk(2, dim), x.flip(dim), *x.unbind(dim), *x.split(2, dim)]
        pieces += [
            x.index_select(dim, high.long()[0, 0]),
            torch.cat([x, fixed], dim),
            torch.stack([fixed, x], dim),
        ]
    pieces += [
        x.sum(),
        x.sum((0, 2)),
        x.max(),
        x.permute(2, 0, 1),
        y.expand(2, 3, 4),
        y.repeat(2, 2),
        x[1, :, ::2],
    ]
    pieces += [functional.pad(x, (1, 2), value=7), fixed.gather(1, places), fixed[0][places], x[:, places[0]]]
    pieces += [
        x @ fixed.mT,
        x @ fixed[0].T,
        fixed[0].T @ y,
        x[0] @ x[1, 0],
        x[0, 0] @ x[1, 0],
        x[:, :0].sum(1),
    ]
    return [*pieces, functional.linear(x[0], fixed[0], fixed[0, :, 0]), x.new_ones(2)]


def test_each_operation_gives_what_torch_gives(script):
    torch.manual_seed(0)
    recording = Recording(everything, torch.randn(2, 3, 4), torch.randn(3, 1))
    offered = {*replay.ELEMENTWISE, *(step for steps in replay.ALONG.values() for step in steps)}
    assert offered <= {step.name for step in recording.steps}
    assert offered == set(script.evaluate("Object.keys({...ELEMENTWISE, ...ALONG})"))
    inputs = torch.randn(2, 3, 4), torch.randn(3, 1)
    given = [recording.steps, [base64.b64encode(data).decode() for data in recording.constants]]
    expected = everything(*inputs)
    results = script.evaluate(
        """([text, count]) => {
          const [steps, constants, inputs] = JSON.parse(text);
          const results = runSteps(steps, (number, size) => unpack(constants[number], size), inputs);
          return results.slice(-count).map((data) => Array.from(data));
        }""",
        [json.dumps([*given, [part.flatten().tolist() for part in inputs]]), len(expected)],
    )
    for number, (result, tensor) in enumerate(zip(results, expected, strict=True)):
        assert result == pytest.approx(tensor.double().flatten().tolist(), rel=1e-5, abs=1e-6), number


def fitted(model):
    """On binary, categorical, graded and continuous concepts."""
    torch.manual_seed(0)
    label = torch.arange(200) % 5
    kinds = ["binary"] * 5 + ["graded", "continuous"]
    parts = [
        torch.rand(200, 2).round(),
        torch.eye(3)[label % 3],
        label[:, None] // 2,
        90 + torch.randn(200, 1),
    ]
    truth = torch.cat(parts, 1)
    task = make_task(truth, label, 5, kinds)
    concepts = list(task.concepts)
    concepts[2:5] = [Concept(name=f"shape::{word}", group="shape") for word in "abc"]
    concepts[5] = concepts[5].model_copy(update={"levels": (0, 1, 2)})
    task = task.model_copy(update={"concepts": tuple(concepts), "categorical": ("shape",)})
    network = network_of(task, **model)
    network.model.fit_annotations(Annotations(truth, torch.ones_like(truth).bool(), label), Criterion(task))
    return network, network.requires_grad_(False).encode(3 * torch.randn(3, WIDTH)), truth[:3]


@pytest.mark.parametrize(
    "model", [*({"name": name} for name in BUILT_IN if name != "scbm"), *VARIANTS], ids=str
)
def test_a_page_repeats_any_correction(script, model):
    network, encoding, truth = fitted(model)
    mask = network.model.concepts.shared(torch.rand_like(truth)) < torch.tensor([[0.3], [0.6], [1]])
    recorded, expected = replay_of(network, encoding), network.predict(encoding, Intervention(mask, truth))
    results = script.evaluate(
        """(text) => {
          const [replay, mask, values] = JSON.parse(text);
          const results = mask.map((_, row) => replayOf(replay, row)(mask[row], values[row]));
          return results.map(({probabilities, values}) => [[...probabilities], [...values]]);
        }""",
        json.dumps([recorded, mask.tolist(), truth.tolist()]),
    )
    probabilities, concepts = map(torch.tensor, zip(*results, strict=True))
    torch.testing.assert_close(probabilities.float(), expected.label_logits.softmax(1), atol=2e-5, rtol=0)
    torch.testing.assert_close(concepts.float(), expected.concepts, atol=1e-4, rtol=0)
    assert len(recorded["programs"]) == 1
    assert recorded["ignores_concepts"] == (model["name"] == "blackbox")


def test_a_page_does_not_trust_a_replay_that_misses_a_step(script, monkeypatch):
    network, encoding, _ = fitted({"name": "cbm"})
    head = network.model.head.forward
    monkeypatch.setattr(network.model.head, "forward", lambda values: head(torch.tensor(values.tolist())))
    assert (
        script.evaluate("text => replayOf(JSON.parse(text), 0)", json.dumps(replay_of(network, encoding)))
        is None
    )


def test_what_cannot_be_replayed_is_named(monkeypatch):
    with pytest.raises(NotReplayable, match="uses the operation"):
        replay_of(*fitted({"name": "scbm"})[:2])
    with pytest.raises(NotReplayable, match="writes into a part"):
        Recording(lambda x: [x[0].add_(1)], torch.ones(2, 2))
    monkeypatch.setattr(replay, "MOST_BYTES", 100)
    with pytest.raises(NotReplayable, match="would add more than"):
        replay_of(*fitted({"name": "cem"})[:2])
