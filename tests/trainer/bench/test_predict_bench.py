import json
from itertools import count
from types import SimpleNamespace

from typer.testing import CliRunner

from conceptry.trainer.bench import predict, timing
from conceptry.trainer.cli.bench import app
from conceptry.trainer.models.cbm import CBM


def test_only_the_variants_with_contributions_pass_through_the_head_more_than_once(monkeypatch):
    """The clock counts those passes, and its own readings."""
    passes, ticks, through_head = [], count(), CBM.predict
    monkeypatch.setattr(CBM, "predict", lambda *given: (passes.append(1), through_head(*given))[1])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(passes) + next(ticks)))
    for name, value in {"CONCEPTS": 4, "CLASSES": 5, "IMAGE_SIZE": 8, "BACKBONE": "tiny"}.items():
        monkeypatch.setattr(predict, name, value)
    words = ["predict", "--model", "cbm", "--quick", "--json", "--device", "cpu"]
    rows = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)["rows"]
    assert {(row["case"], row["variant"]): row["seconds"] - 1 for row in rows} == {
        ("tiny", "bare"): 0,
        ("tiny", "conceptry"): 1,
        ("tiny", "contributions"): 4,
        ("features", "4-concepts"): 1,
        ("features", "40-concepts"): 1,
        ("contributions", "4-concepts"): 4,
        ("contributions", "40-concepts"): 4,
    }
