import shutil

import pytest
import torch

from conceptry.trainer.kernels import BackendUnavailable, ChainSettings, Sampler, cpu
from tests.trainer.kernels.problems import CPU, assert_near, problem, sample


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("own_threads", [False, True])
@pytest.mark.parametrize("form", ["direct", "hidden"])
def test_threads_and_batches_change_no_bit(form, own_threads, set_threads, monkeypatch):
    if own_threads:
        monkeypatch.setattr(cpu, "_torch_thread_pool", lambda: None)
    z, weights, ids = problem(150, 133, 301)
    sampler = Sampler(ChainSettings(form=form), "cpu", CPU)
    set_threads(1)
    expected = sample(sampler, z, weights, ids)
    for threads in (2, 3, 7):
        set_threads(threads)
        assert torch.equal(sample(sampler, z, weights, ids), expected)
        assert torch.equal(sample(sampler, z[37:40], weights, ids[37:40]), expected[37:40])


@pytest.mark.parametrize(
    ("capability", "best"),
    [("AVX512", "avx512"), ("AVX2", "avx2"), ("DEFAULT", "portable"), ("SVE256", "portable")],
)
def test_the_variant_follows_the_processor(capability, best, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert cpu.supported_isas()[0] == best


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
@pytest.mark.parametrize("form", ["direct", "hidden"])
def test_clang_builds_the_same_kernel(form, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    inputs, settings = problem(70, 37, 101), ChainSettings(form=form)
    found, expected = (sample(Sampler(settings, name, CPU), *inputs) for name in ("cpu", "reference"))
    assert_near(found, expected)


def test_a_node_with_no_compiler_needs_a_warm_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    Sampler(ChainSettings(), "cpu", CPU)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Sampler(ChainSettings(), "auto", CPU).backend == "cpu"
    monkeypatch.setenv("CONCEPTRY_CACHE", str(tmp_path))
    with pytest.raises(BackendUnavailable, match=r"install g\+\+"):
        Sampler(ChainSettings(), "cpu", CPU)
