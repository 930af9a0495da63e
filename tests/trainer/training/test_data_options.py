"""Folds, partial labels, other runs' weights, external test sets and the user's own embeddings."""

import logging
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.loading import rows
from conceptry.shards.loading.loader import LoaderOptions
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.sources.feature_table import read_own_features
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.options import TableOptions
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.encoded import encode_split
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.runs.data import image_split, make_network_config
from conceptry.trainer.runs.splits import as_trained, in_fold
from conceptry.trainer.training.transfer import start_from
from conceptry.utils.errors import UserError
from tests.running import assert_identical_runs, job, run
from tests.shards.data import encoded, write
from tests.shards.tables.saving import save_csv

BRIEF = {"train.max_steps": 3}


@pytest.fixture(scope="module")
def features(worded, tmp_path_factory):
    embed(
        str(worded),
        folder := tmp_path_factory.mktemp("features"),
        BackboneConfig(name="tiny"),
        Preprocessing(image_size=8),
    )
    return folder


def test_folds_are_stratified_keep_groups_whole_and_leave_the_test_split(worded, features):
    shards = ShardSet(worded)
    folds = [in_fold(shards, f"{number}/5") for number in range(1, 6)]
    pool = sorted([*shards.split("train").names, *shards.split("val").names])
    assert sorted(name for fold in folds for name in fold.split("val").names) == pool
    for fold in folds:
        train, val = fold.split("train"), fold.split("val")
        assert sorted([*train.names, *val.names]) == pool
        assert set(train.columns["group"]).isdisjoint(val.columns["group"])
        assert abs(len(val) - len(pool) / 5) <= 3
        assert np.bincount(val.labelled().labels).min() >= 7  # of about 13
        assert list(fold.split("test").names) == list(shards.split("test").names)
    on_features = in_fold(ShardSet(features), "2/5")
    ids = np.arange(len(folds[1].split("val")))
    assert image_split(on_features, "val").payloads(ids) == folds[1].split("val").payloads(ids)


def test_a_fold_trains_resumes_and_is_audited_on_its_own_samples(features, tmp_path):
    for name, steps in (("whole", 6), ("resumed", 3), ("resumed", 6)):
        trained = run(
            "digits-crbm", features, tmp_path / name, {"data.fold": "2/5", "train.max_steps": steps}
        )
    assert_identical_runs(tmp_path / "whole", trained.path)
    audit, val = evaluate(trained.path, "val"), trained.metrics()["val"]
    assert audit.samples == val["samples"] == len(in_fold(ShardSet(features), "2/5").split("val").labelled())
    assert audit["task_loss"] == pytest.approx(val["task_loss"])


def test_a_fold_column_gives_the_folds_and_lost_groups_are_refused(tmp_path):
    source = read_digits()
    samples = [
        replace(sample, columns={"fold": str(8 + at % 3)}) for at, sample in enumerate(source.samples[:60])
    ]
    shards = write(replace(source, samples=samples), tmp_path / "a")
    assert set(in_fold(shards, "3/3").split("val").columns["fold"]) == {"10"}
    with pytest.raises(UserError, match="gives 3 folds"):
        in_fold(shards, "1/5")
    grouped = replace(source, samples=source.samples[:60], protocol={"split_by_group": True})
    with pytest.raises(UserError, match="does not store the groups"):
        in_fold(write(grouped, tmp_path / "b"), "1/2")


def test_a_concept_share_hides_all_but_a_seeded_share(digits, tmp_path):
    def shown(share, seed=0):
        config = load_config(
            *job("digits-cbm", digits, tmp_path, {"data.concept_share": share, "run.seed": seed})
        )
        shards = as_trained(ShardSet(digits), config)
        train = shards.split("train")
        assert shards.split("val").known.all()
        assert not train.concepts[~train.known].any()
        return set(np.flatnonzero(train.known.any(1)))

    assert len(shown(0.1)) == 117
    assert shown(0.1, seed=1) != shown(0.1) < shown(0.2)


@pytest.mark.parametrize(("share", "weight"), [(1, None), (0.1, 0.9)])
def test_a_sealed_eecbm_makes_up_for_unknown_concepts_with_hsic(digits, tmp_path, share, weight):
    settings = BRIEF | {"data.concept_share": share, "model.disentangler.name": "none"}
    weights = run("digits-eecbm-sealed", digits, tmp_path, settings).network().model.loss_weights
    assert weights.get("hsic") == (weight and pytest.approx(weight * 60 * 5, rel=0.01))


@pytest.mark.parametrize("on_features", [False, True])
def test_an_external_test_set_is_checked_against_training_by_content(worded, features, tmp_path, on_features):
    stored = ShardSet(worded)
    samples = [
        conceptry.Sample(
            f"{name}-{at}", encoded(split.image(at).convert("L"), "BMP"), 0, np.float32([1, 0, 1]), "test"
        )
        for name, count in (("train", 7), ("test", 13))
        for split in [stored.split(name)]
        for at in range(count)
    ]
    # Its concepts lack the values that none of its samples has.
    concepts = [
        Concept(name=name, group=name.partition("::")[0]) for name in ("third::b", "loop", "size::low")
    ]
    data = write(conceptry.Source("other", concepts, ["4"], samples), tmp_path / "images").location
    if on_features:
        embed(data, data := tmp_path / "features", BackboneConfig(name="tiny"), Preprocessing(image_size=8))
    trained = run("digits-cbm", features if on_features else worded, tmp_path / "run", BRIEF)
    audit = evaluate(trained.path, data=str(data))
    assert (audit.samples, audit.data.seen_in_training) == (13, 7)
    encoded_split = encode_split(
        trained.network(),
        ShardSet(data),
        "test",
        LoaderOptions(Preprocessing(image_size=8), 20),
        Ranks(torch.device("cpu")),
    )
    assert encoded_split.concepts.unique(dim=0).tolist() == [[0, 1, 0, 0, 1, 0]]
    with pytest.raises(UserError, match="no training split"):
        run("digits-cbm", data, tmp_path / "none")


@pytest.mark.parametrize("model", BUILT_IN)
def test_another_runs_weights_follow_the_names(worded, tmp_path, model, caplog):
    """With concepts and classes in reverse and a class added, the old classes get the same logits."""
    caplog.set_level(logging.INFO)
    trained = run(
        f"digits-{model}",
        worded,
        tmp_path,
        BRIEF | ({"model.concept_epochs": 0} if model == "probcbm" else {}),
    )
    before = trained.network()
    task = before.config.task
    turned = {key: getattr(task, key)[::-1] for key in ("concepts", "concept_mean", "concept_std")}
    turned |= {"classes": ("x", *task.classes[::-1]), "class_counts": (1, *task.class_counts)}
    after = start_from(
        str(tmp_path), before.config.model_copy(update={"task": task.model_copy(update=turned)})
    ).eval()
    pixels = torch.rand(3, 3, 8, 8)
    then, now = before.encode(pixels), after.encode(pixels)
    torch.testing.assert_close(now.concept_logits.flip(1), then.concept_logits)
    if model not in ("ecbm", "scbm", "codebook"):  # their logits are normalised over the new class too
        torch.testing.assert_close(
            after.predict(now).label_logits.flip(1)[:, :-1], before.predict(then).label_logits
        )
    assert "New classes: x." in caplog.text


def test_a_run_starts_from_another_and_says_what_is_new(worded, features, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    first = run(
        "digits-crbm", worded, tmp_path / "a", {"train.epochs": 8, "data.concepts": ["third", "size"]}
    )
    start = {"train.init_from": str(first.path), "train.max_steps": 1, "train.lr": 1e-9, "train.head_lr": 0}
    second = run("digits-crbm", worded, tmp_path / "b", start)
    assert "New concepts: loop." in caplog.text
    assert second.metrics()["val"]["task_accuracy"] > first.metrics()["val"]["task_accuracy"] - 0.03 > 0.6
    with pytest.raises(UserError, match="was trained on images through tiny"):
        run("digits-crbm", features, tmp_path / "c", start)


def test_own_embeddings_train_predict_and_are_relabelled(tmp_path):
    labels = np.arange(200) % 3
    vectors = np.float32(np.eye(3)[labels] * 4 + np.random.default_rng(0).normal(size=(200, 3)) / 2)
    np.save(tmp_path / "x.npy", vectors)
    np.save(tmp_path / "one.npy", vectors[1])
    table = save_csv(
        tmp_path / "a.csv", [["label", "colour"], *([n, ["red", "green", "blue"][n]] for n in labels)]
    )
    shards = write(read_own_features([table], [tmp_path / "x.npy"], TableOptions()), tmp_path / "data")
    other = save_csv(tmp_path / "b.csv", [["label", "odd"], *(["abc"[n], n % 2] for n in labels)])
    write(read_relabelled(shards, [other], TableOptions()), tmp_path / "again")
    run("digits-cbm", tmp_path / "again", tmp_path / "run", {"train.epochs": 40, "train.lr": 0.05})
    prediction = conceptry.load(tmp_path / "run").predict(tmp_path / "one.npy")
    assert (prediction.label, prediction.categorical[0].value) == ("b", "green")
    config = load_config(*job("digits-cbm", tmp_path / "again", tmp_path / "run"))
    assert (
        make_network_config(config, ShardSet(tmp_path / "again")).features.mean
        == shards.manifest.features.mean
    )


def test_a_feature_shard_that_is_cut_in_mid_run_is_named(worded, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MEMORY_BYTES", 0)
    embed(str(worded), tmp_path / "data", BackboneConfig(name="tiny"), Preprocessing(image_size=8))

    def cut(*_):
        os.truncate(tmp_path / "data/train-000000.tar", 4096)

    with pytest.raises(UserError, match=r"train-000000.tar has been cut short"):
        run("digits-cbm", tmp_path / "data", tmp_path / "run", {"train.epochs": 9}, on_validation=cut)
