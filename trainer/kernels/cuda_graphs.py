"""One CUDA graph for each form of the chain, with the fixed buffers that it reads and writes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from conceptry.trainer.kernels.chain import ChainSettings, EnergyWeights, GramFactors
from conceptry.trainer.kernels.cuda_runtime import BLOCK_THREADS, POINTERS, Arguments, Runtime

ALIGNMENT = 8  # columns: 16 bytes of bf16, as tensor cores and vector loads need


class ChainGraph(ABC):
    """Inputs are copied into the buffers before each replay, so it sees current weights and a fresh key.

    A buffer named in POINTERS is handed to the kernels. Padded weights are zero, so padding has no effect.
    """

    def __init__(
        self, runtime: Runtime, settings: ChainSettings, rows: int, weight_shape: torch.Size
    ) -> None:
        self.runtime, self.settings, self.rows = runtime, settings, rows
        self.hidden, self.width = (math.ceil(size / ALIGNMENT) * ALIGNMENT for size in weight_shape)
        self.key = self._zeros(1, dtype=torch.int64)
        self.sample_ids = self._zeros(rows, dtype=torch.int64)
        self.bias, self.scale = self._zeros(self.hidden), self._zeros(self.hidden)
        self.z = self._zeros(rows, self.width)
        self.weight = self._zeros(self.hidden, self.width, dtype=self._product_dtype())
        self.v = self._zeros(rows, self.hidden, dtype=self._product_dtype())
        self.out = self.z
        self._allocate()
        self._arguments = Arguments(
            **{name: getattr(self, name).data_ptr() for name in POINTERS if hasattr(self, name)},
            width=self.width // 4,
            hidden=self.hidden // 4,
            steps=settings.steps,
            drift=settings.drift,
            noise_std=settings.noise_std,
            clip=settings.clip or math.inf,
        )
        self._replay: Callable[[], None] = runtime.capture(self._enqueue)

    def run(self, z: Tensor, weights: EnergyWeights, key: int, sample_ids: Tensor) -> Tensor:
        hidden, width = weights.weight.shape
        # fill_ passes the value as a launch argument: no host memory has to outlive this call.
        self.key.fill_(key - 2**64 if key >= 2**63 else key)
        self.sample_ids.copy_(sample_ids)
        self.weight[:hidden, :width].copy_(weights.weight)
        self.bias[:hidden].copy_(weights.bias)
        torch.div(weights.scale, weights.concepts, out=self.scale[:hidden])
        self.z[:, :width].copy_(z)
        if width < self.width:
            self.z[:, width:].zero_()  # a NaN left by an earlier chain would survive its zero weight
        self._replay()
        return self.out[:, :width].clone(memory_format=torch.contiguous_format)

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def _enqueue(self) -> None:
        """Launch the chain. This must allocate nothing and read nothing back."""

    def _product_dtype(self) -> torch.dtype:
        return torch.float32

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.runtime.device)

    def _launch(self, kernel: str, step: int, columns: int) -> None:
        self.runtime.launch(kernel, self._arguments, step, self.rows, columns // 4)


class DirectGraph(ChainGraph):
    """Three launches a step; four with clipping or bf16. z itself always stays in float32."""

    def _product_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.settings.precision == "bf16" else torch.float32

    def _allocate(self) -> None:
        self.gradient = self._zeros(self.rows, self.width, dtype=self.weight.dtype)
        self.z_rounded = torch.zeros_like(self.gradient) if self.settings.precision == "bf16" else self.z

    def _enqueue(self) -> None:
        settings = self.settings
        if self.z_rounded is not self.z:
            self.z_rounded.copy_(self.z)
        for t in range(settings.steps):
            torch.mm(self.z_rounded, self.weight.T, out=self.v)
            if settings.precision == "fp32" and settings.clip is None:
                self._launch("activate_and_diffuse", t, max(self.hidden, self.width))
                self.z.addmm_(self.v, self.weight, alpha=settings.drift)
            else:
                self._launch(f"activate_{settings.precision}", t, self.hidden)
                torch.mm(self.v, self.weight, out=self.gradient)
                self._launch(f"update_{settings.precision}", t, self.width)


class HiddenGraph(ChainGraph):
    """Two launches a step. Always float32: the products are small, and lifting back to z cancels digits."""

    def load_factors(self, factors: GramFactors) -> None:
        units = len(factors.gram)
        self.mixing[:units, :units].copy_(factors.gram)
        self.mixing[self.hidden : self.hidden + units, :units].copy_(factors.lower.T)
        self.inverse[:units, :units].copy_(factors.inverse)
        self.usable.copy_(factors.usable)

    def _allocate(self) -> None:
        self.moves = self._zeros(self.rows, 2 * self.hidden)
        self.mixing = self._zeros(2 * self.hidden, self.hidden)  # G above Lᵀ, for both moves in one product
        self.inverse = self._zeros(self.hidden, self.hidden)
        self.drifted, self.walked = torch.zeros_like(self.v), torch.zeros_like(self.v)
        self.out = torch.zeros_like(self.z)
        self.usable = self._zeros(dtype=torch.bool).fill_(True)

    def _enqueue(self) -> None:
        torch.mm(self.z, self.weight.T, out=self.v)
        for t in range(self.settings.steps):
            if t > 0:
                self.v.addmm_(self.moves, self.mixing)
            self._launch("hidden_moves", t, self.hidden)
        self._launch("free_noise", 0, self.width)
        torch.mm(self.out, self.weight.T, out=self.v)
        self.walked.addmm_(self.v, self.inverse.T, alpha=-1)
        self.drifted.addmm_(self.walked, self.inverse)
        self.out.addmm_(self.drifted, self.weight)
        self.runtime.launch("finish_or_fall_back", self._arguments, 0, self.rows, BLOCK_THREADS)
