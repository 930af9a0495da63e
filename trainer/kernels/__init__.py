"""The Langevin chain of EE-CBM, and grouped BatchNorm on a GPU. These need only torch and cuda-bindings."""

from conceptry.trainer.kernels.chain import BackendUnavailable, ChainSettings, EnergyWeights
from conceptry.trainer.kernels.philox import normal_noise
from conceptry.trainer.kernels.sampler import Backend, Sampler, available_backends

__all__ = [
    "Backend",
    "BackendUnavailable",
    "ChainSettings",
    "EnergyWeights",
    "Sampler",
    "available_backends",
    "normal_noise",
]
