"""One training step: `Engine.step` takes it, and `TrainingLoss` is the module that DDP or DeepSpeed wraps.

A rank runs the backbone and the concept model on its own rows, and batch statistics are summed over the
ranks. A model without `own_rows_only` gets the gathered features instead, and runs whole on every rank.
"""

import hashlib
import logging
import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.config.schema import TrainConfig
from conceptry.trainer.distributed.batch_norm import average_running_statistics, rank_local_statistics
from conceptry.trainer.distributed.rank_batch import RankBatch
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.internals.accelerate import fresh_accelerate
from conceptry.trainer.internals.torch import FusedAdamWStep
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import RowFunction, Step, on_all_rows
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.global_batch import within
from conceptry.trainer.training.optimizer import build_optimizer
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


# Samples whose random numbers are drawn together. A backbone's rows are large, so it has small blocks.
MODEL_BLOCK, BACKBONE_BLOCK = 256, 16


class Engine:
    """One process, or DDP. The methods that give state must be called on every rank."""

    def __init__(self, loss: "TrainingLoss", config: TrainConfig, ranks: Ranks) -> None:
        self.loss, self.network, self.config, self.ranks = loss, loss.network, config, ranks
        self.trained = {name: value for name, value in self.network.named_parameters() if value.requires_grad}
        with ExitStack() as self.undo:
            self.module = self._prepare()
            self.undo = self.undo.pop_all()
        self.local_statistics = rank_local_statistics(self.network) if ranks.world > 1 else []

    @property
    def kind(self) -> str:
        return "single process" if self.module is self.loss else type(self.module).__name__

    def _prepare(self) -> nn.Module:
        ranks = self.ranks
        if self.network.backbone is not None:
            self.network.backbone.laid_out()
        self.optimizer = build_optimizer(self.network, self.config)
        self.step_optimizer = FusedAdamWStep(self.optimizer)
        has_head_stage = self.network.model.encoder_epochs > 0 and self.network.backbone is not None
        # Buffers are sent when they are saved or scored: sending them each step would only cost time.
        ddp = DistributedDataParallelKwargs(
            broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=has_head_stage
        )
        with fresh_accelerate(ranks.device, ranks.launch if ranks.world > 1 else None):
            accelerator = Accelerator(cpu=ranks.device.type == "cpu", kwargs_handlers=[ddp])
            module = accelerator.prepare_model(self.loss, device_placement=False)
        wrapped = isinstance(module, DistributedDataParallel)
        if accelerator.num_processes != ranks.world or wrapped != (ranks.world > 1):
            raise RuntimeError(
                f"accelerate set up {accelerator.num_processes} of {ranks.world} ranks for DDP"
            )
        return module

    def step(
        self, batches: Sequence[Batch], step: int, rates: Mapping[str, float], *, head_only: bool = False
    ) -> Tensor:
        """Returns this rank's loss terms, on the device and without waiting for it.

        `head_only` spares the backbone's backward pass, in a stage in which only the head learns.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = rates[group["role"]]
        terms = [self._accumulate(batch, step, index, head_only) for index, batch in enumerate(batches)]
        self._update()
        if self.local_statistics:
            average_running_statistics(self.local_statistics, self.ranks.world)
        return terms[0] if len(terms) == 1 else torch.stack(terms).mean(0)

    def _accumulate(self, batch: Batch, step: int, index: int, head_only: bool) -> Tensor:
        parts, module = self.config.accumulation, self.module
        early = index < parts - 1
        with module.no_sync() if early and isinstance(module, DistributedDataParallel) else nullcontext():
            total, terms = module(batch, step, index, head_only)
            (total if parts == 1 else total / parts).backward()
        return terms

    def _update(self) -> None:
        if self.config.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.trained.values(), self.config.clip_norm)
        self.step_optimizer()
        for parameter in self.trained.values():
            parameter.grad = None

    def resume(self, state: Mapping[str, Tensor], batches: Sequence[Batch], step: int) -> None:
        """Restores the optimiser, after a step that changes no weight.

        That step makes the optimiser's lazy state, and lets DDP regroup its buckets as it does after any
        first step. On more than two ranks the grouping decides the order of the sums, and so their last bits.
        """
        buffers = [buffer.clone() for buffer in self.network.buffers()]
        self.step(batches, step, defaultdict(float))
        for buffer, before in zip(self.network.buffers(), buffers, strict=True):
            buffer.copy_(before)
        self._load_optimizer(state, step)

    def _load_optimizer(self, state: Mapping[str, Tensor], step: int) -> None:
        for name, parameter in self.trained.items():
            for key, value in self.optimizer.state[parameter].items():
                value.fill_(step) if key == "step" else value.copy_(state[f"{name}/{key}"])

    def optimizer_state(self) -> dict[str, Tensor]:
        """Whole on rank 0, and empty on the others."""
        if not self.ranks.is_main:
            return {}
        return {
            f"{name}/{key}": snapshot(value)
            for name, parameter in self.trained.items()
            for key, value in self.optimizer.state[parameter].items()
            if key != "step"
        }

    def network_state(self) -> dict[str, Tensor]:
        """Whole on rank 0, and empty on the others."""
        if not self.ranks.is_main:
            return {}
        return {name: snapshot(value) for name, value in self.network.state_dict().items()}

    def close(self) -> None:
        """Undoes what the engine did to the process."""
        self.undo.close()

    @contextmanager
    def whole_network(self) -> Iterator[Network]:
        """The network, with all its weights at hand and the same running statistics on every rank."""
        if self.ranks.world > 1 and self.network.backbone is not None:
            for buffer in self.network.backbone.buffers():
                dist.broadcast(buffer, src=0)
        yield self.network


class TrainingLoss(nn.Module):
    def __init__(
        self, network: Network, criterion: Criterion, ranks: Ranks, seed: int, batch_size: int
    ) -> None:
        """`batch_size` is a micro-batch's, over all ranks."""
        super().__init__()
        self.network, self.criterion = network, criterion
        self.ranks, self.seed, self.batch_size = ranks, seed, batch_size
        own = ranks.share(batch_size)
        self.row_share = (own.stop - own.start) / batch_size  # the global terms are the ranks', so weighted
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
        """This rank's loss, and its detached terms in the order of `term_names`."""
        network, ranks, model = self.network, self.ranks, self.network.model
        self._seed_generators(step, micro_batch, 1 + ranks.rank)
        features = batch.inputs
        if network.backbone is not None:
            rows = self._rank_batch(BACKBONE_BLOCK, step, micro_batch, backbone=True)
            with self._within(rows, "The backbone"), torch.set_grad_enabled(not head_only):
                features = self._backbone_features(network.backbone, features)
        if model.own_rows_only:
            rows = self._rank_batch(MODEL_BLOCK, step, micro_batch, backbone=False)
            with self._within(rows, "The model"):
                batch = Batch(network.standardizer(features), *batch[1:])
                named = model(
                    batch, Step(self.criterion, self.seed, step, progress=step / self.scheduled_steps)
                )
        else:
            named = self._on_whole_batch(Batch(features, *batch[1:]), step, micro_batch)
        terms = torch.stack(list(named.values()))
        weights = [model.loss_weights.get(name, 0.0) for name in named]  # a model may anneal them
        if step == 0:  # a run that has begun goes on as it began
            _refuse_unweighted(named, model.loss_weights)
        if weights != self.term_weights:
            self.term_names, self.term_weights = list(named), weights
            self._weights = torch.tensor(weights, dtype=terms.dtype).to(terms.device, non_blocking=True)
        total = terms.dot(self._weights)
        # Gradients are averaged over ranks, though one rank may hold a row more than another.
        factor = self.row_share * ranks.world if model.own_rows_only else 1
        return total if factor == 1 else total * factor, terms.detach()

    @staticmethod
    def _backbone_features(backbone: nn.Module, pixels: Tensor) -> Tensor:
        try:
            return backbone(pixels)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                "A rank's BatchNorm has a single value to normalise. Set backbone.batch_norm=grouped, or "
                "raise train.batch_size."
            ) from error

    def _on_whole_batch(self, batch: Batch, step: int, micro_batch: int) -> dict[str, Tensor]:
        ranks, features = self.ranks, batch.inputs
        if ranks.world > 1:
            batch = Batch(*ranks.gather_rows(batch, self.batch_size))
            features = _OwnRows.apply(features, batch.inputs, ranks.share(self.batch_size), ranks.world)
        self._seed_generators(step, micro_batch, 0)
        map_rows = self._share_rows if ranks.world > 1 else on_all_rows
        context = Step(self.criterion, self.seed, step, map_rows, step / self.scheduled_steps)
        return self.network.model(Batch(self.network.standardizer(features), *batch[1:]), context)

    def _share_rows(self, function: RowFunction, rows: Tensor, sample_ids: Tensor) -> Tensor:
        own = self.ranks.share(len(rows))
        return self.ranks.gather_rows([function(rows[own], sample_ids[own])], len(rows))[0]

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
    def forward(context: Any, own: Tensor, gathered: Tensor, rows: slice, world: int) -> Tensor:
        context.rows, context.world = rows, world
        return gathered.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient[context.rows] * context.world, None, None, None


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
