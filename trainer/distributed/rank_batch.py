"""One rank's rows of a global batch: sums that span the ranks, and random draws that ignore them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.parts.global_batch import Fill, GlobalBatch, global_batch


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss may use the sum, so its gradient is a sum over ranks too."""

    @staticmethod
    def forward(context: Any, partial_sum: Tensor) -> Tensor:
        total = partial_sum.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)


class RankBatch(GlobalBatch):
    """Random numbers come in fixed blocks of `block_size` consecutive samples, each from the generator
    that `seed_of(block)` seeds. A rank draws just the blocks that it touches, and keeps its rows."""

    def __init__(self, ranks: Ranks, size: int, block_size: int, seed_of: Callable[[int], int]) -> None:
        self.ranks, self.size, self.block_size, self.seed_of = ranks, size, block_size, seed_of
        self.own, self.distributed = ranks.share(size), ranks.world > 1
        self._generators: dict[int, torch.Generator] = {}

    def count(self, rows: Tensor) -> int:
        return self.size

    def sum_over_ranks(self, partial_sum: Tensor) -> Tensor:
        return _SumOverRanks.apply(partial_sum) if self.distributed else partial_sum

    def gather(self, rows: Tensor) -> Tensor:
        return self.ranks.gather_rows([rows], self.size)[0] if self.distributed else rows.detach()

    def draw(self, fill: Fill, like: Tensor, dim: int = 0) -> Tensor:
        rows, parts = self.own, []
        # A sample may have several consecutive rows, as it has windows in a Swin.
        per_sample = like.unflatten(dim, (rows.stop - rows.start, -1))
        for block in range(rows.start // self.block_size, (rows.stop - 1) // self.block_size + 1):
            start, shape = block * self.block_size, list(per_sample.shape)
            shape[dim] = min(self.block_size, self.size - start)
            numbers = fill(like.new_empty(shape), generator=self._generator(block, like.device))
            first, last = max(rows.start - start, 0), min(rows.stop - start, shape[dim])
            parts.append(numbers.narrow(dim, first, last - first))
        return (parts[0] if len(parts) == 1 else torch.cat(parts, dim)).reshape(like.shape)

    def _generator(self, block: int, device: torch.device) -> torch.Generator:
        if block not in self._generators:
            generator = torch.Generator(device if device.type == "cuda" else "cpu")
            self._generators[block] = generator.manual_seed(self.seed_of(block))
        return self._generators[block]


class KeyedDropout(nn.Module):
    """Dropout, or with `whole_samples` stochastic depth, that draws from the global batch."""

    def __init__(self, rate: float, *, whole_samples: bool = False, rescale: bool = True) -> None:
        super().__init__()
        self.rate, self.whole_samples, self.rescale = rate, whole_samples, rescale and rate < 1

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        like = values.new_empty(len(values), *[1] * (values.ndim - 1)) if self.whole_samples else values
        kept = global_batch().draw(partial(Tensor.bernoulli_, p=1 - self.rate), like)
        return values * (kept / (1 - self.rate) if self.rescale else kept)


def key_dropout_by_sample(module: Any) -> None:
    """Replaces torch's dropout and timm's stochastic depth, wherever they are switched on."""
    for name, child in module.named_children():
        if type(child) is nn.Dropout and child.p > 0:
            setattr(module, name, KeyedDropout(child.p))
            if name == "attn_drop" and hasattr(module, "fused_attn"):
                module.fused_attn = False  # the fused kernel would draw for itself
        elif type(child).__name__ == "DropPath" and child.drop_prob > 0:  # by name, to spare timm's import
            keyed = KeyedDropout(child.drop_prob, whole_samples=True, rescale=child.scale_by_keep)
            setattr(module, name, keyed)
        else:
            key_dropout_by_sample(child)
