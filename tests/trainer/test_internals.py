"""Each private interface of torch, accelerate or DeepSpeed, so that an upgrade names what it broke."""

import ctypes
import os
import sys
from contextlib import closing, contextmanager

import pytest
import torch
from accelerate import PartialState

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.ranks import join_ranks
from conceptry.trainer.internals import torch as private
from conceptry.trainer.internals.accelerate import fresh_accelerate
from conceptry.trainer.internals.deepspeed import import_deepspeed, link_optimizer_state
from conceptry.trainer.training.setup import build_engine, build_network, set_up_run
from tests.running import job
from tests.warm import python

CPU = torch.device("cpu")


def test_every_batch_norm_has_the_one_base():
    kinds = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.SyncBatchNorm, torch.nn.InstanceNorm2d)
    assert [isinstance(kind(2), private.BatchNorm) for kind in kinds] == [True, True, True, False]


def test_a_list_of_tensors_is_copied():
    targets = [torch.zeros(2), torch.zeros(1)]
    private.copy_all(targets, [torch.ones(2), torch.full((1,), 3.0)])
    assert torch.cat(targets).tolist() == [1, 1, 3]


def test_torchs_openmp_is_found_through_its_library():
    assert ctypes.CDLL(private.NATIVE_LIBRARY).omp_get_max_threads() == torch.get_num_threads()


@pytest.mark.slow
def test_collectives_are_counted_in_a_fake_group():
    """In a process of its own, since this one may keep a group for DeepSpeed."""
    script = """
import torch, torch.distributed as dist
from conceptry.trainer.internals.torch import CollectiveCounter, fake_process_group
with fake_process_group(64), CollectiveCounter() as counter:
    dist.all_reduce(torch.zeros(5))
    dist.all_gather([torch.zeros(2) for _ in range(64)], torch.zeros(2))
print(counter.counts["calls"], counter.counts["bytes"])
"""
    assert python("-c", script).stdout == f"2 {4 * (5 + 64 * 2)}\n"


def test_the_direct_backward_call_gives_torchs_own_gradients_and_adds_them_up():
    def gradient_after(backward):
        inputs = torch.linspace(-1, 2, 7, requires_grad=True)
        for power in (2, 3):
            backward(torch.stack([inputs.pow(power).sum(), inputs.exp().mean()]), torch.tensor([0.3, 7.0]))
        return inputs.grad

    expected = gradient_after(lambda values, weights: values.dot(weights).backward())
    assert gradient_after(private.backward).equal(expected)


def test_the_direct_adamw_call_takes_torchs_own_steps():
    def weights_after(make_step):
        torch.manual_seed(0)
        layer = torch.nn.Linear(9, 5)
        groups = [{"params": [layer.weight], "weight_decay": 0.3}, {"params": [layer.bias], "lr": 0.5}]
        step = make_step(torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-3, fused=True))
        for index in range(6):
            layer.weight.grad = torch.randn(5, 9)
            layer.bias.grad = None if index in (0, 3) else torch.randn(5)
            step()
        return torch.cat([layer.weight.flatten(), layer.bias])

    assert weights_after(private.FusedAdamWStep).equal(weights_after(lambda optimizer: optimizer.step))


def test_accelerate_forgets_its_state_and_ignores_its_variables(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DEBUG_MODE", "1")
    for name in ("meta", "cpu"):
        with fresh_accelerate(torch.device(name), None):
            assert (PartialState().device.type, PartialState().debug) == (name, False)
    assert os.environ["ACCELERATE_DEBUG_MODE"] == "1"


@pytest.fixture
def zero_after_a_step(digits, tmp_path):
    @contextmanager
    def engine_of(strategy, pixel=0.5):
        config = load_config(*job("digits-cbm", digits, tmp_path, {"train.strategy": strategy}))
        with join_ranks("cpu", need_group=True) as ranks:
            network = build_network(config, set_up_run(config, ranks).network_config, ranks)
            with closing(build_engine(config, ranks, network)) as engine:
                concepts, rows = torch.ones(64, 5), torch.arange(64)
                batch = Batch(torch.full((64, 3, 8, 8), pixel), concepts, concepts.bool(), rows % 10, rows)
                engine.step([batch], 0, dict.fromkeys(("backbone", "encoder", "head"), 0.1))
                yield engine

    return engine_of


def test_zero_needs_neither_transformers_nor_a_compiler(zero_after_a_step, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with zero_after_a_step("zero3") as engine:
        assert engine.kind == "DeepSpeedEngine"
    from deepspeed.comm.torch import build_shm_op

    assert build_shm_op() is None


def test_zero3_gives_torchs_linear_function_back(zero_after_a_step):
    with zero_after_a_step("zero3"):
        pass
    assert torch.nn.functional.linear is torch._C._nn.linear


@pytest.mark.slow
def test_zero_does_not_load_torchs_compiler(digits, tmp_path):
    keys = job("digits-cbm", digits, tmp_path, {"train.strategy": "zero2", "train.max_steps": 1})
    script = f"import sys, conceptry; conceptry.train(*{keys}); print(*sys.modules)"
    loaded = python("-c", script).stdout.split()
    assert "deepspeed.runtime.zero.muon.original_muon" in loaded
    assert "torch._inductor.compile_fx" not in loaded


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_deepspeed_does_not_hide_a_gradient_that_is_not_finite(zero_after_a_step, strategy):
    with zero_after_a_step(strategy, pixel=float("nan")) as engine:
        state = engine.network_state()
    assert state["model.concept_layer.weight"].isnan().all()


def test_every_parameter_group_is_linked_to_its_optimizer_state(zero_after_a_step):
    with zero_after_a_step("zero2") as engine:
        link_optimizer_state(engine.module)
        read = import_deepspeed(CPU).utils.safe_get_full_optimizer_state
        for parameter in engine.trained.values():
            assert read(parameter, "exp_avg").shape == parameter.shape
