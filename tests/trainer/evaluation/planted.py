"""Models whose use of concepts is known, on data with the faults of real labels.

`python -m tests.trainer.evaluation.planted` prints the table of docs/audit.md.
"""

from functools import cache

import torch

from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.evaluation.scores import score
from conceptry.trainer.parts.contract import Output
from tests.trainer.evaluation.constructed import linear, make_task, split_of

MODELS = {
    "follower": "uses",
    "black box": "bypasses",
    "half and half": "partly_bypasses",
    "hidden label": "hides",
    "constant": "chance",
}
CONDITIONS = {
    "balanced": {},
    "95/5": {"sizes": (1900, 100)},
    "1,000 long-tailed classes": {"sizes": tuple(300 // rank + 2 for rank in range(1, 1001))},
    "graded": {"grades": 4, "sizes": (125,) * 16},
    "40% missing at random": {"missing": (0.4,) * 4},
    "missing by label": {"missing": (0.9, 0.6, 0.1, 0.0)},
    "twelve copies of one concept": {"sizes": (1000, 1000), "copies": 12},
}
MISTAKEN = 0.15  # of the images look like another class, to each of the model's two channels


class Study:
    """The concepts spell a class's number, and two more are noise. Under `paired` they spell half of it."""

    def __init__(self, *, paired, sizes=(500,) * 4, grades=2, missing=None, copies=1):
        torch.manual_seed(0)
        self.classes, self.numbers = len(sizes), torch.arange(len(sizes)) // (1 + paired)
        places = torch.tensor([grades**place for place in range(10) if grades**place < self.classes])
        self.codes = (self.numbers[:, None] // places % grades).float().repeat(1, copies)
        self.grades, self.missing = grades, torch.tensor(missing or [0.0] * self.classes)
        labels = torch.arange(self.classes).repeat_interleave(torch.tensor(sizes))
        training, self.scored = (self._annotated(labels[torch.randperm(len(labels))]) for _ in range(2))
        truth, known, label = training
        kinds = ["binary" if grades == 2 else "graded"] * truth.shape[1]
        self.task = make_task(truth, label, self.classes, kinds)
        self.reference = Reference(self.task, split_of(truth, label, known=known).annotations, "train")

    def _annotated(self, label):
        truth = torch.cat([self.codes[label], torch.randint(self.grades, (len(label), 2))], 1)
        return truth, torch.rand(truth.shape) >= self.missing[label, None], label

    def _seen(self, label):
        mistaken = torch.rand(len(label)) < MISTAKEN
        return self.codes[torch.randint_like(label, self.classes).where(mistaken, label)]

    def plant(self, model):
        """A network and its encoding of the scored split. The side channel always holds the class's code,
        and its last number says whether the head reads that in place of the concepts."""
        torch.manual_seed(1)
        truth, known, label = self.scored
        count, width = len(label), self.codes.shape[1]
        network = linear(
            self.task, torch.zeros(width + 2, self.classes), torch.zeros(width + 1, self.classes)
        )
        space = network.model.concepts
        doubt = 0.1 + 0.2 * (label[:, None] % 2) * (model == "hidden label")
        values = (torch.cat([self._seen(label), truth[:, -2:]], 1) - doubt).abs()
        reads_side = torch.arange(count) % 2 < {"black box": 2, "half and half": 1}.get(model, 0)

        def predict(encoding, intervention=None):
            concepts = space.to_data(network.model.activations(encoding.concept_logits, intervention))
            code = encoding.side[:, :-1].where(encoding.side[:, -1:] > 0, concepts[:, :width].round())
            logits = 6 * code @ self.codes.T - 3 * self.codes.square().sum(1)
            if model == "hidden label":
                odd = (concepts - concepts.round()).abs().amax(1, keepdim=True) > 0.2
                logits = logits + 3 * (odd == torch.arange(self.classes) % 2)
            return Output(logits * (model != "constant"), concepts)

        network.model.predict = predict
        side = torch.cat([self._seen(label), reads_side[:, None]], 1)
        logits = values.logit() if self.grades == 2 else space.from_data(values)
        return network, split_of(truth, label, side, logits, known)


@cache
def _study(paired, **condition):
    return Study(paired=paired, **condition)


def verdict(model, **condition):
    study = _study(model == "hidden label", **condition)
    return score(*study.plant(model), study.reference).verdict


def table_row(name):
    verdicts = (verdict(model, **CONDITIONS[name]) for model in MODELS)
    cells = (
        f"`{found.kind}`" + (f" {found.kept:.2f}" if found.kept is not None else "") for found in verdicts
    )
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("\n".join(map(table_row, CONDITIONS)))
