"""`predict --out` on ranks, and after a kill."""

import os
import shutil
from signal import SIGKILL, SIGTERM
from unittest.mock import patch

import pytest

from conceptry.shards.reader import ShardSet
from conceptry.trainer.inference import table
from tests.running import conceptry, run
from tests.trainer.cli.commands import run_in_process
from tests.utils.killing import contents, killed_at

IMAGES = 200  # three batches and a bit


@pytest.fixture(scope="module")
def originals(digits, tmp_path_factory):
    folder, split = tmp_path_factory.mktemp("table"), ShardSet(digits).split("test")
    (folder / "images").mkdir()
    for number in range(IMAGES):
        split.image(number).save(folder / f"images/{number:03d}.bmp")  # all of one size
    (folder / "images/070.bmp").write_text("no image")
    (folder / "fixes.csv").write_text("image,concept,value\n100.bmp,closed_loop,1\n")
    for seed in (0, 1):
        run("digits-cbm", digits, folder / f"run{seed}", {"train.max_steps": 2, "run.seed": seed})
    return folder


@pytest.fixture
def home(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def predict(home, out, settings=None):
    """Gives the faults, and how many batches were computed."""
    with patch.object(table, "_rows", wraps=table._rows) as computed:
        _, faults = table.write_predictions(
            home / "run0",
            [home / "images"],
            home / out / "p.csv",
            settings or {},
            corrections=home / "fixes.csv",
        )
    return faults, computed.call_count


def swap_an_image(home):
    """For one with the same size and time of modification."""
    before = (path := home / "images/000.bmp").stat()
    shutil.copyfile(home / "images/001.bmp", path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_a_batch_short(home):
    path = next((home / "resumed").glob("*/*.json"))
    path.write_bytes(path.read_bytes()[:-9])


CHANGES = {
    "nothing": (lambda home: None, 1),
    "an image": (swap_an_image, 2),
    "the list": (lambda home: (home / "images/065.bmp").unlink(), 3),
    "a correction": (
        lambda home: (home / "fixes.csv").write_text("image,concept,value\n100.bmp,closed_loop,0"),
        2,
    ),
    "a setting": (lambda home: None, 4),
    "the model": (lambda home: shutil.copy(home / "run1/model.safetensors", home / "run0"), 4),
    "a kept batch": (cut_a_batch_short, 2),
}


@pytest.mark.parametrize("changed", CHANGES)
def test_a_killed_job_keeps_the_batches_that_are_still_right_and_no_others(home, changed):
    killed_at(
        SIGTERM if changed == "an image" else SIGKILL, table, "_rows", lambda: predict(home, "resumed"), 4
    )
    assert not (home / "resumed/p.csv").exists()
    change, computed = CHANGES[changed]
    change(home)
    settings = {"closed_loop": 1} if changed == "a setting" else None
    faults, _ = predict(home, "unbroken", settings)
    assert len(faults) == 1
    assert predict(home, "resumed", settings) == (faults, computed)
    assert (
        contents(home / "resumed")
        == contents(home / "unbroken")
        == {"p.csv": (home / "resumed/p.csv").read_bytes()}
    )


@pytest.mark.slow
def test_ranks_take_up_a_killed_job_and_write_what_one_process_does(home):
    predict(home, "alone")
    killed_at(SIGKILL, table, "_rows", lambda: predict(home, "ranks"), 2)
    options = "--corrections", "fixes.csv", "--out", "ranks/p.csv", "--nproc", 3
    printed = conceptry("predict", "run0", *options, "--", home / "images", status=2, cwd=home)
    assert (printed.stdout.count("Wrote 200 row(s)"), printed.stderr.count("070.bmp")) == (1, 1)
    assert "72/72" in printed.stderr, "rank 0 has the first batch and the last"
    assert contents(home / "ranks") == contents(home / "alone")


def test_ranks_need_a_table_to_write(capsys):
    run_in_process(["predict", "run", "a.png", "--nproc", 2], status=2)
    assert "Add --out" in capsys.readouterr().err
