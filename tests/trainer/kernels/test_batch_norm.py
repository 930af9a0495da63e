"""Grouped BatchNorm's CUDA kernels: emulated, and on a GPU if there is one."""

import copy
import ctypes
from unittest.mock import patch

import pytest
import timm
import torch
from torch import nn

from conceptry.trainer.distributed import batch_norm as grouping
from conceptry.trainer.distributed.batch_norm import Groups, group_batch_norms
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.kernels import batch_norm
from conceptry.trainer.kernels.batch_norm import (
    SOURCE,
    Arguments,
    BatchNormKernels,
    kernels_on,
    largest_error,
)
from tests.trainer.kernels.conftest import needs_gpu
from tests.trainer.kernels.emulator import Emulator, host_library
from tests.trainer.kernels.problems import CPU

LAST = torch.channels_last


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=needs_gpu)])
def kernels(request, monkeypatch):
    if request.param == "gpu":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return kernels_on(torch.device("cuda", 0))
    library = host_library(name=SOURCE.stem)
    assert ctypes.sizeof(Arguments) == library.arguments_size()
    return BatchNormKernels(Emulator(monkeypatch, library, SOURCE).runtime)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
@pytest.mark.parametrize(("sizes", "cells"), [((6, 6, 5), 11), ((3, 3), 1), ((3, 2, 2), 23)])
def test_outputs_gradients_and_running_statistics_match_float64(kernels, dtype, bound, sizes, cells):
    assert 0 < largest_error(kernels, dtype, sizes, cells) < bound


def test_a_small_variance_beside_a_large_mean_is_kept(kernels):
    layer = nn.BatchNorm2d(4, momentum=1).to(kernels.runtime.device)
    values = (1000 + 0.01 * torch.randn(8, 4, 9, 9)).contiguous(memory_format=LAST)
    kernels(values.to(kernels.runtime.device), layer, 2)
    exact = values.double().unflatten(0, (2, 4)).var((1, 3, 4)).mean(0)
    torch.testing.assert_close(layer.running_var.cpu().double(), exact, rtol=1e-4, atol=0)


def test_a_group_gets_the_same_bits_on_any_rank_and_keeps_a_fault_to_itself(kernels):
    layer = nn.BatchNorm2d(8).to(kernels.runtime.device)
    values = torch.randn(16, 8, 12, 12).to(kernels.runtime.device, torch.bfloat16, memory_format=LAST)
    values[0, 0, 0, 0] = torch.inf
    whole = kernels(values, layer, 4)
    assert whole[8:].equal(kernels(values[8:], layer, 2))
    assert whole.isnan().sum() == whole[:4, 0].isnan().sum() == 4 * 12 * 12


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_a_backbone_takes_the_same_step_as_by_the_loop(kernels, name):
    torch.manual_seed(0)
    looped, pixels = timm.create_model(name, num_classes=0).to(memory_format=LAST), torch.randn(14, 3, 40, 40)
    for weight in looped.parameters():
        nn.init.normal_(weight, 1, 0.1) if weight.ndim == 1 else None  # timm starts some at zero
    group_batch_norms(looped, Groups.of(14, 4, Ranks(CPU)))
    fused = copy.deepcopy(looped).to(kernels.runtime.device)
    looped.double()(pixels.double()).square().mean().backward()
    with (
        patch.object(grouping, "kernels_on", lambda device: kernels),
        patch.object(grouping.GroupedBatchNorm, "_within_rank", side_effect=AssertionError),
    ):
        fused(pixels.to(kernels.runtime.device, memory_format=LAST)).square().mean().backward()
    for model in (fused, looped):
        torch.optim.SGD(model.parameters(), lr=1).step()
    expected = {key: value.to(fused.state_dict()[key]) for key, value in looped.state_dict().items()}
    torch.testing.assert_close(fused.state_dict(), expected, rtol=1e-4, atol=1e-4)


def test_what_the_kernels_cannot_read_is_left_to_torch():
    values, layer = torch.randn(4, 8, 3, 3).contiguous(memory_format=LAST), nn.BatchNorm2d(8)
    unaligned = torch.randn(1 + values.numel())[1:].view(4, 3, 3, 8).movedim(-1, 1)
    assert BatchNormKernels.fit(values, layer)
    for other in (values.contiguous(), values.half(), values[:, :, 0], values[:, :, 0, 0], unaligned):
        assert not BatchNormKernels.fit(other, layer)
    for other in (nn.BatchNorm2d(8, affine=False), nn.BatchNorm2d(8).bfloat16(), nn.BatchNorm2d(4)):
        assert not BatchNormKernels.fit(values, other)
    assert not BatchNormKernels.fit(values[:, :6].contiguous(memory_format=LAST), nn.BatchNorm2d(6))


@pytest.mark.parametrize("faulty", [False, True])
def test_faulty_kernels_are_found_at_first_use_and_named(faulty, monkeypatch, tmp_path, caplog):
    source = SOURCE.read_text()
    (tmp_path / SOURCE.name).write_text(source.replace("  __syncthreads();\n", "") if faulty else source)
    runtime = Emulator(monkeypatch, host_library(tmp_path, SOURCE.stem), SOURCE).runtime
    monkeypatch.setattr(batch_norm, "Runtime", lambda device, source: runtime)
    state = torch.get_rng_state()
    assert (kernels_on.__wrapped__(torch.device("cuda", 0)) is None) == faulty
    assert ("differ from torch's" in caplog.text) == faulty
    assert torch.get_rng_state().equal(state)
