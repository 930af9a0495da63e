"""The CUDA back end: a graph for each shape, and a check against the reference before its first use."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from conceptry.trainer.kernels.chain import BackendUnavailable, ChainSettings, EnergyWeights, Form, factorize
from conceptry.trainer.kernels.cuda_graphs import ChainGraph, DirectGraph, HiddenGraph
from conceptry.trainer.kernels.cuda_runtime import Runtime
from conceptry.trainer.kernels.philox import keyed_noise, step_key
from conceptry.trainer.kernels.reference import ReferenceChain

MAX_GRAPHS = 8  # a run has few batch sizes: full and last, for training and for validation
# On the check's chain, drift and noise each move z by about 1, so a fault shows as an error of that order.
# The float32 bound leaves room for TF32, which torch may have been told to use.
CHECK_TOLERANCE = {"fp32": 1e-2, "bf16": 6e-2}


class CudaChain:
    """A `Chain` that replays a CUDA graph. It keeps the graphs of the latest few shapes."""

    def __init__(self, settings: ChainSettings, runtime: Runtime) -> None:
        self.settings, self.runtime = settings, runtime
        self._graphs: dict[tuple[object, ...], ChainGraph] = {}  # least recently used first
        with runtime.selected(), torch.inference_mode(False):
            self._fallbacks = torch.zeros((), dtype=torch.int64, device=runtime.device)
            self._fallbacks_seen = runtime.host_counter()

    @property
    def fallbacks(self) -> int:
        """As far as the GPU has got: reading this does not wait for it."""
        return int(self._fallbacks_seen)

    def run(self, z: Tensor, weights: EnergyWeights, key: int, sample_ids: Tensor, form: Form) -> Tensor:
        # Buffers made under inference mode, in validation, could not be written to in training.
        with self.runtime.selected(), torch.inference_mode(False):
            if self.runtime.capturing():
                raise RuntimeError(
                    "the Langevin chain cannot be part of another CUDA graph: noise would repeat"
                )
            graph = self._graph(form, len(z), weights.weight.shape)
            if isinstance(graph, HiddenGraph):
                factors = factorize(weights.weight)
                graph.load_factors(factors)
                self._fallbacks_seen.copy_(self._fallbacks.add_(~factors.usable), non_blocking=True)
            return graph.run(z, weights, key, sample_ids)

    def _graph(self, form: Form, rows: int, weight_shape: torch.Size) -> ChainGraph:
        shape = (form, rows, *weight_shape)
        kind = HiddenGraph if form == "hidden" else DirectGraph
        graph = self._graphs.pop(shape, None) or kind(self.runtime, self.settings, rows, weight_shape)
        self._graphs[shape] = graph
        if len(self._graphs) > MAX_GRAPHS:  # a capture has just waited for the GPU, so the oldest is idle
            del self._graphs[next(iter(self._graphs))]
        return graph


def open_cuda(settings: ChainSettings, device: torch.device) -> CudaChain:
    if not _gpu_present():
        raise BackendUnavailable("torch finds no NVIDIA GPU")
    try:
        index = torch.cuda.current_device() if device.index is None else device.index
        return CudaChain(settings, _checked_runtime(index, ChainSettings(precision=settings.precision)))
    except BackendUnavailable:
        raise
    except Exception as error:  # the bindings, their library finder and torch each raise their own kinds
        raise BackendUnavailable(f"the CUDA kernel failed on {device}: {error!r}") from error


def _gpu_present() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()  # ROCm also calls its devices cuda


@functools.cache
def _checked_runtime(index: int, settings: ChainSettings) -> Runtime:
    runtime = Runtime(torch.device("cuda", index))
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        check_against_reference(runtime, settings)
    return runtime


def check_against_reference(runtime: Runtime, settings: ChainSettings) -> None:
    """Run every kernel of this precision, and replay each graph with new weights and a new key."""
    settings = replace(settings, steps=3, step_size=0.5, noise_scale=1.0, form="auto")
    trials: list[tuple[Form, float | None]] = [("direct", None), ("direct", 0.5), ("hidden", None)]
    for form, clip in trials:
        trial = replace(settings, clip=clip)
        chain, reference = CudaChain(trial, runtime), ReferenceChain(trial)
        for step in range(3):
            key = step_key(0, step)
            z, weights, ids = _check_problem(key, singular=step == 1)
            device = runtime.device
            actual = chain.run(z.to(device), weights.to(device), key, ids.to(device), form)
            error = float((actual.cpu() - reference.run(z, weights, key, ids, form)).abs().max())
            if not error <= CHECK_TOLERANCE[settings.precision]:
                raise BackendUnavailable(
                    f"the CUDA kernel differs from the reference by {error:.3g} on {runtime.device} "
                    f"({form} form, {settings.precision}, clip {clip}, call {step + 1})"
                )


def _check_problem(key: int, singular: bool) -> tuple[Tensor, EnergyWeights, Tensor]:
    """Awkward sizes, drawn without touching torch's global generator."""
    rows, hidden, width = 5, 13, 37
    ids = torch.arange(rows) * (2**33 + 1)
    values = keyed_noise(key, torch.arange(hidden + rows), width + 2, stream=99)
    weight = values[:hidden, :width] / width**0.5
    if singular:
        weight[1] = weight[0]
    bias, scale = values[:hidden, width:].T
    return values[hidden:, :width], EnergyWeights(weight, bias, 6 * scale, 2), ids
