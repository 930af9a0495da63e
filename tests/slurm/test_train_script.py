"""slurm/train.sh on a real two-node cluster."""

import json

import pytest

from conceptry.trainer.runs.folder import RunFolder
from tests.running import assert_identical_runs
from tests.slurm.cluster import on_cluster

pytestmark = pytest.mark.slow


def test_a_signalled_job_requeues_and_ends_bit_identical(tmp_path):
    """Under ZeRO-3. test_sites.py requeues a job under DDP."""
    # One sample for each rank, so that the signal lands inside an epoch. The two jobs run side by side.
    settings = "train.strategy=zero3 train.batch_size=2 train.max_steps=60 train.checkpoint_every=10"
    settings += " train.tensorboard_extras=false"
    logs = on_cluster(
        f"""
        whole=$(submit "$TRAIN" digits-eecbm run.dir=whole {settings})
        broken=$(submit "$TRAIN" digits-eecbm "run.dir=two words; \\$HOME" {settings})
        await 'two words*/checkpoints/step-*'
        scancel --batch --signal=USR1 "$broken"
        finish "$whole"; finish "$broken"
        """,
        tmp_path,
    )
    broken = RunFolder(tmp_path / "two words; $HOME")
    first, second = broken.record()["starts"]
    assert 0 < second["step"] < 60, logs
    assert (first["ranks"], first["engine"], first["threads"], first["host"]) == (
        2,
        "DeepSpeedEngine",
        1,
        "n1",
    )
    assert "Restarts=1" in (tmp_path / "job-2").read_text()
    assert all("JobState=COMPLETED" in (tmp_path / f"job-{number}").read_text() for number in (1, 2))
    assert "Traceback" not in logs
    assert_identical_runs(tmp_path / "whole", broken.path)


def test_defaults_mistakes_cancelling_and_the_doctor(tmp_path):
    logs = on_cluster(
        """
        default=$(sbatch --parsable "$TRAIN")
        finish "$(submit "$TRAIN" train.epoch=3)"
        cancelled=$(submit "$TRAIN" run.dir=cancelled train.epochs=9999 train.checkpoint_every=9)
        await 'cancelled/checkpoints/step-*'
        scancel "$cancelled"
        finish "$cancelled"; finish "$default"
        srun --nodes=2 "$CONCEPTRY" doctor --json > doctor.json
        """,
        tmp_path,
    )
    assert RunFolder(tmp_path / "runs/digits-eecbm").metrics()["test"]["task_accuracy"] > 0.9
    assert logs.count("Unknown config key") == 1
    assert "ExitCode=2:0" in (tmp_path / "job-2").read_text()
    assert "JobState=CANCELLED" in (tmp_path / "job-3").read_text()
    assert "Requeueing" not in logs
    assert logs.count("Stopped by a signal, and saved") == 1
    findings = json.loads((tmp_path / "doctor.json").read_text())
    assert [(rank["host"], rank["cpus"]) for rank in findings["ranks"]] == [("n1", 1), ("n2", 1)]
    assert findings["ranks"][1]["kernel_backends"]["cpu"] is None
    assert findings["all_reduce"]["correct"]
