import subprocess
import sys

import pytest
import torch

from conceptry.trainer.kernels import BackendUnavailable, ChainSettings, Sampler, available_backends
from tests.trainer.kernels.problems import CPU, problem, sample


def test_auto_takes_the_native_kernel():
    sampler = Sampler(ChainSettings(), "auto", CPU)
    assert (sampler.backend, sampler.skipped) == ("cpu", {})
    reasons = available_backends(CPU)
    assert reasons["cpu"] is reasons["reference"] is None
    assert "needs a cuda device" in reasons["cuda"]


@pytest.mark.parametrize(
    ("compiler", "cause"), [("/no/such/compiler", "cannot compile"), ("false", "failed")]
)
def test_a_broken_compiler_is_an_error_if_named_and_loud_if_auto(compiler, cause, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BackendUnavailable, match=cause):
        Sampler(ChainSettings(), "cpu", CPU)
    sampler = Sampler(ChainSettings(), "auto", CPU)
    assert sampler.backend == "reference"
    assert cause in sampler.skipped["cpu"]
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("backend", "cause"), [("cuda", "needs a cuda device"), ("tpu", "no back end 'tpu'")]
)
def test_a_back_end_that_cannot_run_is_an_error(backend, cause):
    with pytest.raises(BackendUnavailable, match=cause):
        Sampler(ChainSettings(), backend, CPU)


@pytest.mark.parametrize(
    ("settings", "hidden", "width", "form"),
    [
        ({}, 96, 512, "hidden"),
        ({}, 208, 2048, "hidden"),
        ({}, 1792, 512, "direct"),
        ({}, 500, 512, "direct"),
        ({}, 1024, 2048, "direct"),
        ({"clip": 1.0}, 96, 512, "direct"),
        ({"steps": 3}, 96, 512, "direct"),
        ({"form": "direct"}, 96, 512, "direct"),
        ({"form": "hidden"}, 500, 512, "hidden"),
    ],
)
def test_the_form_follows_from_the_shape(settings, hidden, width, form):
    assert ChainSettings(**settings).form_for(hidden, width) == form


@pytest.mark.parametrize(
    "bad",
    [
        {"steps": -1},
        {"step_size": float("nan")},
        {"noise_scale": -1},
        {"clip": 0},
        {"form": "fast"},
        {"precision": "fp16"},
        {"clip": 1, "form": "hidden"},
    ],
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ChainSettings(**bad)


def test_bad_inputs_never_reach_a_kernel():
    z, weights, ids = problem(4, 6, 5)
    sampler = Sampler(ChainSettings(), "cpu", CPU)
    short_bias = weights._replace(bias=weights.bias[1:])
    for inputs in [
        (z[:, 1:], weights, ids),
        (z[0], weights, ids),
        (z, weights, ids[1:]),
        (z, short_bias, ids),
    ]:
        with pytest.raises(ValueError, match=r"expected z \(B, d\)"):
            sample(sampler, *inputs)
    with pytest.raises(ValueError, match="at least one concept"):
        sample(sampler, z, weights._replace(concepts=0), ids)
    with pytest.raises(ValueError, match="got a tensor on meta"):
        sampler(z, weights.to(torch.device("meta")), seed=0, step=0, sample_ids=ids)
    with pytest.raises(ValueError, match="fewer hidden units"):
        sample(Sampler(ChainSettings(form="hidden"), "cpu", CPU), z, weights, ids)


def test_the_package_imports_nothing_beyond_torch():
    script = (
        "import sys, torch; before = set(sys.modules); import conceptry.trainer.kernels;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert sorted(result.stdout.split()) == ["conceptry"]
