"""Statistics and random draws over a step's whole batch, for code that holds only one rank's rows of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Fill = Callable[..., Tensor]  # fills a tensor in place from `generator`, as `Tensor.uniform_` does


class GlobalBatch:
    """The whole batch, of which `rows` (B, ...) is always this rank's part.

    This class is the case in which one process holds every row. The loop's subclass spans ranks, all of
    which must then make the same calls in the same order.
    """

    own = slice(None)  # this rank's place among the gathered rows
    distributed = False

    def count(self, rows: Tensor) -> int:
        return len(rows)

    def sum_over_ranks(self, partial_sum: Tensor) -> Tensor:
        """With gradients."""
        return partial_sum

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, without gradients. Its cost grows with the ranks, so prefer sums."""
        return rows.detach()

    def mean(self, rows: Tensor) -> Tensor:
        return self.sum_over_ranks(rows.sum(0)) / self.count(rows) if self.distributed else rows.mean(0)

    def moments(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance."""
        if not self.distributed:
            mean = rows.mean(0)
            return mean, (rows - mean).square().mean(0)
        exact = rows.double()  # so that one collective suffices, though E[x²] − E[x]² cancels digits
        sums = self.sum_over_ranks(torch.stack([exact.sum(0), exact.square().sum(0)]))
        mean, mean_square = sums / self.count(rows)
        return mean.to(rows.dtype), (mean_square - mean.square()).clamp(min=0).to(rows.dtype)

    def rand_like(self, rows: Tensor) -> Tensor:
        return self.draw(Tensor.uniform_, rows)

    def randn_like(self, rows: Tensor) -> Tensor:
        return self.draw(Tensor.normal_, rows)

    def draw(self, fill: Fill, like: Tensor, dim: int = 0) -> Tensor:
        """Random numbers that do not depend on which rank holds a sample. Samples lie along `dim`."""
        return fill(torch.empty_like(like, memory_format=torch.contiguous_format), generator=None)


ALL_ROWS = GlobalBatch()
_current = ContextVar("global_batch", default=ALL_ROWS)


def global_batch() -> GlobalBatch:
    """That of the step under way. Layers ask here, since `encode` and `predict` are given no `Step`."""
    return _current.get()


@contextmanager
def within(batch: GlobalBatch) -> Iterator[None]:
    token = _current.set(batch)
    try:
        yield
    finally:
        _current.reset(token)
