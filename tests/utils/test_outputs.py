"""The rule on outputs, apart from any command."""

import os
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pytest

from conceptry.utils.errors import UserError
from conceptry.utils.locations import without_folders
from conceptry.utils.outputs import BLANK_SEAL, Outputs, is_unchanged, sealed
from tests.utils.killing import contents, killed_at

NAMES = ["a.csv", "sub/b.csv"]


def write(folder, text, names=NAMES, **options):
    outputs = Outputs(folder, NAMES, **options)
    with outputs.writing(obsolete=NAMES):
        for name in names:
            outputs.write(name, text)


def whole(text):
    return {"a.csv": text, "sub": None, "sub/b.csv": text}


def test_our_own_files_are_replaced_and_deleted_and_nothing_lies_beside_them(tmp_path):
    write(tmp_path, "first")
    write(tmp_path, "second", ["sub/b.csv"])
    assert contents(tmp_path) == {"sub": None, "sub/b.csv": b"second"}


def test_an_edited_file_is_the_users_until_they_say_otherwise(tmp_path):
    write(tmp_path, "first")
    (tmp_path / "sub/b.csv").write_text("fixed")
    with pytest.raises(UserError, match=r"b\.csv would be overwritten.*--overwrite"):
        write(tmp_path, "second")
    assert contents(tmp_path) == whole(b"first") | {"sub/b.csv": b"fixed"}
    write(tmp_path, "second", overwrite=True)
    write(tmp_path, "third")
    assert contents(tmp_path) == whole(b"third")


def test_an_edit_during_the_work_is_kept(tmp_path):
    outputs = Outputs(tmp_path, ["a.csv"])
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"), outputs.writing():
        outputs.write("a.csv", "ours")
    assert contents(tmp_path) == {"a.csv": b"mine"}


def test_a_copy_that_the_user_keeps_under_another_name_is_theirs(tmp_path):
    write(tmp_path, "first")
    (tmp_path / "a.csv").rename(tmp_path / "final.csv")
    with pytest.raises(UserError, match="--overwrite"):
        Outputs(tmp_path, ["final.csv"])


def test_an_empty_file_has_nothing_to_lose(tmp_path):
    (tmp_path / "a.csv").touch()
    write(tmp_path, "first")
    assert contents(tmp_path) == whole(b"first")


def test_overwriting_spares_inputs_and_folders(tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    (tmp_path / "link").symlink_to("a.csv")
    with pytest.raises(UserError, match="an input of this command"):
        write(tmp_path, "first", overwrite=True, inputs=[tmp_path / "link"])
    (tmp_path / "sub/b.csv").mkdir(parents=True)
    with pytest.raises(UserError, match="not a plain file"):
        write(tmp_path, "first", overwrite=True)


@pytest.mark.parametrize(("owner", "name"), [(os, "fsync"), (Path, "write_bytes"), (Path, "replace")])
def test_after_a_kill_at_any_step_the_command_can_be_repeated(tmp_path, owner, name):
    write(tmp_path, "first")
    killed_at(SIGKILL, owner, name, lambda: write(tmp_path, "second"), call=2)
    assert list(tmp_path.rglob("*.partial"))
    write(tmp_path, "third")
    assert contents(tmp_path) == whole(b"third")


def test_a_terminated_command_leaves_nothing_or_everything(tmp_path):
    killed_at(SIGTERM, Path, "write_bytes", lambda: write(tmp_path / "new/out", "first"), call=2)
    assert contents(tmp_path) == {}
    killed_at(SIGTERM, Path, "replace", lambda: write(tmp_path, "first"), call=2)
    assert contents(tmp_path) == whole(b"first")


def test_a_cache_that_cannot_be_written_costs_only_the_next_repeat(tmp_path, caplog):
    os.environ["CONCEPTRY_CACHE"] = os.devnull
    write(tmp_path, "first")
    assert "CONCEPTRY_CACHE" in caplog.text
    with pytest.raises(UserError, match="--overwrite"):
        write(tmp_path, "second")
    assert contents(tmp_path) == whole(b"first")


def test_a_seal_shows_any_change():
    page = sealed(f"<meta {BLANK_SEAL}> text".encode())
    assert [is_unchanged(text) for text in (page, page + b".", b"text")] == [True, False, None]


@pytest.mark.parametrize(
    ("value", "public"),
    [
        ("/home/ann lee/w.pt", "w.pt"),
        ("~ann/runs/a/", "a"),
        ("../ann/w.pt", "w.pt"),
        ("local-dir:/home/ann/net", "local-dir:net"),
        ("open_clip:/home/ann/clip at 224 px", "open_clip:clip at 224 px"),
        ("https://ann:secret@clinic.example/data/xrays?sig=a/b", "xrays"),
        ("s3://clinic", "…"),
        ({"files": ["/home/ann/a", 3]}, {"files": ["a", 3]}),
        ("hf-hub:timm/resnet18", "hf-hub:timm/resnet18"),
        ("1/5", "1/5"),
    ],
)
def test_a_location_keeps_only_its_last_name(value, public):
    assert without_folders(value) == public
