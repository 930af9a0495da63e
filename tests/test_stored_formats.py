"""What each earlier version stored still opens, whole. See tests/tools/make_fixtures.py."""

import json
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from sklearn.datasets import load_digits

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.config.changes import differences, flat, settled_values, with_values
from conceptry.trainer.config.documents import flatten
from conceptry.trainer.config.loading import build_config, load_config
from conceptry.trainer.config.stored import migrated
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.inference.export import export
from conceptry.trainer.report.page import write_report
from conceptry.trainer.report.sources import gather
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.old_books import refuse_individuals
from conceptry.tune.spec import load_spec
from conceptry.utils.errors import UserError
from tests.running import CONCEPTRY, OFFLINE, require
from tests.tools.make_baseline_fixture import BASELINES
from tests.tools.make_codebook_fixture import BOOKS
from tests.tools.make_codebook_fixture import KEYS as CODEBOOK_KEYS
from tests.tools.make_fixtures import FIXTURES, LENGTHENED, PLACE, RUNS, SMALL
from tests.tune.searches import rows


def unpacked(name, folder):
    with tarfile.open(FIXTURES / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    for config in folder.rglob("*.yaml"):  # the data has moved with the runs
        config.write_text(config.read_text().replace(str(PLACE), str(folder)))
    return folder


@pytest.fixture(params=["version-1", "version-2"])
def stored(request, tmp_path):
    return unpacked(request.param, tmp_path)


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_shards(stored):
    original = load_digits()
    for name in ("shards", "features"):
        ShardSet(stored / name).verify()
    split = ShardSet(stored / "shards").split("train")
    assert len(split) == 24
    for at, name in enumerate(split.names):
        row = int(name.removeprefix("digit-"))
        assert split.labels[at] == original.target[row]
        assert np.array_equal(np.asarray(split.image(at))[:, :, 0], np.rint(original.images[row] * 255 / 16))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_scores_as_it_did(stored, name):
    then, now = RunFolder(stored / name).metrics()["test"], evaluate(stored / name)
    for key in ("task_loss", "concept_auroc", "true_concepts", "random_concepts"):
        assert now[key] == pytest.approx(then[key], abs=1e-4)


@pytest.mark.parametrize("by_preset", [True, False])
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_as_the_unbroken_run_went_on(stored, name, by_preset, monkeypatch):
    monkeypatch.chdir(stored)
    folder, (preset, overrides) = RunFolder(name), RUNS[name]
    config, overrides = (preset, SMALL | overrides) if by_preset else (folder.config_file, {})
    metrics = conceptry.train(config, overrides | {"run.dir": name, "train.max_steps": LENGTHENED})
    assert [start["step"] for start in folder.record()["starts"]] == [0, 5]
    assert metrics["test"]["task_loss"] == pytest.approx(expected(stored)[name]["lengthened_loss"], abs=1e-4)


@pytest.mark.parametrize("name", ["eecbm", "export"])
def test_a_model_predicts_as_it_did(stored, name):
    prediction = conceptry.load(stored / name).predict(stored / "digit.png", {"open_curve": 1})
    assert prediction.probabilities == pytest.approx(expected(stored)["probabilities"], abs=1e-5)


@pytest.mark.slow
def test_a_search_finishes_its_last_trial_and_is_reported(stored):
    require("unshare", "ip", root=True)
    before, trials = rows(stored / "search"), sorted((stored / "search/trials").iterdir())
    (trials[1] / "metrics.json").unlink()
    subprocess.run([OFFLINE, CONCEPTRY, "search", "search.yaml"], cwd=stored, check=True)
    for then, now in zip(before, rows(stored / "search"), strict=True):
        assert (now["trial"], now["status"]) == (then["trial"], "completed")
        assert float(now["test_task_loss"]) == pytest.approx(float(then["test_task_loss"]), abs=1e-4)
    assert [[start["step"] for start in RunFolder(run).record()["starts"]] for run in trials] == [[0], [0, 3]]
    assert len(write_report([stored / "search"]).verdicts) == 2


def test_its_own_training_images_are_recognised(stored):
    split = ShardSet(stored / "shards").split("train")
    manifest = split.manifest
    images = [
        *split.payloads(np.arange(3)),
        *ShardSet(stored / "shards").split("test").payloads(np.arange(2)),
    ]
    samples = [
        conceptry.Sample(str(at), data, 0, split.concepts[at], "test") for at, data in enumerate(images)
    ]
    conceptry.write_shards(
        conceptry.Source("again", manifest.concepts, manifest.classes, samples), stored / "again"
    )
    audit = evaluate(stored / "eecbm", data=str(stored / "again"))
    assert (audit.samples, audit.data.seen_in_training) == (2, 3)


@pytest.mark.parametrize("name", BASELINES)
def test_a_simplified_baseline_scores_and_resumes_as_it_did(tmp_path, name, monkeypatch):
    monkeypatch.chdir(stored := unpacked("version-1-baselines", tmp_path))
    then, now = RunFolder(name).metrics()["test"], evaluate(name)
    for key in ("task_loss", "concept_auroc", "true_concepts", "random_concepts"):
        assert now[key] == pytest.approx(then[key], abs=1e-5)
    metrics = conceptry.train(f"digits-{name}", BASELINES[name] | {"run.dir": name, "train.max_steps": 8})
    assert metrics["test"]["task_loss"] == pytest.approx(expected(stored)[name], abs=1e-4)


def test_a_run_of_any_released_preset_resumes_by_its_name(tmp_path):
    for preset, values in expected(unpacked("version-1-baselines", tmp_path))["presets"].items():
        stored, new = build_config(migrated(flatten(values))), load_config(preset)
        assert differences(stored, with_values(new, settled_values(flat(stored), None, new))) == {}, preset


def test_a_released_comparison_goes_on_with_its_own_trials(tmp_path):
    keys = {"search.dir": str(tmp_path)}
    assert load_spec("compare-models", keys).axes
    (tmp_path / "search.json").write_text('{"format_version": 1}')
    spec = load_spec("compare-models", keys)
    assert (spec.axes, spec.options.seeds, len(spec.variants)) == ({}, (0, 1, 2), 12)


def test_an_audit_of_version_1_is_reported_where_it_cannot_be_repeated(tmp_path):
    shutil.rmtree(unpacked("version-1", tmp_path) / "features")
    (run,) = gather([tmp_path / "crbm"]).runs
    assert (run.audit.format_version, run.audit["wrong_concepts"]) == (1, None)
    assert write_report([tmp_path / "crbm"]).page.exists()


def test_a_config_of_version_1_trains_the_same_model_in_a_new_folder(tmp_path):
    config = load_config(unpacked("version-1-baselines", tmp_path) / "ecbm/config.yaml", {"run.dir": "new"})
    assert (config.model.form, config.data.reduced_jpeg) == ("simplified", True)


@pytest.mark.parametrize("name", BOOKS)
def test_a_book_of_version_2_scores_and_resumes_as_it_did(tmp_path, name, monkeypatch):
    monkeypatch.chdir(stored := unpacked("version-2-codebook", tmp_path))
    assert evaluate(name)["task_loss"] == pytest.approx(
        RunFolder(name).metrics()["test"]["task_loss"], abs=1e-5
    )
    keys = CODEBOOK_KEYS | {"data.concepts": BOOKS[name], "run.dir": name, "train.max_steps": 8}
    metrics = conceptry.train("digits-codebook", keys)
    assert metrics["test"]["task_loss"] == pytest.approx(expected(stored)[name], abs=1e-4)


def test_a_book_of_version_2_is_passed_on_only_if_it_holds_no_individual(tmp_path, monkeypatch):
    def check(name):
        refuse_individuals(RunFolder(name), RunFolder(name).network())

    monkeypatch.chdir(unpacked("version-2-codebook", tmp_path))
    with pytest.raises(UserError, match=r"conceptry train rare/config.yaml train.init_from=rare run.dir=NEW"):
        export("rare", tmp_path / "export")
    conceptry.train("rare/config.yaml", {"train.init_from": "rare", "run.dir": "new"})
    assert len(RunFolder("new").network().model.book) == 0 < len(RunFolder("rare").network().model.book)
    for name in ("new", "by-class", "common"):
        check(name)
    shutil.rmtree("features")
    check("common")
    with pytest.raises(UserError, match="may hold concept vectors"):
        check("by-class")
