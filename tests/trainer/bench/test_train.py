import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from conceptry.trainer.bench import train
from conceptry.trainer.cli.bench import app


@pytest.mark.slow
def test_the_command_reports_one_step_of_each_loop(monkeypatch):
    """On a clock that counts operations, a loop that skips work, or a lap of the wrong length, shows."""
    monkeypatch.setitem(train._COMMON, "train.checkpoint_every", 4)
    write = train._write_data
    monkeypatch.setattr(train, "_write_data", lambda folder, _, image: write(folder, 256, image))
    with FlopCounterMode(display=False) as counter:
        monkeypatch.setattr(train, "time", SimpleNamespace(perf_counter=counter.get_total_flops))
        words = ["train", "--case", "cached-head", "--quick", "--device", "cpu", "--json"]
        rows = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)["rows"]
    # Each of the two layers has a product for its output and one for its weights' gradient.
    flops = 2 * 2 * 128 * train.CONCEPTS * (train.WIDTH + train.CLASSES)
    assert [(row["variant"], row["repeats"], row["seconds"], row["ratio"]) for row in rows] == [
        ("bare", 2, flops, 1),
        ("conceptry", 2, flops, 1),
    ]


@pytest.mark.slow
def test_the_bare_resnet_does_the_work_of_ours_and_the_loader_none(monkeypatch):
    monkeypatch.setattr(train, "_RESNET", train._RESNET | {"train.batch_size": 2, "data.image_size": 64})
    with FlopCounterMode(display=False) as counter:
        monkeypatch.setattr(train, "time", SimpleNamespace(perf_counter=counter.get_total_flops))
        bare, decoding, ours = train.resnet(torch.device("cpu"), 2)
    assert (ours.seconds, decoding.seconds) == (bare.seconds, 0)
    assert ours.details == {"ratio_beyond_decoding": pytest.approx(1)}
