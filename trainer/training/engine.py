"""One training step: the backward pass and the update, in one process or under DDP."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.config.schema import TrainConfig
from conceptry.trainer.distributed.batch_norm import average_running_statistics, rank_local_statistics
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.internals.accelerate import fresh_accelerate
from conceptry.trainer.internals.torch import FusedAdamWStep, backward
from conceptry.trainer.network.network import Network
from conceptry.trainer.training.loss import TrainingLoss
from conceptry.trainer.training.optimizer import build_optimizer


class Engine:
    """Takes steps on a `TrainingLoss`, and holds the optimiser. `ZeroEngine` does the same with DeepSpeed.

    `module` is the loss as DDP has wrapped it, and `trained` has the parameters that learn, by name.
    The methods that give state must be called on every rank.
    """

    def __init__(self, loss: TrainingLoss, config: TrainConfig, ranks: Ranks) -> None:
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
            terms, weights = module(batch, step, index, head_only)
            backward(terms, weights if parts == 1 else weights * (1 / parts))
        return terms.detach()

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


def snapshot(tensor: Tensor) -> Tensor:
    """A copy on the CPU, which later steps leave alone."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
