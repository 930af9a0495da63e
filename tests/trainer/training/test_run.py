"""One process: what a run leaves, how it resumes, and what it refuses."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from conceptry.shards.reader import ShardSet, Split
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.config.presets import data_recipe
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.runs.checkpoints import checkpoint_paths, load_checkpoint
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.training.engine import Engine
from conceptry.trainer.training.logger import TrainingLogger
from conceptry.utils.errors import Diverged, Interrupted, UserError
from tests.running import assert_identical_runs, run, weight_gap

EPOCH = 18
SHORT = {"train.epochs": 3, "train.checkpoint_every": 10, "train.log_every": 5}


def short(data, folder, overrides=None, **options):
    return run("digits-eecbm", data, folder, SHORT | (overrides or {}), **options)


def curves(folder):
    events = EventAccumulator(str(folder.tensorboard), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


@pytest.fixture(scope="module")
def unbroken(digits, tmp_path_factory):
    return short(digits, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def stopped_once(digits, tmp_path_factory):
    return short(digits, tmp_path_factory.mktemp("stopped"), {"train.max_steps": 25})


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run that was told to stop in its second epoch."""
    return RunFolder(shutil.copytree(stopped_once.path, tmp_path / "run"))


def test_a_run_learns_and_leaves_its_files(unbroken, digits):
    test = unbroken.metrics()["test"]
    assert test["samples"] == len(ShardSet(digits).split("test"))
    assert test["task_accuracy"] > 0.8
    assert test["concept_accuracy"] > test["baselines"]["concept_accuracy"] + 0.2
    (start,) = unbroken.record()["starts"]
    assert (start["kernel_backend"], start["versions"]["torch"]) == ("cpu", torch.__version__.split("+")[0])
    assert unbroken.record()["fingerprint"] == ShardSet(digits).manifest.fingerprint
    assert [path.stem for path in checkpoint_paths(unbroken.checkpoints)] == [
        "step-000000054",
        "step-000000050",
    ]


def test_tensorboard_has_every_curve(unbroken):
    found = curves(unbroken)
    assert found.keys() >= {
        *(f"loss/{term}" for term in ("total", "concept", "label", "energy", "mmd")),
        *("energy/data", "energy/samples", "val/task_accuracy", "val/concept_auroc", "val/random_concepts"),
        *("learning_rate/backbone", "speed/images_per_second", "speed/data_wait_share"),
    }
    assert [step for step, _ in found["val/task_accuracy"]] == [18, 36, 54]
    first = {tag: points[0][1] for tag, points in found.items()}
    weighted = (
        5 * first["loss/concept"] + first["loss/label"] + 0.1 * (first["loss/energy"] + first["loss/mmd"])
    )
    assert first["loss/total"] == pytest.approx(weighted)
    assert 0 < first["speed/data_wait_share"] < 1


def test_a_lengthened_run_equals_an_unbroken_one(unbroken, stopped, digits):
    assert_identical_runs(unbroken.path, short(digits, stopped.path).path)


def test_a_stop_saves_and_the_same_call_resumes(unbroken, digits, tmp_path):
    stop = threading.Event()
    with pytest.raises(Interrupted, match="saved at step 18"):
        short(digits, tmp_path, stop=stop, on_validation=lambda *_: stop.set())
    assert not (tmp_path / "metrics.json").exists()
    assert_identical_runs(unbroken.path, short(digits, tmp_path).path)


def test_loader_workers_and_threads_other_than_the_main_one_change_nothing(unbroken, digits, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(short, digits, tmp_path, {"train.workers": 2}).result()
    assert_identical_runs(unbroken.path, tmp_path)


@pytest.mark.slow
def test_a_compiled_backbone_trains_to_the_same_weights(digits, tmp_path, monkeypatch):
    # Probing the processor's vector instructions, and compiling their headers, would take most of the time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    eager = short(digits, tmp_path / "eager", {"train.max_steps": 10})
    graphs_before = counters["stats"]["unique_graphs"]
    compiled = short(digits, tmp_path / "compiled", {"train.max_steps": 10, "train.compile": True})
    assert counters["stats"]["unique_graphs"] > graphs_before
    assert weight_gap(eager.path, compiled.path) < 1e-5


def test_a_finished_run_is_left_alone(unbroken, digits):
    before = unbroken.model_file.stat().st_mtime_ns
    assert len(short(digits, unbroken.path).record()["starts"]) == 1
    assert unbroken.model_file.stat().st_mtime_ns == before


def test_a_starts_events_are_read_after_those_of_the_same_second(tmp_path):
    earlier = tmp_path / f"events.out.tfevents.{int(time.time() + 0.3)}.~last-of-all-hosts.1.9"
    earlier.touch()
    TrainingLogger(tmp_path, range(5, 9), 3).close()
    assert [file == earlier for file in sorted(tmp_path.iterdir())] == [True, False]


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_falls_back_without_doubling_steps(unbroken, stopped, digits, caplog, damage):
    newest = checkpoint_paths(stopped.checkpoints)[0]
    data = newest.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    newest.write_bytes({"cut": data[: len(data) // 2], "flipped": flipped, "empty": b""}[damage])
    resumed = short(digits, stopped.path)
    assert f"{newest} is damaged" in caplog.text
    assert resumed.record()["starts"][-1]["step"] == 20
    assert_identical_runs(unbroken.path, resumed.path)
    for tag in ("loss/total", "val/task_accuracy", "test/task_accuracy"):
        assert curves(resumed)[tag] == curves(unbroken)[tag]


@pytest.mark.slow
def test_resuming_reads_nothing_before_its_position(digits, tmp_path, monkeypatch):
    settings = {"train.batch_size": 8, "train.max_steps": 20}
    short(digits, tmp_path / "run", settings)
    read, payloads = [], Split.payloads

    def counted(split, ids):
        read.extend(ids if len(split) > 1000 else ())
        return payloads(split, ids)

    monkeypatch.setattr(Split, "payloads", counted)
    copy = shutil.copytree(digits, tmp_path / "moved")  # nothing of it is in memory yet
    short(copy, tmp_path / "run", settings | {"train.max_steps": 22})
    assert 0 < len(read) <= 16


def test_a_changed_config_is_refused_with_the_difference(stopped, digits):
    before = stopped.config_file.read_text()
    with pytest.raises(UserError, match=r"train\.lr: 0\.003 -> 0\.1"):
        short(digits, stopped.path, {"train.lr": 0.1})
    assert stopped.config_file.read_text() == before
    assert stopped.finished


@pytest.mark.slow
def test_a_run_keeps_a_presets_old_value_but_not_one_that_the_user_drops(
    unbroken, digits, tmp_path, monkeypatch
):
    short(digits, tmp_path / "run", {"train.max_steps": 25})
    short(digits, tmp_path / "own", {"train.max_steps": 1, "train.warmup_steps": 3})
    monkeypatch.setitem(data_recipe("digits").values, "train.lr", 0.5)
    assert load_config("digits-eecbm").train.lr == 0.5
    assert_identical_runs(unbroken.path, short(digits, tmp_path / "run").path)
    with pytest.raises(UserError, match=r"train\.warmup_steps: 3 -> 0"):
        short(digits, tmp_path / "own")


def test_a_finished_run_without_checkpoints_keeps_its_model(stopped, digits):
    before = stopped.model_file.read_bytes()
    shutil.rmtree(stopped.checkpoints)
    with pytest.raises(UserError, match="would overwrite its model"):
        short(digits, stopped.path)
    assert stopped.model_file.read_bytes() == before


def test_a_run_that_is_always_stopped_at_once_still_gains_ground(stopped, digits):
    (stopped.checkpoints / ".ipynb_checkpoints").mkdir()
    stop = threading.Event()
    stop.set()
    for step in (26, 27):
        with pytest.raises(Interrupted, match=f"saved at step {step}"):
            short(digits, stopped.path, stop=stop)


@pytest.mark.slow
def test_changed_shards_are_refused(stopped, tmp_path):
    write_shards(read_digits(seed=1), tmp_path / "other", workers=1, progress=False)
    with pytest.raises(UserError, match="have changed"):
        short(tmp_path / "other", stopped.path)


def test_a_newer_format_is_refused(stopped, digits):
    stopped.record_file.write_text(json.dumps(stopped.record() | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade conceptry"):
        short(digits, stopped.path)


def test_a_users_own_files_are_not_overwritten(digits, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        short(digits, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.batch_size": 5000}, "exceeds the 1168 training samples"),
        ({"data.concepts": ["closed_lop"]}, "Did you mean 'closed_loop'"),
        ({"data.concepts": 9}, "only 5 concepts"),
        ({"model.langevin.backend": "cuda", "train.device": "cpu"}, "backend=cuda cannot run"),
        ({"model.langevin.form": "hidden"}, "model.langevin"),
        ({"train.concept_weights": [1, 2]}, "needs 5 weights"),
        ({"model.name": "cbm", "model.mode": "sequential"}, "Lower model.concept_epochs"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_training(digits, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        short(digits, tmp_path, overrides)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_bad_shard_is_named_before_training(digits, tmp_path, damage):
    shard = sorted(shutil.copytree(digits, tmp_path / "data").glob("test*.tar"))[-1]
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:5120])
    with pytest.raises(UserError, match=shard.name):
        short(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_non_finite_term_is_named_and_the_last_good_checkpoint_stays(digits, tmp_path, monkeypatch):
    step = Engine.step

    def sabotaged(engine, batches, index, rates, **options):
        if index == 22:
            engine.network.model.anchors.fill_(float("inf"))
        return step(engine, batches, index, rates, **options)

    monkeypatch.setattr(Engine, "step", sabotaged)
    with pytest.raises(Diverged, match=r"At step 23 the loss term 'mmd' is \w+\. .*step-000000020"):
        short(digits, tmp_path)
    kept = load_checkpoint(checkpoint_paths(tmp_path / "checkpoints")[0])
    assert kept.state.step == 20
    assert all(tensor.isfinite().all() for tensor in kept.network.values())


@pytest.mark.slow
def test_early_stopping_keeps_the_best_weights_also_across_a_resume(digits, tmp_path):
    # A rate this high makes the validation loss jump about.
    settings = {"train.epochs": 40, "train.patience": 2, "train.monitor": "task_loss", "train.lr": 0.05}
    seen = {}
    whole = short(
        digits, tmp_path / "a", settings, on_validation=lambda e, s: seen.update({e: s["task_loss"]})
    )
    best = min(seen, key=seen.get)
    assert max(seen) == best + 2 < 40
    assert (whole.metrics()["best_step"], whole.metrics()["val"]["task_loss"]) == (best * EPOCH, seen[best])
    short(digits, tmp_path / "b", settings | {"train.max_steps": (best + 1) * EPOCH + 3})
    assert_identical_runs(whole.path, short(digits, tmp_path / "b", settings).path)


def test_a_hook_can_end_the_run(digits, tmp_path):
    assert short(digits, tmp_path, on_validation=lambda epoch, _: epoch == 2).metrics()["steps"] == 2 * EPOCH


def test_sequential_training_moves_the_concepts_and_then_the_head(digits, tmp_path):
    settings = {"model.mode": "sequential", "model.concept_epochs": 1, "train.epochs": 2}
    saves = {"train.checkpoint_every": EPOCH // 2, "train.keep_checkpoints": 4}
    last, _, between_stages, early = checkpoint_paths(
        run("digits-cbm", digits, tmp_path, settings | saves).checkpoints
    )
    states = [load_file(path) for path in (early, between_stages, last)]

    def moved(name):
        return [not states[at][f"network/{name}"].equal(states[at + 1][f"network/{name}"]) for at in (0, 1)]

    assert moved("model.concept_layer.weight") == moved("backbone.body.0.weight") == [True, False]
    assert moved("model.head.weight") == [False, True]


@pytest.mark.slow
def test_the_head_stage_spares_the_backbones_backward_pass(digits, tmp_path):
    settings = {"model.mode": "sequential", "model.concept_epochs": 1, "train.epochs": 2}
    passes = []
    with FlopCounterMode(display=False) as counter:

        def note(*_):
            passes.append(counter.get_flop_counts()["Global"][torch.ops.aten.convolution_backward])

        run("digits-cbm", digits, tmp_path, settings, on_validation=note)
    assert 0 < passes[0] == passes[1]


def test_patience_also_ends_a_run_that_keeps_its_last_weights(digits, tmp_path):
    settings = {"train.epochs": 40, "train.patience": 2, "train.monitor": "last", "train.lr": 0.05}
    seen = []
    trained = short(digits, tmp_path, settings, on_validation=lambda _, s: seen.append(s["task_accuracy"]))
    assert len(seen) == seen.index(max(seen)) + 3 < 40
    assert trained.metrics()["best_step"] == trained.metrics()["steps"] == len(seen) * EPOCH


def test_a_model_anneals_a_loss_weight(digits, tmp_path):
    def trained(model, steps):
        settings = {"model.name": f"tests.tools.plugins:{model}", "train.log_every": 1}
        return run("digits-cbm", digits, tmp_path / model, settings | {"train.max_steps": steps})

    found = {tag: [value for _, value in points] for tag, points in curves(trained("Annealed", 4)).items()}
    rest = [
        5 * concept + other for concept, other in zip(found["loss/concept"], found["loss/label"], strict=True)
    ]
    weights = [(found["loss/total"][at] - rest[at]) / found["loss/spread"][at] for at in range(4)]
    assert weights == pytest.approx([0, 1, 1 / 2, 1 / 3], abs=1e-4)


def test_training_leaves_torchs_settings_and_the_environment_alone(digits, tmp_path, monkeypatch):
    def settings():
        return torch.get_num_threads(), torch.get_rng_state().tolist(), dict(os.environ)

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    torch.set_num_threads(2)
    try:
        before = settings()
        (start,) = short(digits, tmp_path, {"train.max_steps": 1}).record()["starts"]
        assert (start["threads"], settings()) == (1, before)
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
def test_a_subset_of_concepts(digits, tmp_path):
    def names(folder, choice):
        trained = short(digits, tmp_path / folder, {"data.concepts": choice, "train.max_steps": 40})
        assert trained.metrics()["test"]["concept_auroc"] > 0.9  # so the columns are the right ones
        return [concept.name for concept in trained.network().config.task.concepts]

    assert names("named", ["diagonal_stroke", "open_curve"]) == ["open_curve", "diagonal_stroke"]
    assert set(names("two", 2)) < set(names("three", 3))


def test_accumulation_equals_one_batch_without_batch_statistics(digits, tmp_path):
    from conceptry.shards.images.settings import Preprocessing
    from conceptry.trainer.backbones.backbone import BackboneConfig

    embed(str(digits), tmp_path / "features", BackboneConfig(name="tiny"), Preprocessing(image_size=8))
    for parts in (1, 4):
        settings = {"train.accumulation": parts, "train.max_steps": 10, "train.optimizer": "sgd"}
        run("digits-cbm", tmp_path / "features", tmp_path / str(parts), settings)
    assert weight_gap(tmp_path / "1", tmp_path / "4") < 1e-6


@pytest.mark.slow
def test_bf16_trains_a_timm_backbone_and_stores_float32(digits, tmp_path):
    settings = {"backbone.name": "test_resnet", "data.image_size": 64, "train.max_steps": 3}
    plain = short(digits, tmp_path / "fp32", settings)
    halved = short(digits, tmp_path / "bf16", settings | {"train.precision": "bf16"})
    assert {t.dtype for t in load_file(halved.model_file).values() if t.is_floating_point()} == {
        torch.float32
    }
    exact, rounded = (curves(folder)["loss/total"][0][1] for folder in (plain, halved))
    assert 0 < abs(exact - rounded) < 0.05 * exact


@pytest.mark.parametrize("batch_norm", ["grouped", "local"])
@pytest.mark.slow
def test_batch_norm_and_augmentation_resume_bit_identically(digits, tmp_path, batch_norm):
    settings = {
        "backbone.name": "test_resnet",
        "backbone.batch_norm": batch_norm,
        "data.augment": {"crop_scale": 0.6, "color_jitter": 0.2},
    }
    for name, steps in (("whole", 5), ("resumed", 2), ("resumed", 5)):
        short(digits, tmp_path / name, settings | {"train.max_steps": steps})
    assert_identical_runs(tmp_path / "whole", tmp_path / "resumed")
