"""What conceptry needs from torch beyond its public interface."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conceptry.utils.process import patched

BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # the base of every kind
copy_all = torch._foreach_copy_  # one kernel launch for a list of tensors
assert_in_graph = torch._assert_async  # a check that an exported program keeps
NATIVE_LIBRARY = torch._C.__file__  # its symbols include those of torch's own OpenMP


@contextmanager
def fake_process_group(world: int) -> Iterator[None]:
    """This process is rank 0 of `world`, and collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    try:
        yield
    finally:
        dist.destroy_process_group()


def driver_gpu_count() -> int:
    """The visible GPUs as `nvidia-smi` counts them, whether or not this build of torch can use them."""
    return max(0, torch.cuda._device_count_nvml())


def default_timeout(timeout: timedelta) -> AbstractContextManager[None]:
    """For every process group that is made meanwhile. DeepSpeed makes its own, and takes no timeout."""
    return patched(dist.distributed_c10d, default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)


class CollectiveCounter(TorchDispatchMode):
    """While it is active, `counts` sums the `calls` of collectives and the `bytes` of their results."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d":  # the first argument of each holds its results
            size = sum(leaf.nbytes for leaf in tree_leaves(args[0]) if isinstance(leaf, Tensor))
            self.counts.update(calls=1, bytes=size)
        return op(*args, **(kwargs or {}))


class TrafficCounter(TorchDispatchMode):
    """For tensors without values. `counts` sums the `operations` that launch work and the `bytes` that they
    read and write. BatchNorm reads its operands twice: for its sums, and to apply them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def add(self, *tensors: Any) -> None:
        size = sum(leaf.nbytes for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor))
        self.counts.update(operations=1, bytes=size)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name == "convolution" and args[0].is_contiguous(memory_format=torch.channels_last):
            result = torch.empty_like(result, memory_format=torch.channels_last)  # as cuDNN lays it out
        if not op.is_view and "empty" not in name:
            self.add([args] * (2 if "batch_norm" in name else 1), result)
        return result


def backward(values: Tensor, weights: Tensor) -> None:
    """`values.dot(weights).backward()`, with the same gradients. On cached features, the product and the
    checks that torch makes in Python would add a twentieth to a step."""
    _engine_run_backward(
        (values,),
        (weights,),
        keep_graph=False,
        create_graph=False,
        allow_unreachable=True,
        accumulate_grad=True,
    )


class FusedAdamWStep:
    """Steps an optimiser. For AdamW it calls the fused kernel itself once the state exists: the arithmetic
    is the same, and the Python around it would add a quarter to a step on cached features."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.states: list[list[list[Tensor]]] | None = None  # by group, by key, by parameter

    def __call__(self) -> None:
        groups = self.optimizer.param_groups
        gradients = [[weight.grad for weight in group["params"]] for group in groups]
        complete = all(gradient is not None for of_group in gradients for gradient in of_group)
        if self.states is None or not complete:
            self.optimizer.step()
            if complete and isinstance(self.optimizer, torch.optim.AdamW):
                self._take_over_state()
            return
        self.counts.add_(self.ones)
        with torch.set_grad_enabled(False):
            for group, of_group, (means, squares, counts) in zip(groups, gradients, self.states, strict=True):
                torch._fused_adamw_(
                    *(group["params"], of_group, means, squares, [], counts),
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=False,
                )

    def _take_over_state(self) -> None:
        """The parameters' step counts become views of a single tensor, so that one addition advances all."""
        state, keys = self.optimizer.state, ("exp_avg", "exp_avg_sq", "step")
        self.counts = torch.stack([of_weight["step"] for of_weight in state.values()])
        self.ones = torch.ones_like(self.counts)
        for place, of_weight in enumerate(state.values()):
            of_weight["step"] = self.counts[place]
        self.states = [
            [[state[weight][key] for weight in group["params"]] for key in keys]
            for group in self.optimizer.param_groups
        ]
