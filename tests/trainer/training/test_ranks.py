"""The same weights on any number of ranks, under any strategy, and across a move between them.

These are whole runs. test_global_batch.py compares the steps of every model and disentangler.
"""

import sys

import pytest
import torch

from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.launch import run_local_ranks
from tests.running import assert_identical_runs, job, run, run_on_ranks, training, weight_gap

pytestmark = pytest.mark.slow
ZERO = ("zero1", "zero2", "zero3")
CLUB = {"model.disentangler.name": "club"}
CASES = {
    "eecbm": ("digits-eecbm", {}),
    "club": ("digits-crbm", CLUB),
    # An odd batch in uneven slices, with every option that touches the gradient.
    "options": (
        "digits-eecbm",
        {
            "train.batch_size": 66,
            "train.accumulation": 2,
            "train.optimizer": "sgd",
            "train.clip_norm": 0.5,
            "train.class_weights": "balanced",
            "model.intervention_rate": 0.3,
            "data.augment.shift": 0.2,
        },
    ),
    "frozen": ("digits-crbm", CLUB | {"backbone.frozen": True}),
    "features": ("digits-eecbm", {}),
    "worded": ("digits-ecbm", {"data.concept_share": 0.5, "data.fold": "1/3", "model.inference_steps": 2}),
    # Two steps to an epoch, so that a resume at step 7 falls in the stage that skips the backbone.
    "sequential": (
        "digits-cbm",
        {
            "model.mode": "sequential",
            "model.concept_epochs": 2,
            "train.batch_size": 400,
            "train.clip_norm": 0.5,
        },
    ),
    "sparse": ("digits-cbm", {"model.head_concepts": 2, "model.mode": "independent"}),
    "resnet": ("digits-cbm", {"backbone.name": "test_resnet", "train.optimizer": "sgd", "train.lr": 1e-5}),
}
# The manual's bound is for 20 steps. These cases are about a path through the code, which 10 take as well.
BRIEF = ("frozen", "features", "worded", "sequential", "sparse")
OFFLOAD = {"train.zero.offload_optimizer": True}
LAYOUTS = {
    "ddp": {},
    **{name: {"train.strategy": name} for name in ("zero1", "zero2")},
    "zero3": {"train.strategy": "zero3", "train.zero.persistence_threshold": 0},
    "zero2-offload": {"train.strategy": "zero2"} | OFFLOAD,
    "zero3-offload": {"train.strategy": "zero3", "train.zero.offload_parameters": True} | OFFLOAD,
}
WHOLE = [
    *((case, "ddp") for case in CASES),
    *((case, layout) for case in ("club", "options") for layout in ZERO),
    ("eecbm", "zero3"),
    *(("club", "zero2-offload"), ("eecbm", "zero3-offload"), ("frozen", "zero3"), ("features", "zero3")),
    ("resnet", "zero3"),
    ("sparse", "zero3"),
    *(("sequential", layout) for layout in ("zero2", "zero3")),
]
RESUMED = [("club", layout) for layout in ("ddp", *ZERO, "zero2-offload")] + [
    ("options", "zero2"),
    *(("sequential", layout) for layout in ("ddp", "zero2", "zero3")),
    ("resnet", "zero3"),
]
MOVED = [("eecbm", "ddp"), ("club", "zero2"), ("eecbm", "zero3")]


@pytest.fixture(scope="module")
def runs(digits, worded, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    embed(str(digits), root / "shards", BackboneConfig(name="tiny"), Preprocessing(image_size=8))

    def part(case, layout, folder, steps=None):
        (preset, overrides), steps = CASES[case], steps or (10 if case in BRIEF else 20)
        data = {"features": root / "shards", "worded": worded}.get(case, digits)
        return preset, data, root / folder, overrides | LAYOUTS[layout] | {"train.max_steps": steps}

    for case in CASES:
        run(*part(case, "ddp", case))

    def jobs(prefix, pairs, steps=None):
        return [job(*part(case, layout, f"{prefix}{case}-{layout}", steps)) for case, layout in pairs]

    run_on_ranks(1, jobs("moved-", MOVED, 7))
    run(*part("club", "ddp", "switched", 7))
    run_on_ranks(
        2,
        [
            *jobs("resumed-", RESUMED, 7),
            *jobs("", WHOLE),
            *jobs("resumed-", RESUMED),
            *jobs("moved-", MOVED, 13),
            job(*part("club", "zero3", "switched", 13)),
        ],
    )
    run_on_ranks(1, jobs("moved-", MOVED))
    run(*part("club", "ddp", "switched"))
    return root


def layouts_of(folder):
    return [
        (start["ranks"], start["engine"], start["step"]) for start in RunFolder(folder).record()["starts"]
    ]


@pytest.mark.parametrize(("case", "layout"), WHOLE)
def test_two_ranks_match_one_process(runs, case, layout):
    engine = "DistributedDataParallel" if layout == "ddp" else "DeepSpeedEngine"
    assert layouts_of(runs / f"{case}-{layout}") == [(2, engine, 0)]
    assert weight_gap(runs / case, runs / f"{case}-{layout}") < 1e-5


def test_twenty_steps_move_the_weights_far_more_than_that(runs, digits):
    assert (
        weight_gap(runs / "eecbm", run("digits-eecbm", digits, runs / "19", {"train.max_steps": 19}).path)
        > 1e-3
    )


def test_two_ranks_score_each_sample_once(runs):
    alone, shared = (RunFolder(runs / name).metrics()["test"] for name in ("eecbm", "eecbm-zero3"))
    assert alone["samples"] % 2 == 1
    for key in ("samples", "task_accuracy", "random_concepts", "random_residual", "task_loss"):
        assert shared[key] == pytest.approx(alone[key], abs=1e-5)


@pytest.mark.parametrize(("case", "layout"), RESUMED)
def test_a_resumed_run_is_bit_identical(runs, case, layout):
    assert [step for *_, step in layouts_of(runs / f"resumed-{case}-{layout}")] == [0, 7]
    assert_identical_runs(runs / f"{case}-{layout}", runs / f"resumed-{case}-{layout}")


@pytest.mark.parametrize(("case", "layout"), MOVED)
def test_a_run_moves_to_more_ranks_and_back(runs, case, layout):
    folder = runs / f"moved-{case}-{layout}"
    assert [(count, step) for count, _, step in layouts_of(folder)] == [(1, 0), (2, 7), (1, 13)]
    assert weight_gap(runs / case, folder) < 1e-5


def test_a_run_moves_between_strategies(runs):
    assert [step for *_, step in layouts_of(runs / "switched")] == [0, 7, 13]
    assert weight_gap(runs / "club", runs / "switched") < 1e-5


def test_three_ranks_resume_bit_identically(digits, tmp_path):
    """With two ranks a sum has only one order; with three, DDP's buckets decide it."""
    parts = (("resumed", 3), ("whole", 8), ("resumed", 8))
    run_on_ranks(
        3, [job("digits-eecbm", digits, tmp_path / name, {"train.max_steps": n}) for name, n in parts]
    )
    assert_identical_runs(tmp_path / "whole", tmp_path / "resumed")
    alone = run("digits-eecbm", digits, tmp_path / "alone", {"train.max_steps": 8})
    assert weight_gap(alone.path, tmp_path / "whole") < 1e-5


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_gpu_run_resumes_bit_identically(digits, tmp_path, strategy):
    settings = {"train.device": "cuda", "train.strategy": strategy, "model.langevin.backend": "cuda"}
    parts = (("whole", 20), ("resumed", 7), ("resumed", 20))
    jobs = [
        job("digits-eecbm", digits, tmp_path / name, settings | {"train.max_steps": n}) for name, n in parts
    ]
    assert run_local_ranks([sys.executable, *training(jobs)], min(2, torch.cuda.device_count())) == 0
    assert_identical_runs(tmp_path / "whole", tmp_path / "resumed")
