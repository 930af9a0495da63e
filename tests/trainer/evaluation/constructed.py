"""Networks with hand-set linear heads and encodings to match, so that what leaks is known."""

import json

import torch
from torch.nn import functional

from conceptry.shards.format.manifest import FeatureInfo
from conceptry.shards.format.source import Concept
from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.evaluation import audit as auditing
from conceptry.trainer.evaluation import leakage as leaking
from conceptry.trainer.evaluation import scores
from conceptry.trainer.evaluation.encoded import EncodedSplit
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.parts.task import Task

WIDTH = 3


def make_task(truth, label, classes, kinds=None, groups=None):
    count = truth.shape[1]
    kinds, groups = kinds or ["binary"] * count, groups or [f"c{index}" for index in range(count)]
    return Task(
        concepts=[
            Concept(name=f"c{index}", group=groups[index], kind=kinds[index]) for index in range(count)
        ],
        classes=[f"y{index}" for index in range(classes)],
        concept_mean=truth.mean(0).tolist(),
        concept_std=truth.std(0, correction=0).tolist(),
        class_counts=label.bincount(minlength=classes).tolist(),
    )


def network_of(task, **model):
    features = FeatureInfo(
        width=WIDTH,
        mean=[0] * WIDTH,
        std=[1] * WIDTH,
        extractor={},
        preprocessing=Preprocessing(),
        source_path="",
        source_fingerprint="",
    )
    torch.manual_seed(0)
    return Network(
        NetworkConfig(model=model, task=task, preprocessing=Preprocessing(), features=features)
    ).eval()


def linear(task, on_concepts, on_side=None, bias=0.0):
    """Label logits = concepts @ on_concepts + side @ on_side + bias."""
    weight = on_concepts if on_side is None else torch.cat([on_concepts, on_side])
    network = network_of(task, name="crbm", hidden_size=0, residual_size=len(weight) - len(on_concepts))
    network.model.head.weight.data = weight.T.float().contiguous()
    network.model.head.bias.data = torch.zeros(weight.shape[1]) + bias
    return network


def split_of(truth, label, side=None, logits=None, known=None):
    """By default the concepts are predicted perfectly, all are known, and there is no side channel."""
    known = torch.ones_like(truth, dtype=torch.bool) if known is None else known
    logits = 24 * truth - 12 if logits is None else logits
    return EncodedSplit(logits, truth[:, :0] if side is None else side, truth * known, known, label)


def one_hot(numbers, count):
    return functional.one_hot(numbers, count).float()


class Hierarchy:
    """Twenty classes: the concepts name one of five families, and a member is one of four."""

    def __init__(self, samples=2000):
        torch.manual_seed(0)
        self.label = torch.randint(20, (samples,))
        self.truth, self.member = one_hot(self.label // 4, 5), one_hot(self.label % 4, 4)
        self.task = make_task(self.truth, self.label, 20)
        self.by_family = 10 * one_hot(torch.arange(20) // 4, 5).T
        self.by_member = 10 * one_hot(torch.arange(20) % 4, 4).T


def as_stored(function):
    """The function, with its result as a user finds it in a JSON file."""

    def stored(*arguments, **options):
        result = function(*arguments, **options)
        return result and json.loads(json.dumps(result.model_dump(), allow_nan=False))

    return stored


audit, score, leakage = map(as_stored, (auditing.audit, scores.score, leaking.leakage))
