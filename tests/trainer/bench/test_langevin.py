import json

import pytest
import torch
from typer.testing import CliRunner

from conceptry.trainer.bench import langevin
from conceptry.trainer.bench.timing import measure, summarize
from conceptry.trainer.cli.main import app
from conceptry.trainer.kernels import ChainSettings, Sampler
from conceptry.utils.errors import UserError

CPU = torch.device("cpu")


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "langevin", *arguments], catch_exceptions=False)


def test_every_baseline_runs_the_same_chain(monkeypatch):
    compile_with = torch.compile
    # This still traces the step as one graph; generating its C++ would take half a minute.
    monkeypatch.setattr(
        torch, "compile", lambda step, options, **rest: compile_with(step, backend="eager", **rest)
    )
    z, weights = langevin.make_problem(langevin.Case(24, 3, rows=5), CPU)
    settings = ChainSettings(steps=3, step_size=0.5, noise_scale=0)
    expected = Sampler(settings, "reference", CPU)(z, weights, seed=0, step=0, sample_ids=torch.arange(5))
    variants = langevin.baselines(z, weights, settings, compiled=True)
    for name in ("loop", "autograd", "compile"):
        torch.testing.assert_close(variants[name](), expected)


def test_json_names_the_variants_and_the_hardware():
    result = json.loads(bench("--case", "celeba", "--quick", "--device", "cpu", "--json").stdout)
    rows = {row["variant"]: row for row in result["rows"]}
    assert list(rows) == ["floor", "loop", "autograd", "auto", "direct"]
    assert all(
        row["case"] == "celeba" and 0 < row["p20"] <= row["seconds"] <= row["p80"] for row in rows.values()
    )
    assert (rows["auto"]["backend"], rows["auto"]["form"], rows["floor"]["ratio"]) == ("cpu", "hidden", 1)
    assert result["hardware"]["cpu"]
    assert result["hardware"]["threads"] == torch.get_num_threads()


def test_the_table_has_every_case(monkeypatch):
    monkeypatch.setattr(langevin, "CASES", {"first": langevin.Case(8, 1), "second": langevin.Case(40, 1)})
    table = bench("--quick", "--device", "cpu").stdout
    assert all(word in table for word in ("first", "second", "autograd", "threads"))


@pytest.mark.parametrize(
    ("option", "value", "remedy"), [("--case", "mnist", "choose from"), ("--device", "cuda:99", "torch sees")]
)
def test_a_bad_option_is_explained(option, value, remedy):
    with pytest.raises(UserError, match=f"{value}.*{remedy}"):
        bench(option, value)


def test_variants_take_turns():
    calls = []
    measure("case", {name: lambda name=name: calls.append(name) for name in "ab"}, repeats=3)
    assert "".join(calls) == "ab" + "ab" + "ba" + "ab"


def test_ratios_are_taken_within_rounds():
    _, row = summarize("case", {"base": [1, 10, 100], "other": [2, 90, 200]})
    assert (row.seconds, row.ratio, row.repeats) == (90, 2, 3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_adds_the_graphed_baselines():
    rows = {
        row.variant: row
        for row in langevin.run_case("celeba", torch.device("cuda"), repeats=1, compiled=True)
    }
    assert {"autograd-graph", "compile-graph", "direct-bf16"} <= set(rows)
    assert rows["auto"].details["backend"] == "cuda"
