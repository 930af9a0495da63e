"""`doctor --gpu`. Its checks take any device, so they run here on the CPU."""

import json
from functools import partial

import pytest
import torch

from conceptry.trainer.cli.doctor import print_checks
from conceptry.trainer.doctor import checks
from conceptry.trainer.doctor.examine import CHECKS, run_checks
from tests.trainer.cli.commands import run_in_process
from tests.warm import python


def test_without_a_gpu_it_says_so(capsys):
    run_in_process(["doctor", "--gpu", "--json"], status=2)
    printed = capsys.readouterr()
    assert (printed.out, "There is no GPU to check" in printed.err) == ("", True)


@pytest.mark.slow
def test_a_check_passes_in_a_process_of_its_own(capsys):
    report = run_checks("cpu", ["kernel"], 300)
    print_checks(report | {"versions": {}, "gpus": []})
    printed = capsys.readouterr().out
    assert report["passed"], printed
    assert printed.count("\n  ok  ") == 7


@pytest.mark.slow
def test_the_check_of_ranks_starts_them_and_passes(tmp_path):
    python("-m", checks.__name__, "ranks", "cpu", tmp_path)
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    passed = {row["case"].removesuffix(" on 2 rank(s)"): row["passed"] for row in rows}
    assert passed.pop("synchronised BatchNorm") is None
    assert passed.keys() >= {"zero1", "zero3 with offload", "BatchNorm with a group that spans ranks"}
    assert list(passed.values()) == [True] * 9


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [("models", 15), ("resume", 1), ("decoding", 1), ("compiling", 1)])
def test_a_check_passes_on_a_backbone_that_suits_a_cpu(name, rows, tmp_path, monkeypatch):
    small = {"backbone.name": "tiny", "data.image_size": 8, "train.workers": 0}
    monkeypatch.setattr(checks, "_SHORT_RUN", checks._SHORT_RUN | small)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="eager")
    )  # test_run.py has the real one
    assert [row["passed"] for row in checks.CHECKS[name](torch.device("cpu"), tmp_path)] == [True] * rows


@pytest.mark.slow
def test_a_crash_or_a_hang_fails_its_check_alone(capsys):
    assert tuple(checks.CHECKS) == CHECKS
    crashed, stopped = run_checks("cuda", ["kernel"], 60), run_checks("cpu", ["kernel", "models"], 0.01)
    assert "torch sees no GPU" in crashed["checks"][0]["error"]
    assert [check["error"] for check in stopped["checks"]] == ["It was stopped after 0 s."] * 2
    print_checks(stopped | {"versions": {}, "gpus": []})
    assert capsys.readouterr().out.endswith("Some checks FAILED.\n")
