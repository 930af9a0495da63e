import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from conceptry.trainer.config.schema import TrainConfig
from conceptry.trainer.runs.checkpoints import checkpoint_paths, load_checkpoint
from conceptry.trainer.training.optimizer import Schedule
from tests.running import assert_identical_runs, run

SCHEDULERS = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("cosine", lambda optimizer: SCHEDULERS.CosineAnnealingLR(optimizer, 30)),
        ("linear", lambda optimizer: SCHEDULERS.LinearLR(optimizer, 1, 0, 30)),
        ("step", lambda optimizer: SCHEDULERS.StepLR(optimizer, 10)),
        ("constant", lambda optimizer: SCHEDULERS.ConstantLR(optimizer, 1)),
    ],
)
def test_schedules_agree_with_torchs(name, reference):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    scheduler = reference(optimizer)
    schedule = Schedule(TrainConfig(schedule=name, lr=0.5, head_lr=5, backbone_lr=0.05), 30)
    for step in range(30):
        (rate,) = scheduler.get_last_lr()
        assert schedule.rates(step) == pytest.approx(
            {"encoder": rate, "head": 10 * rate, "backbone": rate / 10}
        )
        optimizer.step()
        scheduler.step()


def test_warm_up_is_linear():
    schedule = Schedule(TrainConfig(schedule="constant", lr=1, warmup_steps=3), 30)
    assert [schedule.rates(step)["encoder"] for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]


def test_a_plateau_cuts_the_rate_and_a_resumed_run_remembers(digits, tmp_path):
    """The accuracy with true concepts soon reaches all that they allow."""
    keys = {"train.schedule": "plateau", "train.plateau_patience": 2, "train.monitor": "true_concepts"}
    keys |= {"train.epochs": 9, "train.tensorboard_extras": False}
    whole = run("digits-cbm", digits, tmp_path / "whole", keys)
    run("digits-cbm", digits, tmp_path / "broken", keys | {"train.max_steps": 7 * 18 + 1})
    run("digits-cbm", digits, tmp_path / "broken", keys)
    assert_identical_runs(tmp_path / "whole", tmp_path / "broken")
    cuts = load_checkpoint(checkpoint_paths(whole.checkpoints)[0]).state.rate_cuts
    rates = EventAccumulator(str(whole.tensorboard)).Reload().Scalars("learning_rate/encoder")
    assert cuts >= 2
    assert rates[0].value == pytest.approx(0.003)
    assert round(math.log10(rates[0].value / rates[-1].value), 3) in (cuts - 1, cuts)
