"""Both forms of the chain in plain PyTorch, on any device. The other back ends are checked against this."""

import math

import torch
from torch import Tensor

from conceptry.trainer.kernels.chain import ChainSettings, EnergyWeights, Form, GramFactors, factorize
from conceptry.trainer.kernels.philox import keyed_noise


class ReferenceChain:
    """A `Chain` in plain PyTorch, which is slow but runs anywhere."""

    def __init__(self, settings: ChainSettings) -> None:
        self.settings = settings
        self.fallbacks = 0

    def run(self, z: Tensor, weights: EnergyWeights, key: int, sample_ids: Tensor, form: Form) -> Tensor:
        if form == "hidden":
            factors = factorize(weights.weight)
            if factors.usable:
                return self._hidden(z, weights, key, sample_ids, factors)
            self.fallbacks += 1
        return self._direct(z, weights, key, sample_ids)

    def _direct(self, z: Tensor, weights: EnergyWeights, key: int, sample_ids: Tensor) -> Tensor:
        settings = self.settings
        for t in range(settings.steps):
            gradient = _slope(torch.addmm(weights.bias, z, weights.weight.T), weights) @ weights.weight
            if settings.clip is not None:
                gradient = gradient.clamp(-settings.clip, settings.clip)
            noise = keyed_noise(key, sample_ids, z.shape[1], t)
            z = z + settings.drift * gradient + settings.noise_std * noise
        return z

    def _hidden(
        self, z: Tensor, weights: EnergyWeights, key: int, sample_ids: Tensor, factors: GramFactors
    ) -> Tensor:
        """Walk v = Wz + b, then lift the walk back to z.

        The rows of Q = L⁻¹W are orthonormal. The walk fixes the noise along them, and `free`
        supplies the rest: the total is free + Qᵀ(walked - Q free).
        """
        settings, weight = self.settings, weights.weight
        v = torch.addmm(weights.bias, z, weight.T)
        drifted, walked = torch.zeros_like(v), torch.zeros_like(v)
        for t in range(settings.steps):
            drift = settings.drift * _slope(v, weights)
            noise = settings.noise_std * keyed_noise(key, sample_ids, v.shape[1], t)
            v = v + drift @ factors.gram + noise @ factors.lower.T
            drifted += drift
            walked += noise
        total_std = settings.noise_std * math.sqrt(settings.steps)
        free = total_std * keyed_noise(key, sample_ids, z.shape[1], settings.steps)
        correction = (walked - free @ weight.T @ factors.inverse.T) @ factors.inverse
        return z + free + (drifted + correction) @ weight


def _slope(v: Tensor, weights: EnergyWeights) -> Tensor:
    """The energy's derivative with respect to v = Wz + b."""
    gate = v.sigmoid()
    return gate * (1 + v * (1 - gate)) * (weights.scale / weights.concepts)
