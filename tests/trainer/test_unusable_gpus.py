"""GPUs that are there and cannot be used stop a command. It never goes on silently on the CPU."""

import os
import subprocess

import pytest
import torch

from conceptry.trainer.distributed.devices import choose_device
from conceptry.utils.errors import UserError
from tests.running import ROOT, require
from tests.trainer.cli.commands import run_in_process
from tests.warm import python

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
# Once a library is loaded, the loader gives it to whoever asks for its name.
BESIDE_AN_OLD_DRIVER = """
import ctypes, sys
for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
    ctypes.CDLL(f"./{name}")
from conceptry.trainer.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def old_node(tmp_path_factory):
    require("gcc")
    folder, source = tmp_path_factory.mktemp("driver"), ROOT / "tests/tools/old_driver.c"
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(
            ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, source], check=True
        )
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    return lambda *words, status: python(
        "-c", BESIDE_AN_OLD_DRIVER, *words, status=status, cwd=folder, env=variables
    )


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train digits-cbm", "doctor", "doctor --gpu", "search digits"])
def test_an_old_driver_is_named_with_the_build_to_install(old_node, command):
    printed = old_node(*command.split(), status=2).stderr
    assert "The NVIDIA driver on your system is too old" in printed
    assert f"pip install torch=={torch.__version__.partition('+')[0]}+cu1" in printed
    assert "Warning" not in printed


@pytest.mark.slow
def test_the_cpu_can_still_be_asked_for(old_node, digits):
    keys = f"data.path={digits} train.max_steps=1 train.tensorboard_extras=false train.device=cpu"
    assert "1 rank(s) on cpu" in old_node("train", "digits-cbm", *keys.split(), status=0).stderr


def test_gpus_from_slurm_count_unless_the_user_hides_them(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")
    assert choose_device().type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "nominal")
    run_in_process(["doctor"], status=2)
    assert "has a GPU for this job, but torch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("built", "capability", "usable"),
    [
        ("sm_75 sm_80 sm_90", (7, 0), False),
        ("sm_75 sm_80 sm_90", (8, 9), True),
        ("sm_75 sm_80 sm_90a", (10, 0), False),
        ("sm_90 sm_100 compute_100", (12, 0), True),
    ],
)
def test_a_gpu_needs_kernels_in_the_build(built, capability, usable, monkeypatch):
    answers = {"is_available": True, "init": None, "device_count": 1, "get_arch_list": built.split()}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if usable:
        assert choose_device() == torch.device("cuda", 0)
    else:
        with pytest.raises(UserError, match=r"no kernels for cuda:0, whose compute capability is \d+\.0"):
            choose_device()
