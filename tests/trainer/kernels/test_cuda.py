"""What is particular to CUDA. test_chain.py also runs it, emulated and on a GPU if there is one."""

import ctypes
import re
from dataclasses import replace

import pytest
import torch

from conceptry.trainer.kernels import BackendUnavailable, ChainSettings, Sampler, batch_norm, cuda
from conceptry.trainer.kernels.cuda import MAX_GRAPHS, CudaChain, check_against_reference
from conceptry.trainer.kernels.cuda_runtime import SOURCE, Arguments, compile_cubin
from tests.trainer.kernels.emulator import Emulator, host_library
from tests.trainer.kernels.problems import CPU, assert_near, autograd_chain, problem, sample

pytest.importorskip("cuda.bindings", reason="only the CUDA builds of torch install it")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(chain, rows=3, form="direct"):
    z, weights, ids = problem(rows, 5, 13)
    return chain.run(z, weights, 1, ids, form)


@pytest.mark.parametrize("source", [SOURCE, batch_norm.SOURCE], ids=lambda source: source.stem)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_source_compiles_with_no_spills(architecture, source):
    cubin, log = compile_cubin(architecture, ["--ptxas-options=-v", "--no-cache"], source)
    kernels = re.findall(r"^KERNEL (\w+)", source.read_text(), re.MULTILINE)
    usage = re.findall(
        r"for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log
    )
    assert cubin.startswith(b"\x7fELF")
    assert kernels
    assert sorted(usage) == [(kernel, "0", "0", "0") for kernel in sorted(kernels)]
    assert "warning" not in log


def test_an_unknown_architecture_is_named():
    with pytest.raises(BackendUnavailable, match="sm_11"):
        compile_cubin("sm_11")


def test_python_and_cuda_agree_on_the_size_of_the_arguments():
    assert ctypes.sizeof(Arguments) == host_library().arguments_size()


@pytest.mark.parametrize(
    "make_sampler", ["emulated", pytest.param("gpu", marks=[pytest.mark.gpu, needs_gpu])], indirect=True
)
@pytest.mark.parametrize("clip", [None, 0.3])
def test_bf16_products_round_only_the_drift(make_sampler, clip):
    settings = ChainSettings(steps=4, step_size=0.1, clip=clip, form="direct", precision="bf16")
    for shape in [(3, 5, 17), (9, 521, 6), (2, 67, 515)]:
        inputs = problem(*shape)
        found, expected = sample(make_sampler(settings), *inputs), autograd_chain(settings, *inputs)
        drift = expected - autograd_chain(replace(settings, clip=1e-30), *inputs)
        # bf16 keeps eight bits, and a step rounds five times.
        assert 1e-4 < (found - expected).norm() / drift.norm() < 5 * 2**-8


@pytest.mark.parametrize(
    ("options", "form", "launches"), [({}, "direct", 3), ({"clip": 1.0}, "direct", 4), ({}, "hidden", 2)]
)
def test_launches_in_a_step(emulator, options, form, launches):
    for steps in (5, 6):
        run(CudaChain(ChainSettings(steps=steps, **options), emulator.runtime), form=form)
    shorter, longer = emulator.graphs
    assert len(longer.nodes) - len(shorter.nodes) == launches


def test_graphs_are_reused_and_the_least_recent_is_dropped(emulator):
    chain = CudaChain(ChainSettings(steps=1), emulator.runtime)
    for rows in range(2, MAX_GRAPHS + 2):
        run(chain, 1)
        run(chain, rows)
    assert len(emulator.graphs) == MAX_GRAPHS + 1
    run(chain, 1)
    run(chain, 2)
    assert len(emulator.graphs) == MAX_GRAPHS + 2


def test_capture_by_a_caller_is_refused(emulator):
    chain = CudaChain(ChainSettings(), emulator.runtime)
    emulator.capturing = object()
    with pytest.raises(RuntimeError, match="noise would repeat"):
        run(chain)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_first_use_check_passes_and_keeps_off_the_global_generator(emulator, precision):
    state = torch.get_rng_state()
    check_against_reference(emulator.runtime, ChainSettings(precision=precision))
    assert len(emulator.graphs) == 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("v * (1.f - gate)", "v * gate"),
        ("philox(words, *chain.key)", "philox(words, 0)"),
        ("__syncthreads();", ""),
    ],
)
def test_a_faulty_kernel_falls_back_loudly(right, wrong, tmp_path, monkeypatch, caplog):
    (tmp_path / SOURCE.name).write_text(SOURCE.read_text().replace(right, wrong))
    runtime = Emulator(monkeypatch, host_library(tmp_path)).runtime
    monkeypatch.setattr(cuda, "Runtime", lambda device: runtime)
    monkeypatch.setattr(cuda, "_checked_runtime", cuda._checked_runtime.__wrapped__)
    monkeypatch.setattr(cuda, "_gpu_present", lambda: True)
    gpu = torch.device("cuda:0")
    with pytest.raises(BackendUnavailable, match="differs from the reference"):
        Sampler(ChainSettings(), "cuda", gpu)
    assert Sampler(ChainSettings(), "auto", gpu).backend == "reference"
    assert "differs from the reference" in caplog.text


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("form", ["direct", "hidden"])
def test_a_replay_never_waits_and_follows_the_current_stream(form):
    gpu, settings = torch.device("cuda"), ChainSettings(form=form)
    inputs = problem(128, 208, 512)
    z, weights, ids = (value.to(gpu) for value in inputs)
    sampler = Sampler(settings, "cuda", gpu)
    sampler(z, weights, seed=0, step=0, sample_ids=ids)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            found = sampler(z, weights, seed=0, step=1, sample_ids=ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_near(found.cpu(), sample(Sampler(settings, "reference", CPU), *inputs, seed=0, step=1))
