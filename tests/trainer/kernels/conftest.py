import pytest
import torch

from conceptry.trainer.kernels import Sampler, sampler
from conceptry.trainer.kernels.cpu import ISA_FLAGS, CpuChain, supported_isas
from conceptry.trainer.kernels.cuda import CudaChain
from tests.trainer.kernels.emulator import Emulator, host_library
from tests.trainer.kernels.problems import CPU

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture
def emulator(monkeypatch):
    return Emulator(monkeypatch, host_library())


@pytest.fixture(params=["reference", *ISA_FLAGS, "emulated", pytest.param("gpu", marks=needs_gpu)])
def make_sampler(request, monkeypatch):
    """Builds a Sampler from settings, on each implementation in turn."""
    name = request.param
    if name == "gpu":
        return lambda settings: Sampler(settings, "cuda", torch.device("cuda"))
    if name == "reference":
        return lambda settings: Sampler(settings, "reference", CPU)
    if name == "emulated":
        runtime = request.getfixturevalue("emulator").runtime
        monkeypatch.setattr(sampler, "CpuChain", lambda settings: CudaChain(settings, runtime))
    elif name in supported_isas():
        monkeypatch.setattr(sampler, "CpuChain", lambda settings: CpuChain(settings, name))
    else:
        pytest.skip(f"this processor has no {name}")
    return lambda settings: Sampler(settings, "cpu", CPU)
