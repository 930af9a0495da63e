import json
import re
import shutil
import statistics
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
from typer.testing import CliRunner

from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing.features import write_features
from conceptry.trainer.cli.main import app
from conceptry.trainer.evaluation.evaluate import evaluate, stored_audits
from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.parts.disentanglers import DisentanglerConfig
from conceptry.trainer.report import glossary, settings, sources
from conceptry.trainer.report.page import write_report
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError
from tests.trainer.report.making import (
    assert_search_is_shown,
    finish_search,
    galleries,
    page_text,
    read_table,
    short_run,
    undrawn,
)
from tests.tune.searches import planned, rows, write_search

SPACE = {"model.disentangler.name": ["none", "hsic"], "model.residual_size": [2, 16]}
SETTINGS = ["crbm, residual_size=2", "crbm, residual_size=16"]
SETTINGS += [label.replace("crbm", "crbm + hsic") for label in SETTINGS]


def planned_search(folder, data, **options):
    search = {"space": SPACE, "objective": ["max task_accuracy", "min random_concepts"], **options}
    return planned(write_search(folder, data, search, **{"train.epochs": 2}))


@pytest.fixture(scope="module")
def search(awkward, tmp_path_factory):
    """Four settings with two seeds each, and a further trial that ASHA stopped."""
    root = finish_search(planned_search(tmp_path_factory.mktemp("search"), awkward, seeds=[0, 1]))
    with (root / "results.csv").open("a") as results:
        results.write("cut,stopped,ASHA stopped it.,0,004\n")
    return root


@pytest.fixture(scope="module")
def report(search):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "MOST_FEATURED_OF_SEARCH", 1)
        return write_report([search])


def chosen(search):
    return int(json.loads((search / "search.json").read_text())["best"][0][:3])


def audits(search, pattern):
    return [
        stored_audits(RunFolder(path))[0].model_dump() for path in sorted(search.glob(f"trials/{pattern}"))
    ]


@pytest.fixture
def lone(search, report, tmp_path):
    """A copy of a run that has been audited."""
    return shutil.copytree(search / "trials/002-seed0", tmp_path / "runs/lone")


@pytest.mark.slow
def test_a_search_groups_seeds_and_leads_with_its_best(search, report):
    assert report.page == search / "report/report.html"
    assert [label for label, _ in report.verdicts] == [SETTINGS[chosen(search)]]
    *models, trivial, classifier = read_table(report, "audit")
    assert [(row["Model"], row["Seeds"]) for row in models] == [(label, "2") for label in SETTINGS]
    seeds = audits(search, "001-*")
    values = [audit["random_concepts"] for audit in seeds]
    assert float(models[1]["Random concepts"]) == pytest.approx(statistics.mean(values))
    assert float(models[1]["Random concepts (sd)"]) == pytest.approx(statistics.stdev(values))
    assert float(trivial["Task accuracy"]) == seeds[0]["baselines"]["task_accuracy"]
    assert float(classifier["Task accuracy"]) == seeds[0]["concept_classifier"]["accuracy"]
    assert "cut Its status is stopped." in page_text(report.page)
    assert "Its status is stopped. ASHA stopped it." in page_text(report.examples)


@pytest.mark.slow
def test_correlations_are_by_residual_size(search, report):
    widths = read_table(report, "correlation")
    assert [(row["Side channel width"], row["Runs"]) for row in widths] == [
        ("2", "4"),
        ("16", "4"),
        ("all", "8"),
    ]
    pairs = [(audit["true_concepts"], audit["leakage"]["club"]) for audit in audits(search, "00[13]-*")]
    assert float(widths[1]["True concepts and CLUB"]) == pytest.approx(
        np.corrcoef(*zip(*pairs, strict=True))[0, 1] ** 2
    )


def test_a_searchs_settings_have_the_means_and_the_front_that_it_chose_by(search, report):
    expected = {row["setting"]: row for row in rows(search, "settings.csv")}
    *shown, stopped = read_table(report, "settings")
    assert (int(shown[0]["Setting"]), shown[0]["Outcome"]) == (chosen(search), "chosen")
    assert (len(shown), stopped["Outcome"]) == (4, "incomplete")
    listed = re.findall(r"\(setting (\d+)", page_text(report.page))
    for row in shown:
        setting = expected[row["Setting"]]
        assert float(row["Task accuracy, validation"]) == pytest.approx(float(setting["val_task_accuracy"]))
        assert bool(row["Outcome"]) == (row["Setting"] in listed) == (setting["pareto"] == "true")


@pytest.mark.slow
@undrawn()
def test_a_retrained_search_shows_every_trial_and_says_when_a_loser_is_sounder(
    search, report, awkward, tmp_path
):
    folder = planned_search(tmp_path, awkward, retrain=[1])
    root = finish_search(
        folder, lambda trial: shutil.copytree(search / "trials" / trial.name, trial.run.path)
    )
    (winner,) = folder.winners
    loser = next(group for group in folder.groups if group is not winner)
    for group in folder.groups:
        metrics = group.seeds[0].run.metrics()
        metrics["val"]["verdict"]["kind"] = "uses" if group is loser else "bypasses"
        group.seeds[0].run.metrics_file.write_text(json.dumps(metrics))
    retrained = write_report([root])
    assert_search_is_shown(root)
    assert len(retrained.verdicts) == 1
    assert f"while setting {loser.name} uses its concepts" in page_text(retrained.page)
    assert "A search over crbm on digits" in page_text(retrained.page)
    trials = {row["Trial"]: row for row in read_table(retrained, "trials")}
    assert trials[f"{loser.name}-seed0"]["Verdict, validation"] == "uses concepts"
    assert [row["Outcome"] for row in trials.values()][:2] == ["chosen", "retrained"]
    assert (root / "report/figures/pareto.pdf").exists()


def test_a_key_that_is_not_set_is_left_out_of_a_name(search, report):
    (run,) = sources.gather([search / "trials/002-seed0"]).runs
    weighted = replace(run, config=run.config | {"model.disentangler.weight": 3.0})
    (study,) = settings.studies(sources.Sources([run, weighted]))
    assert [setting.label for setting in study.settings] == ["crbm + hsic", "crbm + hsic, weight=3"]
    assert "Left unset, it means 1" in glossary.name_terms(study)["model.disentangler.weight"]


def test_every_model_disentangler_and_metric_is_explained():
    assert glossary.MODELS.keys() == BUILT_IN.keys()
    assert {"none", *glossary.DISENTANGLERS} == set(
        get_args(DisentanglerConfig.model_fields["name"].annotation)
    )
    assert [name for name in METRICS if glossary.metric_term(name) == f"The {METRICS[name].meaning}."] == []


def test_every_table_and_figure_is_also_a_file(search, report):
    best = "-".join(["1", *re.findall("[a-z0-9]+", SETTINGS[chosen(search)])])
    figures = sorted((report.page.parent / "figures").iterdir())
    assert [path.stem for path in figures] == [
        f"confusion-{best}",
        "correlation",
        "interventions",
        "pareto",
        "residual-size",
        f"tsne-{best}",
    ]
    assert {path.read_bytes()[:4] for path in figures} == {b"%PDF"}
    tables = ["audit", "correlation", "cost", "leakage", "concept-leakage", "settings", "trials"]
    tables += [f"{name}-{best}" for name in ("concepts", "classes", "intervals")]
    written = {path.name for path in (report.page.parent / "tables").iterdir()}
    assert written == {f"{name}.{suffix}" for name in tables for suffix in ("csv", "md", "tex")}
    assert read_table(report, f"concepts-{best}")[1]["Concept"] == "'=1+1"
    assert r"a\_b\%" in (report.page.parent / f"tables/concepts-{best}.tex").read_text("utf-8")


def test_a_stored_audit_is_reused_until_it_is_stale_or_damaged(lone):
    path = lone / "audits/test.json"
    true = json.loads(path.read_text())
    for text, width in (
        (json.dumps(true | {"side_width": 123}), 123),
        (json.dumps(true | {"side_width": 123, "model_sha256": "0"}), true["side_width"]),
        ("{", true["side_width"]),
        (json.dumps(true | {"curves": None}), true["side_width"]),
    ):
        path.write_text(text)
        assert sources.gather([lone]).runs[0].audit.side_width == width
        assert json.loads(path.read_text())["side_width"] == width


@pytest.mark.slow
@undrawn()
def test_unfinished_damaged_and_repeated_runs_are_named_and_left_out(lone):
    for name in ("repeated", "unfinished", "damaged"):
        shutil.copytree(lone, lone.with_name(name))
    (lone.with_name("unfinished") / "metrics.json").unlink()
    (lone.with_name("damaged") / "model.safetensors").write_bytes(b"short")
    result = CliRunner().invoke(app, ["report", str(lone.parent), str(lone), "--out", str(lone / "out")])
    assert result.stdout.splitlines()[-1] == f"Report: {lone / 'out/report.html'}"
    assert "3 runs are left out" in page_text(lone / "out/report.html")
    text = page_text(lone / "out/examples.html")
    for words in (
        "has not finished",
        "model.safetensors is damaged",
        "repeats the config",
    ):
        assert words in text
    with pytest.raises(UserError, match=r"(?s)no finished run.*unfinished: It has not finished"):
        write_report([lone.with_name("unfinished")])


def test_bad_paths_are_refused(lone, search, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "search").mkdir()
    shutil.copy(search / "search.json", tmp_path / "search")
    for paths, out, message in (
        ([tmp_path / "absent"], None, "is not a folder"),
        ([tmp_path / "empty"], None, "There is no run in"),
        ([tmp_path / "search"], None, "lacks a whole search.json or results.csv"),
        ([lone], tmp_path / "file/report", "is a file, so nothing can be written in it"),
    ):
        with pytest.raises(UserError, match=message):
            write_report(paths, out)
    (tmp_path / "search/search.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade conceptry"):
        write_report([tmp_path / "search"])


@pytest.mark.slow
@undrawn()
def test_features_show_their_images_until_those_and_then_the_data_are_gone(awkward, lone, tmp_path):
    images, features = shutil.copytree(awkward, tmp_path / "images"), tmp_path / "features"
    options = {
        "extractor": {"name": "pixels"},
        "preprocessing": Preprocessing(image_size=8),
        "progress": False,
    }
    write_features(ShardSet(images), features, lambda pixels: pixels[:, 0].flatten(1).float(), **options)
    run = short_run("digits-cbm", features, tmp_path / "runs/cached").path

    both = write_report([lone.parent])
    labels = [row["Model"].partition(" (")[0] for row in read_table(both, "audit")[:2]]
    assert labels == ["cbm, features=pixels at 8 px", "crbm + hsic"]
    cached, direct = (
        {example["name"]: example["image"] for example in found["examples"]} for found in galleries(both)
    )
    shared = cached.keys() & direct.keys()
    assert shared
    assert all(cached[name] == direct[name] for name in shared)

    shutil.rmtree(images)
    blind = write_report([run], both.page.parent)
    assert f"no longer at {images}" in page_text(blind.examples)
    assert {example["image"] for example in galleries(blind)[0]["examples"]} == {None}
    assert not list(blind.page.parent.glob("*/*hsic*"))  # nothing is left of the report before

    shutil.rmtree(features)
    shutil.rmtree(run / "audits")
    bare = write_report([run])
    assert "has only its headline scores" in page_text(bare.page)
    assert (
        float(read_table(bare, "audit")[0]["Task accuracy"])
        == RunFolder(run).metrics()["test"]["task_accuracy"]
    )


@pytest.mark.slow
@undrawn()
def test_runs_on_different_data_are_kept_apart(lone, digits):
    short_run("digits-cbm", digits, lone.with_name("digits"))
    both = write_report([lone.parent])
    assert "trained on 2 different data sets" in page_text(both.page)
    models = [[row["Model"] for row in read_table(both, f"data{number}-audit")[:-2]] for number in (1, 2)]
    assert models == [["cbm"], ["crbm + hsic"]]


@pytest.mark.slow
@undrawn()
def test_audits_on_other_data_get_their_own_table_and_are_renewed_when_stale(lone, awkward, tmp_path):
    other = shutil.copytree(awkward, tmp_path / "other")
    manifest = json.loads((other / "manifest.json").read_text())
    (other / "manifest.json").write_text(json.dumps(manifest | {"fingerprint": "f" * 64}))
    audit = evaluate(lone, "val", str(other))
    (stored,) = lone.glob("audits/val-*.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format_version": 3, "task_accuracy": 0}))
    (row,) = read_table(write_report([lone]), "other-data")
    assert (row["Data"], row["Split"], float(row["Task accuracy"])) == (
        "other (ffffff)",
        "val",
        audit["task_accuracy"],
    )


def test_seeds_that_disagree_are_led_by_the_commonest_verdict_and_a_tie_by_the_flag():
    def leading(*kept):
        verdicts = [
            SimpleNamespace(kind="bypasses" if share > 0.5 else "uses", flagged=share > 0.5, kept=share)
            for share in kept
        ]
        runs = [
            sources.Run(None, {}, "", "test", {}, SimpleNamespace(verdict=verdict), [])
            for verdict in verdicts
        ]
        return settings.Setting(runs, "", "").verdicts()[0].kept

    assert leading(0.2, 0.9, 0.0, 0.1) == 0.1
    assert leading(0.1, 0.9) == 0.9
