import json

import pytest

from tests.trainer.cli.commands import run_in_process


def test_both_fits_are_timed_to_the_same_minimum(capsys):
    run_in_process(["bench", "head", "--classes", "12", "--quick", "--json"])
    baseline, ours = json.loads(capsys.readouterr().out)["rows"]
    assert (baseline["variant"], ours["variant"]) == ("autograd", "conceptry")
    assert ours["loss"] == pytest.approx(baseline["loss"], rel=1e-3)
    assert ours["ratio"] == pytest.approx(ours["seconds"] / baseline["seconds"])
