"""The real command, killed, signalled and starved of disk."""

import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from conceptry.trainer.runs.checkpoints import checkpoint_paths, load_checkpoint
from conceptry.trainer.runs.folder import RunFolder
from tests.running import arguments, assert_identical_runs, conceptry, job, require, run, wait_until
from tests.warm import started_python, with_warm_commands

pytestmark = pytest.mark.slow
# CONCEPTRY_TEST_KILLS=20 runs the long version.
KILLS = int(os.environ.get("CONCEPTRY_TEST_KILLS", "4"))
ENDLESS = {"train.epochs": 10_000, "train.checkpoint_every": 5}


def words(data, folder, overrides):
    return ["train", *arguments(*job("digits-eecbm", data, folder, overrides))]


def started(*command):
    return started_python("-m", "conceptry", *command)


def saved_step(folder):
    paths = checkpoint_paths(folder / "checkpoints")
    return int(paths[0].stem.removeprefix("step-")) if paths else 0


def wait_for_progress(process, folder):
    before = saved_step(folder)
    wait_until(lambda: saved_step(folder) > before or process.poll() is not None)
    assert process.poll() is None, process.stderr


def assert_all_end(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, processes)), seconds=30)


def freeze(process):
    """Returns when no thread runs any longer, not even in the kernel."""
    process.send_signal(signal.SIGSTOP)
    frozen = psutil.Process(process.pid)
    wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
    for thread in frozen.threads():
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda thread=thread: psutil.Process(thread.id).status() == psutil.STATUS_STOPPED)


def test_sigkills_at_random_moments_change_nothing(digits, tmp_path):
    settings = {"train.epochs": 3 * KILLS, "train.checkpoint_every": 7}
    folder, dice, torn_saves = tmp_path / "killed", random.Random(0), 0

    def saving():
        return any((folder / "checkpoints").glob(".*"))

    for kill in range(KILLS):
        with started(*words(digits, folder, settings)) as process:
            wait_for_progress(process, folder)
            if kill % 2:
                time.sleep(dice.uniform(0, 0.1))
                continue
            while process.poll() is None:  # freeze it, to be sure that the kill lands inside a save
                if saving():
                    freeze(process)
                    if saving():
                        break
                    process.send_signal(signal.SIGCONT)
        torn_saves += saving()
    assert torn_saves == (KILLS + 1) // 2
    conceptry(*words(digits, folder, settings))
    assert len(RunFolder(folder).record()["starts"]) == KILLS + 1
    assert_identical_runs(run("digits-eecbm", digits, tmp_path / "whole", settings).path, folder)


def test_a_second_job_is_refused_and_a_signal_saves_all_ranks(digits, tmp_path):
    settings = ENDLESS | {"train.checkpoint_every": 10**6, "train.workers": 1}
    with started(*words(digits, tmp_path, settings), "--nproc", "2") as process:
        wait_until(lambda: "\nstep " in process.stderr or process.poll() is not None)
        with pytest.raises(Exception, match=r"Another job \(process \d+ on"):
            run("digits-eecbm", digits, tmp_path, settings)
        family = psutil.Process(process.pid).children(recursive=True)
        for member in [process, *family]:  # as SLURM does
            member.send_signal(signal.SIGUSR1)
        assert process.wait(timeout=120) == 75
        messages = process.stderr
    assert messages.count(f"saved at step {saved_step(tmp_path)}.") == 1
    assert "Traceback" not in messages
    assert_all_end(family)


@pytest.mark.parametrize("victim", ["rank", "worker", "launcher"])
def test_a_killed_process_ends_the_whole_job(digits, tmp_path, victim):
    with started(*words(digits, tmp_path, ENDLESS | {"train.workers": 1}), "--nproc", "2") as process:
        wait_for_progress(process, tmp_path)
        launcher = psutil.Process(process.pid)
        family, rank = launcher.children(recursive=True), launcher.children()[1]
        worker = min(rank.children(), key=lambda child: child.pid)  # validation has its own too
        {"rank": rank, "worker": worker, "launcher": launcher}[victim].kill()
        assert process.wait(timeout=60) not in (0, 75)
    assert_all_end(family)


def test_several_ranks_give_one_message(digits, tmp_path):
    mistake = conceptry(*words(digits, tmp_path, {"train.epoch": 1}), "--nproc", 2, status=2)
    assert mistake.stderr == "conceptry: Unknown config key 'train.epoch'. Did you mean 'train.epochs'?\n"
    exploding = {"model.langevin.step_size": 1e38, "model.lambda_e": 1}
    messages = conceptry(*words(digits, tmp_path, exploding), "--nproc", 2, status=1).stderr
    assert messages.count("At step 1 the loss term 'energy' is") == 1
    assert "Traceback" not in messages


def test_a_full_disk_leaves_the_last_checkpoint_whole(digits, tmp_path):
    require("unshare", root=True)
    settings = {"train.epochs": 2, "train.checkpoint_every": 5}
    begun = run("digits-eecbm", digits, tmp_path / "run", settings | {"train.max_steps": 10})
    room = sum(file.stat().st_size + 4096 for file in begun.path.rglob("*")) + 150_000
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=$0 tmpfs disk; cp -r run disk; "$@"; s=$?; cp -r disk/run full; exit $s'
    command = ["unshare", "--mount", "bash", "-c", script, room, "conceptry"]
    result = with_warm_commands(*command, *words(digits, "disk/run", settings), cwd=tmp_path, status=2)
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    left = sorted((tmp_path / "full/checkpoints").iterdir())
    assert [load_checkpoint(path).state.step for path in left] == [5, 10]
    for name in ("config.yaml", "model.safetensors", "metrics.json"):  # the finished run is as it was
        assert (tmp_path / "full" / name).read_bytes() == (begun.path / name).read_bytes()
    for name in ("full", "whole"):
        run("digits-eecbm", digits, tmp_path / name, settings)
    assert_identical_runs(tmp_path / "whole", tmp_path / "full")


def test_a_disk_that_fills_between_checkpoints_gives_one_message(digits, tmp_path):
    require("unshare", root=True)
    script = """
        mount -t tmpfs -o size=2m tmpfs "$0"
        "$@" &
        until compgen -G "$0/tensorboard/*" > /dev/null || ! kill -0 $!; do sleep 0.1; done
        cat /dev/zero > "$0/other" 2> /dev/null
        wait $!
    """
    settings = {"train.epochs": 10_000, "train.checkpoint_every": 10**6, "train.log_every": 1}
    command = ["unshare", "--mount", "bash", "-c", script, tmp_path, "conceptry"]
    result = with_warm_commands(*command, *words(digits, tmp_path, settings), status=2)
    assert result.stderr.count("No space left on device") == 1
    assert "Traceback" not in result.stderr
