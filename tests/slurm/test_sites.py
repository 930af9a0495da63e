"""slurm/train.sh under the flags, host names and file systems of real sites."""

import subprocess
import sys

import pytest

from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.runs.folder import RunFolder
from tests.running import ROOT, require, run, weight_gap
from tests.slurm.cluster import on_cluster
from tests.utils.killing import contents

pytestmark = pytest.mark.slow
SHORT = "digits-crbm train.max_steps=5 train.tensorboard_extras=false"


def python_after(folder, line, python=sys.executable):
    """A Python for the job that first runs a line of shell."""
    path = folder / "python"
    path.write_text(f'#!/bin/bash\n{line}\nexec {python} "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_no_exported_variables_no_locks_and_loopback_host_names(digits, tmp_path):
    require("gcc")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", tmp_path / "no_locks.so", ROOT / "tests/tools/no_locks.c"],
        check=True,
    )
    python = python_after(
        tmp_path, f"export LD_PRELOAD={tmp_path}/no_locks.so CONCEPTRY_CACHE={tmp_path}/cache"
    )
    # Naming one variable exports no other, like NONE.
    flags = f"--export=CONCEPTRY_PYTHON={python}"
    logs = on_cluster(
        f'finish "$(submit {flags} "$TRAIN" {SHORT} data.path={digits} train.strategy=zero1 run.dir=run)"',
        tmp_path,
        WITH_SLURM_DEBIAN="1",
    )
    assert "JobState=COMPLETED" in (tmp_path / "job-1").read_text(), logs
    assert logs.count("The job has no --cpus-per-task") == 1
    assert RunFolder(tmp_path / "run").record()["starts"][0]["ranks"] == 2
    assert not list((tmp_path / "run").glob("*.lease"))
    alone = run("digits-crbm", digits, tmp_path / "alone", {"train.max_steps": 5})
    assert weight_gap(alone.path, tmp_path / "run") < 1e-5


def test_ranks_see_all_of_their_nodes_gpus(digits, tmp_path):
    python = python_after(
        tmp_path, '[[ -z $SLURM_STEP_ID ]] || echo "$CUDA_VISIBLE_DEVICES" > gpus-$SLURM_PROCID', "python"
    )
    flags = "--nodes=1 --ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=1"
    words = f"{SHORT} data.path={digits} train.strategy=zero2 train.device=cpu run.dir=run"
    logs = on_cluster(f'finish "$(submit {flags} "$TRAIN" {words})"', tmp_path, CONCEPTRY_PYTHON=python)
    assert "JobState=COMPLETED" in (tmp_path / "job-1").read_text(), logs
    assert [(tmp_path / f"gpus-{rank}").read_text() for rank in (0, 1)] == ["0,1\n"] * 2
    alone = run("digits-crbm", digits, tmp_path / "alone", {"train.max_steps": 5})
    assert weight_gap(alone.path, tmp_path / "run") < 1e-5


def test_each_node_of_a_search_gets_all_of_its_gpus_however_they_were_asked_for(tmp_path):
    requests = {
        "--ntasks-per-node=2 --gpus-per-task=1": "2 0,1",
        "--gpus=4 --ntasks-per-gpu=1": "2 0,1",
        "--gpus=3": "1 0",
        "--array=0 --gpus-per-node=1": "1 0",
    }
    (tmp_path / "steps.py").write_text(
        "from conceptry.tune.cluster import start_on_other_nodes\n"
        "line = 'echo $SLURMD_NODENAME $SLURM_GPUS_ON_NODE $CUDA_VISIBLE_DEVICES >> found'\n"
        "[step.wait() for step in start_on_other_nodes(['bash', '-c', line])]"
    )
    jobs = [f"{flags} --wrap '{sys.executable} -P steps.py'" for flags in requests] + ['--gpus=3 "$TRAIN"']
    logs = on_cluster("\n".join(f'finish "$(sbatch --parsable --nodes=2 {job})"' for job in jobs), tmp_path)
    assert (tmp_path / "found").read_text().splitlines() == [f"n2 {gpus}" for gpus in requests.values()], logs
    assert "unequal numbers of GPUs" in logs


def test_embed_shares_its_images_between_two_nodes(digits, tmp_path):
    command = f"srun $CONCEPTRY embed {digits} --out features --backbone tiny --image-size 8"
    logs = on_cluster(f'finish "$(submit --wrap "{command}")"', tmp_path)
    assert "JobState=COMPLETED" in (tmp_path / "job-1").read_text(), logs
    assert ("rank 0's share, of 2" in logs, logs.count("holds the features of 1,797 images")) == (True, 1)
    embed(str(digits), tmp_path / "alone", BackboneConfig(name="tiny"), Preprocessing(image_size=8))
    assert contents(tmp_path / "features") == contents(tmp_path / "alone")


def test_a_failure_on_another_rank_ends_the_job_with_its_message_and_status(digits, tmp_path):
    logs = on_cluster(
        f"""
        srun --nodelist=n1 cp -r {digits} /dev/shm/local
        finish "$(submit "$TRAIN" {SHORT} data.path=/dev/shm/local run.dir=run)"
        """,
        tmp_path,
    )
    assert "conceptry: rank 1 on n2: There are no shards at /dev/shm/local" in logs
    assert "ExitCode=2:0" in (tmp_path / "job-2").read_text()
    assert "Traceback" not in logs
    assert "Requeueing" not in logs


def test_an_array_requeues_only_the_task_that_was_signalled(digits, tmp_path):
    """The last task has the array's own job number. Under --export=NONE the script finds its own Python."""
    words = "digits-crbm run.dir=seed%a run.seed=%a train.epochs=9999 train.checkpoint_every=9"
    words += f" data.path={digits} train.tensorboard_extras=false"
    export = "NONE" if sys.prefix == str(ROOT / ".venv") else "CONCEPTRY_PYTHON"
    logs = on_cluster(
        f"""
        sbatch --array=0-1 --export={export} "$TRAIN" {words}
        await 'seed0/checkpoints/step-*'; await 'seed1/checkpoints/step-*'
        scancel --batch --signal=USR1 1_1
        for _ in {{1..600}}; do scontrol show job 1_1 | grep Restarts=1 && break; sleep 0.1; done
        for task in 0 1; do scontrol show job 1_$task > task-$task; done
        """,
        tmp_path,
    )
    assert "Restarts=1" in (tmp_path / "task-1").read_text(), logs
    assert all(state in (tmp_path / "task-0").read_text() for state in ("Restarts=0", "JobState=RUNNING"))
    assert logs.count("Stopped by a signal, and saved") == 1
    assert [RunFolder(tmp_path / f"seed{task}").config().run.seed for task in (0, 1)] == [0, 1]
