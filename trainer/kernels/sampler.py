"""The one entry point to the chain: it picks a back end, checks the inputs, and reports fallbacks."""

import logging
from typing import Literal

import torch
from torch import Tensor

from conceptry.trainer.kernels.chain import BackendUnavailable, Chain, ChainSettings, EnergyWeights
from conceptry.trainer.kernels.cpu import CpuChain
from conceptry.trainer.kernels.cuda import open_cuda
from conceptry.trainer.kernels.philox import step_key
from conceptry.trainer.kernels.reference import ReferenceChain

logger = logging.getLogger(__name__)

Backend = Literal["auto", "reference", "cpu", "cuda"]
NATIVE_BACKENDS = ("cuda", "cpu")  # each is named for the type of device that it runs on


class Sampler:
    """Runs the Langevin chain. A named back end that cannot run raises `BackendUnavailable`.

    `backend` is the one in use; `skipped` holds the faster ones that `auto` passed over, with the reasons.
    """

    def __init__(self, settings: ChainSettings, backend: Backend, device: torch.device) -> None:
        self.settings = settings
        self.device = torch.device(device)
        self.skipped: dict[str, str] = {}
        self.backend: str = backend
        if backend == "auto":
            self.backend, self._chain = self._open_fastest()
        else:
            self._chain = _open(backend, settings, self.device)
        self._fallback_reported = False

    @property
    def fallbacks(self) -> int:
        """How many calls left the hidden-space form for the direct one. On CUDA the count lags."""
        return self._chain.fallbacks

    def __call__(
        self, z: Tensor, weights: EnergyWeights, *, seed: int, step: int, sample_ids: Tensor
    ) -> Tensor:
        """The end of each row's chain, (B, d) float32, with no gradient. The inputs are left as they are."""
        _check_inputs(z, weights, sample_ids, self.device)
        form = self.settings.form_for(*weights.weight.shape)
        key = step_key(seed, step)
        start, weight, bias, scale = (tensor.detach().float().contiguous() for tensor in (z, *weights[:3]))
        if len(z) == 0 or self.settings.steps == 0:
            return start.clone()
        ids = sample_ids.to(z.device, torch.int64, non_blocking=z.is_cuda).contiguous()
        with torch.autocast("cuda" if z.is_cuda else "cpu", enabled=False):
            end = self._chain.run(start, EnergyWeights(weight, bias, scale, weights.concepts), key, ids, form)
        if self.fallbacks and not self._fallback_reported:
            self._fallback_reported = True
            logger.warning(
                "The energy's weights are ill-conditioned or not finite (seen at step %d). While they are, "
                "the Langevin chain takes its slower direct form, which samples the same distribution.",
                step,
            )
        return end

    def _open_fastest(self) -> tuple[str, Chain]:
        native = self.device.type
        if native in NATIVE_BACKENDS:
            try:
                return native, _open(native, self.settings, self.device)
            except BackendUnavailable as error:
                self.skipped[native] = str(error)
                logger.warning("The Langevin chain falls back to its slow PyTorch reference: %s", error)
        return "reference", ReferenceChain(self.settings)


def available_backends(device: torch.device) -> dict[str, str | None]:
    """Each back end's name, with None if it runs on `device` and otherwise the reason. This compiles."""
    reasons: dict[str, str | None] = {}
    for name in (*NATIVE_BACKENDS, "reference"):
        try:
            _open(name, ChainSettings(), torch.device(device))
            reasons[name] = None
        except BackendUnavailable as error:
            reasons[name] = str(error)
    return reasons


def _open(name: str, settings: ChainSettings, device: torch.device) -> Chain:
    if name == "reference":
        return ReferenceChain(settings)
    if name not in NATIVE_BACKENDS:
        raise BackendUnavailable(f"there is no back end {name!r}: choose auto, reference, cpu or cuda")
    if name != device.type:
        raise BackendUnavailable(f"the {name} kernel needs a {name} device, and this one is {device}")
    return open_cuda(settings, device) if name == "cuda" else CpuChain(settings)


def _check_inputs(z: Tensor, weights: EnergyWeights, sample_ids: Tensor, device: torch.device) -> None:
    """The native kernels take raw pointers, so nothing of the wrong shape or device may reach them."""
    shapes = [tuple(tensor.shape) for tensor in (z, *weights[:3], sample_ids)]
    fits = z.dim() == weights.weight.dim() == 2 and weights.weight.numel() > 0
    if fits:
        (rows, width), hidden = z.shape, len(weights.weight)
        fits = shapes[1:] == [(hidden, width), (hidden,), (hidden,), (rows,)]
    if not fits:
        raise ValueError(f"expected z (B, d), weight (H, d), bias (H,), scale (H,), ids (B,), not {shapes}")
    if weights.concepts < 1:
        raise ValueError(f"the energy needs at least one concept, not {weights.concepts}")
    for tensor in (z, *weights[:3]):
        other_gpu = device.type == "cuda" and device.index not in (None, tensor.device.index)
        if tensor.device.type != device.type or tensor.device != z.device or other_gpu:
            raise ValueError(f"the sampler was made for {device}, and got a tensor on {tensor.device}")
