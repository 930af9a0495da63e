"""Grouped BatchNorm on a GPU, in as many passes over the activations as plain BatchNorm makes.

torch has no kernel that normalises several groups of a channels-last batch at once, and joining the results
of a call for each group copies every activation and every gradient once more.
"""

import ctypes
import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from conceptry.trainer.kernels.cache import SOURCES
from conceptry.trainer.kernels.chain import BackendUnavailable
from conceptry.trainer.kernels.cuda_runtime import BLOCK_THREADS, Runtime

logger = logging.getLogger(__name__)

SOURCE = SOURCES / "batch_norm.cu"
BLOCK_CHANNELS, VECTOR = 64, 4  # as in the source
CHUNK_ROWS, MOST_CHUNKS = 256, 256
# Of the largest value. bf16 rounds by up to 1/256, and a fault shows as an error of about 1.
CHECK_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
_POINTERS = (
    *("values", "gradient", "out", "sums", "totals", "statistics", "trend", "weight", "bias"),
    *("running_mean", "running_var", "weight_gradient", "bias_gradient"),
)


class Layout(NamedTuple):
    """How a layer's activations fall into groups, and its two settings."""

    groups: int
    samples: int  # in each group
    larger: int  # the first so many groups have one sample more
    cells: int  # of a sample
    channels: int
    chunks: int  # of a group; each is summed by one block
    momentum: float
    eps: float


class Arguments(ctypes.Structure):
    """Mirrors Layer in batch_norm.cu."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in Layout._fields[:-2]),
        *((name, ctypes.c_float) for name in Layout._fields[-2:]),
    ]


class BatchNormKernels:
    """The kernels on one GPU. A `layer` has the tensors, `momentum` and `eps` of a BatchNorm."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    @staticmethod
    def fit(values: Tensor, layer: Any) -> bool:
        """Whether they can take these tensors, of which they get only the addresses."""
        tensors = layer.weight, layer.bias, layer.running_mean, layer.running_var
        return bool(
            values.dtype in CHECK_TOLERANCE
            and values.is_contiguous(memory_format=torch.channels_last)
            and values.shape[1] % VECTOR == values.storage_offset() % VECTOR == 0
            and all(
                tensor is not None
                and (tensor.dtype, tensor.device) == (torch.float32, values.device)
                and tensor.shape == values.shape[1:2]
                for tensor in tensors
            )
        )

    def __call__(self, values: Tensor, layer: Any, groups: int) -> Tensor:
        """Normalises `groups` runs of samples, of which the first take those left over, and moves the
        layer's running statistics towards the mean of the groups'."""
        size, channels, height, width = values.shape
        (samples, larger), cells = divmod(size, groups), height * width
        chunks = min(max(1, samples * cells // CHUNK_ROWS), MOST_CHUNKS)
        layout = Layout(groups, samples, larger, cells, channels, chunks, layer.momentum, layer.eps)
        running = {"running_mean": layer.running_mean, "running_var": layer.running_var}
        return _Normalise.apply(values, layer.weight, layer.bias, running, layout, self)

    def totals(self, kernel: str, layout: Layout, values: Tensor, **tensors: Tensor) -> Tensor:
        sums = values.new_empty(layout.groups, layout.chunks, 2, layout.channels, dtype=torch.float64)
        self.launch(kernel, layout, values=values, sums=sums, **tensors)
        return sums.sum(1)

    def launch(self, kernel: str, layout: Layout, **tensors: Tensor) -> None:
        """A kernel that gets `values` runs over them, and any other over the channels."""
        pointers = [tensors[name].data_ptr() if name in tensors else None for name in _POINTERS]
        bf16, blocks, threads = False, 1, layout.channels
        if "values" in tensors:
            bf16, blocks = tensors["values"].dtype == torch.bfloat16, layout.groups * layout.chunks
            threads = -(-layout.channels // BLOCK_CHANNELS) * BLOCK_THREADS
        with self.runtime.selected():
            self.runtime.launch(kernel, Arguments(*pointers, *layout), bf16, blocks, threads)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        values: Tensor,
        weight: Tensor,
        bias: Tensor,
        running: dict[str, Tensor],
        layout: Layout,
        kernels: BatchNormKernels,
    ) -> Tensor:
        out, statistics = torch.empty_like(values), weight.new_empty(layout.groups, 3, layout.channels)
        totals = kernels.totals("sum_values", layout, values)
        kernels.launch(
            "find_statistics", layout, totals=totals, weight=weight, statistics=statistics, **running
        )
        kernels.launch("normalise", layout, values=values, statistics=statistics, bias=bias, out=out)
        context.save_for_backward(values, statistics)
        context.layout, context.kernels = layout, kernels
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values, statistics), layout, kernels = context.saved_tensors, context.layout, context.kernels
        if (
            not gradient.is_contiguous(memory_format=torch.channels_last)
            or gradient.storage_offset() % VECTOR
        ):
            gradient = torch.empty_like(values).copy_(gradient)
        out, trend = torch.empty_like(values), statistics.new_empty(layout.groups, 2, layout.channels)
        found = {name: statistics.new_empty(layout.channels) for name in ("weight_gradient", "bias_gradient")}
        read = {"values": values, "gradient": gradient, "statistics": statistics}
        totals = kernels.totals("sum_gradients", layout, **read)
        kernels.launch("find_trend", layout, totals=totals, statistics=statistics, trend=trend, **found)
        kernels.launch("propagate", layout, trend=trend, out=out, **read)
        return out, *found.values(), None, None, None


@functools.cache
def kernels_on(device: torch.device) -> BatchNormKernels | None:
    """Checked at their first use. None where torch's own kernels must take one group at a time."""
    if device.type != "cuda" or torch.version.cuda is None:  # ROCm also calls its devices cuda
        return None
    try:
        kernels = BatchNormKernels(Runtime(device, SOURCE))
        for dtype, tolerance in CHECK_TOLERANCE.items():
            if not (error := largest_error(kernels, dtype)) <= tolerance:
                raise BackendUnavailable(f"the CUDA kernels differ from torch's by {error:.3g} in {dtype}")
    except Exception as error:  # the bindings, their library finder and torch each raise their own kinds
        logger.warning("Grouped BatchNorm takes its groups one by one, which is slower on a GPU: %s", error)
        return None
    return kernels


@torch.enable_grad()
def largest_error(
    kernels: BatchNormKernels, dtype: torch.dtype, sizes: Sequence[int] = (6, 6, 5), cells: int = 11
) -> float:
    """Over the output, the gradients and the running statistics, each relative to its largest value. The
    reference is torch's BatchNorm of each group, in float64 on the CPU."""
    device, channels, random = kernels.runtime.device, 68, torch.Generator().manual_seed(0)
    values, gradient = torch.randn(2, sum(sizes), cells, cells, channels, generator=random).movedim(-1, 2)
    values = values + torch.arange(sum(sizes)).view(-1, 1, 1, 1)  # so that the groups differ
    values, gradient = values.to(dtype), (gradient + values / 10).to(dtype)
    layer, references = nn.BatchNorm2d(channels), [nn.BatchNorm2d(channels).double() for _ in sizes]
    weights = dict(zip(("weight", "bias"), torch.randn(2, channels, generator=random), strict=True))
    for module in (layer, *references):
        module.load_state_dict(module.state_dict() | weights)

    def results(inputs: Tensor, outputs: Tensor, layers: Sequence[Any]) -> list[Tensor]:
        (outputs * gradient.to(outputs)).sum().backward()
        assert inputs.grad is not None
        gradients = [sum(getattr(each, name).grad for each in layers) for name in weights]
        running = [sum(getattr(each, f"running_{name}") for each in layers) for name in ("mean", "var")]
        found: list[Any] = [outputs, inputs.grad, *gradients, *(total / len(layers) for total in running)]
        return [tensor.detach().cpu().double() for tensor in found]

    exact, there = values.double().requires_grad_(), values.to(device, copy=True).requires_grad_()
    parts = [reference(part) for reference, part in zip(references, exact.split(list(sizes)), strict=True)]
    expected = results(exact, torch.cat(parts), references)
    actual = results(there, kernels(there, layer.to(device), len(sizes)), [layer])
    errors = [
        (ours - right).abs().max() / right.abs().max() for ours, right in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())
