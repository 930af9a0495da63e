"""slurm/train.sh on a real two-node cluster."""

import json
import shlex

import pytest

from conceptry.trainer.runs.folder import RunFolder
from tests.running import arguments, assert_identical_runs, documented_model, job, run_on_ranks
from tests.slurm.cluster import on_cluster

pytestmark = pytest.mark.slow


def test_a_signalled_job_requeues_and_ends_bit_identical(digits, tmp_path):
    """Under ZeRO-3. test_sites.py requeues a job under DDP."""
    # One sample for each rank, so that the signal lands inside an epoch.
    keys = {"train.strategy": "zero3", "train.batch_size": 2}
    keys |= {"train.max_steps": 60, "train.checkpoint_every": 10}
    run_on_ranks(2, [job("digits-eecbm", digits, tmp_path / "whole", keys)])
    words = shlex.join(arguments(*job("digits-eecbm", digits, "two words; $HOME", keys)))
    logs = on_cluster(
        f"""
        broken=$(submit "$TRAIN" {words})
        await 'two words*/checkpoints/step-*'
        scancel --batch --signal=USR1 "$broken"
        finish "$broken"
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
    assert all(state in (tmp_path / "job-1").read_text() for state in ("Restarts=1", "JobState=COMPLETED"))
    assert "Traceback" not in logs
    assert_identical_runs(tmp_path / "whole", broken.path)


def test_defaults_mistakes_cancelling_a_users_model_and_the_doctor(digits, tmp_path):
    (tmp_path / "my_models.py").write_text(documented_model())
    endless = {"model.name": "my_models.py:DropoutCBM", "train.epochs": 9999, "train.checkpoint_every": 9}
    words = shlex.join(arguments(*job("digits-cbm", digits, "cancelled", endless)))
    logs = on_cluster(
        f"""
        default=$(sbatch --parsable "$TRAIN")
        finish "$(submit "$TRAIN" train.epoch=3)"
        cancelled=$(submit "$TRAIN" {words})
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
