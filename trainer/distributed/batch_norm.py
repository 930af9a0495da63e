"""`backbone.batch_norm=grouped`: BatchNorm over fixed groups of the global batch, whoever holds them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.order import rank_slice
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.internals.torch import BatchNorm, copy_all
from conceptry.trainer.kernels.batch_norm import kernels_on
from conceptry.trainer.parts.global_batch import global_batch
from conceptry.utils.errors import UserError


@dataclass(frozen=True)
class Groups:
    """How a batch falls into groups of consecutive samples. Those left over join the first groups."""

    sizes: tuple[int, ...]
    first: int  # the first group of which this rank holds a sample
    held: tuple[int, ...]  # how many it holds of that group, and of each one that follows
    span_ranks: bool

    @classmethod
    def of(cls, batch_size: int, group_size: int, ranks: Ranks) -> "Groups":
        count, rows = max(1, batch_size // group_size), ranks.share(batch_size)
        groups = [rank_slice(batch_size, group, count) for group in range(count)]
        held = {
            index: overlap
            for index, group in enumerate(groups)
            if (overlap := min(group.stop, rows.stop) - max(group.start, rows.start)) > 0
        }
        sizes = tuple(group.stop - group.start for group in groups)
        span_ranks = ranks.world > 1 and batch_size % (group_size * ranks.world) != 0
        return cls(sizes, min(held), tuple(held.values()), span_ranks)


class GroupedBatchNorm(nn.Module):
    """Takes over a BatchNorm's tensors under the same names, so stored weights load into a plain one."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, plain: Any, groups: Groups) -> None:
        super().__init__()
        self.groups, self.momentum, self.eps = groups, plain.momentum, plain.eps
        self.weight, self.bias = plain.weight, plain.bias
        for name, buffer in plain.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        # timm's BatchNormAct2d ends in these two.
        self.drop, self.act = getattr(plain, "drop", None), getattr(plain, "act", None)

    def forward(self, values: Tensor) -> Tensor:
        if self.training:
            self.num_batches_tracked.add_(1)
            values = self._by_groups(values)
        else:
            values = self._batch_norm(values, self.running_mean, self.running_var)
        return values if self.act is None or self.drop is None else self.act(self.drop(values))

    def _by_groups(self, values: Tensor) -> Tensor:
        held, span_ranks = self.groups.held, self.groups.span_ranks
        rows = len(values) // sum(held)  # of each sample: some layers fold tokens in
        # One group is plain BatchNorm, and torch's compiler fuses the loop below by itself.
        if len(held) > 1 and rows == 1 and not span_ranks and not torch.compiler.is_compiling():
            kernels = kernels_on(values.device)
            if kernels is not None and kernels.fit(values, self):
                return kernels(values, self, len(held))
        parts = values.split([rows * count for count in held])
        parts = self._across_ranks(parts) if span_ranks else self._within_rank(parts)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _batch_norm(self, values: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return functional.batch_norm(
            values, mean, variance, self.weight, self.bias, self.training, self.momentum, self.eps
        )

    def _within_rank(self, parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Each group updates a copy of the running statistics. `average_running_statistics` does the rest."""
        means, variances = self.running_mean.repeat(len(parts), 1), self.running_var.repeat(len(parts), 1)
        normalised = tuple(map(self._batch_norm, parts, means, variances))
        self.running_mean.copy_(means.mean(0))
        self.running_var.copy_(variances.mean(0))
        return normalised

    def _across_ranks(self, parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The ranks add up each group's count, sum and sum of squares, in one collective."""
        groups, dtype, sums = self.groups, self.running_mean.dtype, []
        for part in parts:
            moments = torch.var_mean(part.to(dtype), [0, *range(2, part.ndim)], correction=0)
            variance, mean = (moment.double() for moment in moments)
            cells = part.numel() // part.shape[1]
            sums.append(cells * torch.stack([torch.ones_like(mean), mean, variance + mean.square()]))
        padding = (0, 0, 0, 0, groups.first, len(groups.sizes) - groups.first - len(parts))
        of_all_groups = functional.pad(torch.stack(sums), padding)
        count, total, squares = global_batch().sum_over_ranks(of_all_groups).unbind(1)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean.mean(0).to(dtype), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1)).mean(0).to(dtype), self.momentum)
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = (len(mean), -1, *[1] * (parts[0].ndim - 2))
        scale, shift = scale.to(dtype).view(shape), shift.to(dtype).view(shape)
        return tuple(
            torch.addcmul(shift[group], part, scale[group]).to(part.dtype)
            for group, part in enumerate(parts, groups.first)
        )


def group_batch_norms(module: nn.Module, groups: Groups) -> None:
    for name, child in module.named_children():
        if not isinstance(child, BatchNorm):
            group_batch_norms(child, groups)
            continue
        from timm.layers import BatchNormAct2d

        known = type(child).forward in (BatchNorm.forward, BatchNormAct2d.forward)
        if not (known and child.track_running_stats and child.momentum is not None):
            raise UserError(
                f"The backbone's {type(child).__name__} layers cannot be grouped. "
                "Set backbone.batch_norm to frozen or local."
            )
        setattr(module, name, GroupedBatchNorm(child, groups))


def refuse_single_values(module: nn.Module) -> None:
    """For a rank with one sample, which local BatchNorm can normalise only on a grid of several cells."""

    def check(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            raise UserError(
                "A rank's BatchNorm has a single value to normalise. Set backbone.batch_norm=grouped, or "
                "raise train.batch_size."
            )

    for layer in module.modules():
        if isinstance(layer, BatchNorm):
            layer.register_forward_pre_hook(check)


def rank_local_statistics(module: nn.Module) -> list[Tensor]:
    """The running statistics that a step updates from this rank's groups alone."""
    return [
        buffer
        for layer in module.modules()
        if isinstance(layer, GroupedBatchNorm) and not layer.groups.span_ranks
        for buffer in (layer.running_mean, layer.running_var)
    ]


def average_running_statistics(buffers: list[Tensor], world: int) -> None:
    """The update is linear, so this gives the mean over all groups. It follows every step: at saves
    alone, the rounding would depend on when a run was stopped."""
    joined = torch.cat(buffers)
    dist.all_reduce(joined)
    copy_all(buffers, joined.div_(world).split([len(buffer) for buffer in buffers]))
