"""Models as users write them, with batch statistics and random draws of their own."""

import torch

from conceptry import ConceptModel, Encoding, Output


class WholeBatch(ConceptModel):
    """Knows nothing of ranks."""

    def __init__(self, config, task, width):
        super().__init__(config, task, width)
        self.encoder = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(width, len(task.concepts)))
        self.head = torch.nn.Linear(len(task.concepts), len(task.classes))
        self.loss_weights["spread"] = 1.0

    def encode(self, features):
        return Encoding(self.encoder(features), features[:, :0])

    def predict(self, encoding, intervention=None):
        concepts = self.activations(encoding.concept_logits, intervention)
        return Output(self.head(concepts), self.concepts.to_data(concepts))

    def losses(self, batch, step):
        encoding = self.encode(batch.inputs)
        return {
            "concept": step.criterion.concepts(encoding.concept_logits, batch),
            "label": step.criterion.label(self.predict(encoding).label_logits, batch),
            "spread": self.spread(encoding.concept_logits, step),
        }

    def spread(self, logits, step):
        noisy = logits.detach() + torch.arange(len(logits))[:, None]
        return (logits + torch.rand_like(logits) + noisy / 100).var(0, correction=0).sum()


class OwnRows(WholeBatch):
    own_rows_only = True

    def spread(self, logits, step):
        return step.global_batch.moments(logits + step.global_batch.randn_like(logits))[1].sum()


class Derived(OwnRows):
    """Adds a statistic of the whole batch, and does not say that it can do with less."""

    def spread(self, logits, step):
        return logits.median(0).values.sum()


class UnkeyedDraws(WholeBatch):
    own_rows_only = True


class LocalBatchNorm(WholeBatch):
    own_rows_only = True

    def __init__(self, config, task, width):
        super().__init__(config, task, width)
        self.encoder.insert(0, torch.nn.BatchNorm1d(width))


class Waiting(WholeBatch):
    def spread(self, logits, step):
        return logits.mean() * float(logits.detach().max())


class Mixing(WholeBatch):
    def spread(self, logits, step):
        return (logits * torch.ones(logits.shape)).mean()


class Annealed(WholeBatch):
    def losses(self, batch, step):
        self.loss_weights["spread"] = 0.0 if step.index == 0 else 1 / step.index
        return super().losses(batch, step)
