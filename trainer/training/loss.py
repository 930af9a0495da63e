"""The forward pass of a training step, from a batch to the weighted loss.

A rank runs the backbone and the concept model on its own rows, and batch statistics are summed over the
ranks. A model without `own_rows_only` gets the gathered features instead, and runs whole on every rank.
"""

import hashlib
import logging
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.distributed.rank_batch import RankBatch
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Step
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.global_batch import within
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)

# Samples whose random numbers are drawn together. A backbone's rows are large, so it has small blocks.
MODEL_BLOCK, BACKBONE_BLOCK = 256, 16


class TrainingLoss(nn.Module):
    """The network and its criterion as one module, which is what DDP or DeepSpeed wraps.

    `term_names` and `term_weights` describe the loss terms of the latest step.
    """

    def __init__(
        self, network: Network, criterion: Criterion, ranks: Ranks, seed: int, batch_size: int
    ) -> None:
        """`batch_size` is a micro-batch's, over all ranks."""
        super().__init__()
        self.network, self.criterion = network, criterion
        self.ranks, self.seed, self.batch_size = ranks, seed, batch_size
        rows = ranks.share(batch_size)
        self.row_share = (rows.stop - rows.start) / batch_size  # the global terms are the ranks', so weighted
        self.scheduled_steps: float = math.inf  # the loop's
        self.term_names: list[str] = []
        self.term_weights: list[float] = []
        self._weights = torch.empty(0)
        device = ranks.device
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])

    def forward(
        self, batch: Batch, step: int, micro_batch: int, head_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """This rank's loss terms, in the order of `term_names`, and their weights in its loss."""
        network = self.network
        model, backbone = network.model, network.backbone
        self._seed_generators(step, micro_batch, 1 + self.ranks.rank)
        features = batch.inputs
        if backbone is not None:
            rows = self._rank_batch(BACKBONE_BLOCK, step, micro_batch, backbone=True)
            with self._within(rows, "The backbone"), torch.set_grad_enabled(not head_only):
                features = backbone(features)
        context = Step(self.criterion, self.seed, step, step / self.scheduled_steps)
        if model.own_rows_only:
            rows = self._rank_batch(MODEL_BLOCK, step, micro_batch, backbone=False)
            with self._within(rows, "The model"):
                named = model(Batch(network.standardizer(features), *batch[1:]), context)
        else:
            batch = self._gathered(Batch(features, *batch[1:]))
            self._seed_generators(step, micro_batch, 0)
            named = model(Batch(network.standardizer(batch.inputs), *batch[1:]), context)
        terms = torch.stack(list(named.values()))
        weights = [model.loss_weights.get(name, 0.0) for name in named]  # a model may anneal them
        if step == 0:  # a run that has begun goes on as it began
            _refuse_unweighted(named, model.loss_weights)
        if weights != self.term_weights:
            self.term_names, self.term_weights = list(named), weights
            # Gradients are averaged over ranks, though one rank may hold a row more than another.
            factor = self.row_share * self.ranks.world if model.own_rows_only else 1
            scaled = torch.tensor(weights, dtype=terms.dtype) * factor
            self._weights = scaled.to(terms.device, non_blocking=True)
        return terms, self._weights

    def _gathered(self, batch: Batch) -> Batch:
        """Every rank's rows, with a gradient to this rank's features."""
        ranks = self.ranks
        if ranks.world == 1:
            return batch
        whole = Batch(*ranks.gather_rows(batch, self.batch_size))
        features = _OwnRows.apply(batch.inputs, whole.inputs, ranks.share(self.batch_size), ranks.world)
        return whole._replace(inputs=features)

    def _rank_batch(self, block_size: int, step: int, micro_batch: int, *, backbone: bool) -> RankBatch:
        # Streams above 0 are the ranks' own. The model's first block has 0, like a model on the whole batch.
        return RankBatch(
            self.ranks,
            self.batch_size,
            block_size,
            lambda block: self._seed_of(step, micro_batch, -2 * block - backbone),
        )

    def _seed_of(self, step: int, micro_batch: int, stream: int) -> int:
        """Random draws follow from the step, so a checkpoint needs no generator's state."""
        key = struct.pack("4q", self.seed, step, micro_batch, stream)
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())

    def _seed_generators(self, step: int, micro_batch: int, stream: int) -> None:
        seed = self._seed_of(step, micro_batch, stream)
        for generator in self._generators:
            generator.manual_seed(seed)

    def _within(self, rows: RankBatch, part: str) -> AbstractContextManager[None]:
        return within(rows) if self.term_names or not self.ranks.is_main else self._first_step(rows, part)

    @contextmanager
    def _first_step(self, rows: RankBatch, part: str) -> Iterator[None]:
        """Warns if `part` draws from torch's own generator, which differs by rank."""
        before = [generator.get_state() for generator in self._generators]
        with within(rows):
            yield
        if not all(map(Tensor.equal, before, (generator.get_state() for generator in self._generators))):
            log.warning(
                "%s draws random numbers that are not keyed by sample, so the result depends on the number "
                "of ranks. Only nn.Dropout, timm's DropPath and step.global_batch are keyed.",
                part,
            )


def _refuse_unweighted(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> None:
    for name, term in terms.items():
        if name not in weights and term.requires_grad:
            raise UserError(
                f"The loss term '{name}' has no weight, so it would train nothing. Set "
                f"self.loss_weights['{name}'] in the model's __init__, or detach a term meant for the log."
            )


class _OwnRows(torch.autograd.Function):
    """Gives the gathered features a gradient to this rank's own.

    Every rank has the whole loss, and so needs no other's gradient. The factor undoes the averaging of
    gradients over ranks, which is right for the concept model and wrong for the backbone's partial sums.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, gathered: Tensor, rows: slice, world: int) -> Tensor:
        context.rows, context.world = rows, world
        return gathered.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient[context.rows] * context.world, None, None, None
