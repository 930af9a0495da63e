import json
from types import SimpleNamespace

import numpy as np
import pytest
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile
from typer.testing import CliRunner

from conceptry.trainer.bench import timing
from conceptry.trainer.bench.loader import CASES, benchmark_loader
from conceptry.trainer.cli.bench import app
from conceptry.utils.errors import UserError
from tests.shards.data import images_split, tiny_source, write


def test_the_command_times_both_loaders_on_the_same_work(monkeypatch):
    """On a clock that counts decoded JPEGs, a loader that skips or repeats work shows."""
    decoded = []

    def counting(function):
        return lambda *args, **options: (decoded.append(1), function(*args, **options))[1]

    monkeypatch.setattr(simplejpeg, "decode_jpeg", counting(simplejpeg.decode_jpeg))
    monkeypatch.setattr(JpegImageFile, "load_end", counting(JpegImageFile.load_end))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=decoded.__len__))
    words = ["loader", "--quick", "--json", "--device", "cpu"]
    rows = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)["rows"]
    assert [(row["case"], row["variant"]) for row in rows] == [
        (case, variant) for case in CASES for variant in ("webdataset", "conceptry")
    ]
    for row in rows:  # webdataset decodes one image ahead
        assert row["seconds"] == 32 + (row["variant"] == "webdataset")
        assert row["images_per_second"] == 32 / row["seconds"]


@pytest.mark.slow
def test_more_workers_than_shards_all_deliver(tmp_path):
    write(tiny_source(6), tmp_path)
    for row in benchmark_loader(tmp_path, workers=2, repeats=1, batches=1):
        assert row.details["images_per_second"] * row.seconds == pytest.approx(10)


def test_float_pixels_have_no_baseline(tmp_path):
    images_split([np.zeros((4, 4), np.float32)], tmp_path)
    with pytest.raises(UserError, match="ordinary images"):
        benchmark_loader(tmp_path, workers=0, repeats=1)
