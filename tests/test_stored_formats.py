"""What each earlier version stored still opens, whole. See tests/tools/make_fixtures.py."""

import json
import shutil
import tarfile
from itertools import permutations

import numpy as np
import pytest
from sklearn.datasets import load_digits

import conceptry
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.config.changes import differences, flat, settled_values, with_values
from conceptry.trainer.config.documents import flatten, to_yaml
from conceptry.trainer.config.loading import build_config, load_config
from conceptry.trainer.config.stored import config_text
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.inference.export import export
from conceptry.trainer.inference.export_folder import vouched
from conceptry.trainer.migrations.config import migrated_config
from conceptry.trainer.report.page import write_report
from conceptry.trainer.report.sources import gather
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.migrations.books import refuse_individuals
from conceptry.trainer.runs.migrations.origin import FIRST_PRESETS, first_request
from conceptry.trainer.training.run import train
from conceptry.tune.features import SharedFeatures
from conceptry.tune.folder import SearchFolder
from conceptry.tune.run import prepare
from conceptry.tune.space import Space
from conceptry.tune.spec import load_spec
from conceptry.utils.errors import UserError
from tests.running import OFFLINE, require
from tests.tools.make_baseline_fixture import BASELINES
from tests.tools.make_codebook_fixture import BOOKS
from tests.tools.make_codebook_fixture import KEYS as CODEBOOK_KEYS
from tests.tools.make_fixtures import FIXTURES, LENGTHENED, PLACE, RUNS, SMALL
from tests.tune.searches import finish, planned, rows, write_search
from tests.warm import with_warm_commands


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
    with_warm_commands(OFFLINE, "conceptry", "search", "search.yaml", cwd=stored)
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


def settled(stored, new):
    return settled_values(stored, first_request(None, stored, new), new)


def test_a_run_of_any_preset_of_version_1_resumes_by_its_name(tmp_path):
    presets = expected(unpacked("version-1-baselines", tmp_path))["presets"]
    assert presets.keys() == set(FIRST_PRESETS)
    for preset, values in presets.items():
        stored, new = build_config(migrated_config(flatten(values))), load_config(preset)
        assert differences(stored, with_values(new, settled(flat(stored), new))) == {}, preset


def test_a_run_of_version_1_is_not_taken_for_one_of_a_similar_preset(tmp_path):
    presets = expected(unpacked("version-1-baselines", tmp_path))["presets"]
    for began, other in permutations(["digits-eecbm", "digits-eecbm-sealed"]):
        stored, new = build_config(migrated_config(flatten(presets[began]))), load_config(other)
        assert "model.context" in differences(stored, with_values(new, settled(flat(stored), new)))


@pytest.mark.parametrize(("name", "record"), [("config.yaml", "run.json"), ("best.yaml", "search.json")])
def test_a_stored_config_without_a_version_is_known_by_the_record_beside_it(tmp_path, name, record):
    def loaded(values):
        (tmp_path / name).write_text(to_yaml({"model.name": "ecbm", "data.path": "x"} | values))
        return load_config(tmp_path / name)

    (tmp_path / record).write_text('{"format_version": 1}')
    first = loaded({})
    assert (first.model.form, first.data.reduced_jpeg, first.typed_keys) == ("simplified", True, set())
    idle = {"model.form": "published", "model.hidden_size": 256, "train.decay_embeddings": False}
    assert flat(loaded(idle)).keys().isdisjoint(idle)
    assert flat(loaded({"format_version": 3})).keys().isdisjoint(idle)
    assert loaded({"model.name": "trainer.models.ecbm:ECBM"}).model.form == "simplified"
    with pytest.raises(UserError, match="Upgrade conceptry"):
        loaded({"format_version": 99})


RETIRED = {"model.form": "simplified", "model.hidden_size": "0", "train.decay_embeddings": "true"}


def test_retired_keys_resume_a_run_that_began_with_their_values(tmp_path, monkeypatch):
    monkeypatch.chdir(stored := unpacked("version-1-baselines", tmp_path))
    keys = BASELINES["ecbm"] | {"run.dir": "ecbm"}
    for key, value in [
        ("model.form", "published"),
        ("model.hidden_size", 3),
        ("train.decay_embeddings", False),
    ]:
        with pytest.raises(UserError, match=f"another config:.*\n  {key}: "):
            conceptry.train("digits-ecbm", keys | {"train.max_steps": 5, key: value})
    conceptry.train("digits-ecbm", keys | RETIRED | {"train.max_steps": 6})
    metrics = conceptry.train("digits-ecbm", keys | {"train.max_steps": 8})  # now from today's format
    assert RunFolder("ecbm").config().train.decay_embeddings
    assert [start["step"] for start in RunFolder("ecbm").record()["starts"]] == [0, 5, 6]
    assert metrics["test"]["task_loss"] == pytest.approx(expected(stored)["ecbm"], abs=1e-4)


@pytest.mark.parametrize("key", RETIRED)
def test_a_retired_key_starts_no_run_and_no_search(digits, tmp_path, key):
    keys = {"data.path": str(digits), key: RETIRED[key]}
    with pytest.raises(UserError, match=f"{key} is no longer a key.*[Ll]eave it out"):
        conceptry.train("digits-ecbm", keys | {"run.dir": str(tmp_path / "new")})
    with pytest.raises(UserError, match=f"{key} is no longer a key"):
        prepare(load_spec(write_search(tmp_path, digits, {"seeds": [0, 1]}, base="digits-ecbm"), keys))
    assert [path.name for path in tmp_path.iterdir()] == ["search.yaml"]


def test_a_stored_config_starts_a_new_run_unless_its_baseline_is_simplified(tmp_path, monkeypatch):
    monkeypatch.chdir(unpacked("version-1-baselines", tmp_path))
    with pytest.raises(UserError, match="start from a preset"):
        conceptry.train("probcbm/config.yaml", {"run.dir": "new"})
    monkeypatch.chdir(unpacked("version-1", tmp_path / "other"))
    again = conceptry.train("crbm/config.yaml", {"run.dir": "new"})
    assert again["test"]["task_loss"] == pytest.approx(
        RunFolder("crbm").metrics()["test"]["task_loss"], abs=1e-4
    )


def test_a_stored_search_opens_with_its_settings(stored, monkeypatch):
    monkeypatch.chdir(stored)
    for _ in range(2):  # the second time from today's format
        folder = planned("search.yaml")
        assert [trial.ended for trial in folder.trials] == [True, True]
        for group in folder.groups:
            (trial,) = group.seeds
            assert differences(trial.run.config(), folder.config(group, trial)) == {}
        folder.save()


def test_a_search_of_version_1_over_models_keeps_each_ones_form(digits, tmp_path):
    path = write_search(
        tmp_path, digits, {"space": {"model.name": ["ecbm", "cem", "probcbm"]}}, base="digits-cem"
    )
    finish((folder := planned(path)).trials[0], {"task_accuracy": 0.5})
    folder.save()
    record = json.loads(folder.record_file.read_text()) | {"format_version": 1}
    del record["origins"]
    record["definition"] |= {"model.embedding_size": 64, "model.hidden_size": 7}
    folder.record_file.write_text(json.dumps(record))
    for _ in range(2):  # the second time from today's format
        folder = planned(path)
        configs = [flat(folder.config(group, group.seeds[0])) for group in folder.groups]
        found = [(config.get("model.form"), config["model.embedding_size"]) for config in configs]
        assert found == [("simplified", 64), (None, 16), ("simplified", 16)]
        assert configs[0]["model.hidden_size"] == 7
        folder.save()


def test_a_search_over_models_keeps_the_default_that_a_later_model_began_with(digits, tmp_path):
    space = {"model.name": ["cem", "codebook"], "model.dropout": [0.1, 0.2]}
    path = write_search(tmp_path, digits, {"space": space}, base="digits-cem")
    folder = planned(path)
    begun, waiting = (group for group in folder.groups if group.setting.values["model.name"] == "codebook")
    (trial,) = begun.seeds
    finish(trial, {"task_accuracy": 0.5})
    released = with_values(folder.config(begun, trial), {"model.lambda_class": 0})
    trial.run.config_file.write_text(config_text(released))
    folder.save()
    assert folder.config(waiting, waiting.seeds[0]).model.lambda_class is None
    model = planned(path).config(waiting, waiting.seeds[0]).model
    assert (model.lambda_class, model.dropout) == (0, 0.2)


def test_a_search_that_began_over_a_retired_key_goes_on(digits, tmp_path):
    path = write_search(
        tmp_path, digits, {"space": {"model.form": ["published", "simplified"]}}, base="digits-ecbm"
    )
    folder = SearchFolder(Space(load_spec(path)), [ShardSet(digits).manifest.fingerprint])
    with folder.opened():
        finish(folder.trials[0], {"task_accuracy": 0.5})
        folder.save()
    record = json.loads(folder.record_file.read_text()) | {"format_version": 2}
    record["definition"] |= {
        "model.form": "published",
        "model.hidden_size": 0,
        "train.decay_embeddings": False,
    }
    folder.record_file.write_text(json.dumps(record))
    folder = planned(path)
    trial = folder.config(folder.groups[1], folder.trials[1])
    shared = SharedFeatures(tmp_path).substitute(with_values(trial, {"train.max_steps": 1}))
    assert type(train(shared).network().model).__name__ == "SimplifiedECBM"


def test_an_audit_of_version_1_is_reported_where_it_cannot_be_repeated(tmp_path):
    shutil.rmtree(unpacked("version-1", tmp_path) / "features")
    (run,) = gather([tmp_path / "crbm"]).runs
    assert (run.audit.format_version, run.audit["wrong_concepts"]) == (1, None)
    stored = json.loads((tmp_path / "crbm/audits/test.json").read_text())
    assert run.audit.concept_classifier.accuracy == stored["ceiling"]
    assert write_report([tmp_path / "crbm"]).page.exists()


def test_an_export_without_digests_is_known_by_its_content(tmp_path):
    folder = unpacked("version-2", tmp_path) / "export"
    assert {"export.json", "model.safetensors"} <= vouched(folder).keys()
    (folder / "README.md").write_text("My own notes")
    assert "README.md" not in vouched(folder)


def test_stored_features_and_models_keep_their_reduced_jpegs(stored):
    network = RunFolder(stored / "crbm").network()
    assert network.config.preprocessing.reduced_jpeg
    assert network.config.features == ShardSet(stored / "features").manifest.features
    before = ShardSet(stored / "features").manifest.fingerprint
    again = embed(
        str(stored / "shards"), stored / "features", BackboneConfig(name="tiny"), Preprocessing(image_size=2)
    )
    assert (again.fingerprint, again.features.preprocessing.reduced_jpeg) == (before, True)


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
