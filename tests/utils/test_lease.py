"""Locks on file systems whose own do not hold."""

import errno
import fcntl
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from conceptry.shards.writing import split_writer, writer
from conceptry.trainer.runs import folder as runs
from conceptry.utils import lease
from conceptry.utils.errors import UserError
from conceptry.utils.files import locked
from tests.running import run
from tests.shards.data import tiny_source
from tests.utils.killing import contents, killed_at


@pytest.fixture(autouse=True, params=[errno.ENOLCK, errno.ENOSYS, None], ids=["ENOLCK", "ENOSYS", "local"])
def _broken_locks(request, monkeypatch):
    def flock(*_):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)


@contextmanager
def held_by_a_process(path, machine=None):
    reader, announce = os.pipe()
    if (child := os.fork()) == 0:
        try:
            if machine:
                lease._machine = lambda: machine
            with locked(path):
                os.write(announce, b".")
                time.sleep(60)
        finally:
            os._exit(0)
    os.close(announce)
    try:
        assert os.read(reader, 1)
        yield child
    finally:
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_a_second_job_in_a_runs_folder_is_refused(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "LOCK_PATIENCE", 0)
    with held_by_a_process(tmp_path / ".lock", "elsewhere"), pytest.raises(UserError, match="Another job"):
        run("digits-cbm", digits, tmp_path, {"train.max_steps": 1})
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize(("machine", "expiry"), [(None, float("inf")), ("elsewhere", 0.1)])
def test_a_killed_holder_is_no_obstacle(tmp_path, monkeypatch, machine, expiry):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", expiry)
    with held_by_a_process(tmp_path / ".lock", machine):
        pass
    (left,) = tmp_path.glob("*.lease")
    with locked(tmp_path / ".lock", 0):
        assert not left.exists()
    assert not list(tmp_path.glob("*.lease"))


def test_a_copy_of_a_held_folder_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", float("inf"))
    with locked(tmp_path / "run/.lock"):
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
        with locked(copy / ".lock", 0):
            assert len(list(copy.glob("*.lease"))) == 1


def test_a_suspended_holder_that_was_passed_over_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    with held_by_a_process(tmp_path / ".lock", "elsewhere") as child:
        os.kill(child, signal.SIGSTOP)
        with locked(tmp_path / ".lock"):
            os.kill(child, signal.SIGCONT)
            assert os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT).si_status == 1


def test_holders_that_come_at_once_take_turns(tmp_path):
    inside = []

    def company(_):
        with locked(tmp_path / ".lock"):
            inside.append(None)
            time.sleep(0.002)
            count = len(inside)
            inside.pop()
        return count

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(company, range(30))) == {1}


def test_terminated_sharding_gives_up_its_lease_and_killed_sharding_is_repeated(tmp_path):
    def shard():
        return writer.write_shards(tiny_source(), tmp_path / "out", workers=0, progress=False)

    killed_at(signal.SIGTERM, split_writer, "store_file", shard)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".conceptry-partial"]
    killed_at(signal.SIGKILL, split_writer, "store_file", shard)
    files = {file.name for file in shard().files()}
    assert set(contents(tmp_path / "out")) == {"manifest.json", *files}
