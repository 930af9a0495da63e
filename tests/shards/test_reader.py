import json
import subprocess
import sys

import pytest

from conceptry.shards.reader import ShardSet
from conceptry.utils.errors import UserError
from tests.shards.data import flip_byte, sample, source_of, tiny_source, write


@pytest.fixture
def shards(tmp_path):
    return write(tiny_source(), tmp_path)


def test_missing_and_cut_files_are_named_together(tmp_path, shards):
    shards.check()
    (tmp_path / "test-index.npz").unlink()
    with (tmp_path / "train-000000.tar").open("r+b") as file:
        file.truncate(3072)  # at a header, where a tar reader would notice nothing
    with pytest.raises(UserError, match=r"train-000000.tar has 3,072 bytes.*test-index.npz is missing"):
        shards.check()
    with pytest.raises(UserError, match=r"train-000000.tar is damaged"):
        shards.split("train").image(1)


@pytest.mark.parametrize(
    "offset", [0, 512, 1000, 2570, 3071], ids=["header", "label", "padding", "image", "end"]
)
def test_any_changed_byte_of_a_sample_is_noticed_when_it_is_read(tmp_path, shards, offset):
    flip_byte(tmp_path / "train-000000.tar", offset)
    shards.check()
    with pytest.raises(UserError, match=r"train-000000.tar is damaged"):
        shards.split("train").image(0)
    with pytest.raises(UserError, match=r"train-000000.tar does not match"):
        shards.verify()


def test_a_changed_index_is_noticed(tmp_path, shards):
    flip_byte(tmp_path / "train-index.npz", 100)
    with pytest.raises(UserError, match=r"train-index.npz is damaged"):
        shards.split("train")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=99, novelty=1), "version 99.*Upgrade"),
        (lambda manifest: manifest.clear(), "not a manifest"),
        (lambda manifest: manifest.pop("classes"), "damaged at 'classes'"),
        (lambda manifest: manifest["splits"]["train"].update(count=7), "do not add up"),
        (lambda manifest: manifest["splits"]["train"]["index"].update(name="../x"), "index.name"),
        (lambda manifest: manifest["concepts"].pop(), "does not agree"),
    ],
)
def test_a_bad_manifest_is_one_message(tmp_path, shards, edit, message):
    manifest = shards.manifest.model_dump(mode="json")
    edit(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=message):
        ShardSet(tmp_path).split("train")


def test_wrong_places_and_splits_say_what_there_is(tmp_path, shards):
    with pytest.raises(UserError, match=r"no split 'val'. It has: train, test"):
        shards.split("val")
    for place in ("nowhere", "train-000000.tar"):
        with pytest.raises(UserError, match="no shards at"):
            ShardSet(tmp_path / place)
    assert ShardSet(f"file://{tmp_path}/manifest.json").location == str(tmp_path)
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(UserError, match="not valid JSON"):
        ShardSet(tmp_path)


def test_any_text_can_be_a_name(tmp_path):
    names = ["", "Möwe 鳥.jpg", "a\nb", "not utf-8 \udcff", "x" * 500]
    split = write(source_of([sample(at, name=name) for at, name in enumerate(names)]), tmp_path).split(
        "train"
    )
    assert sorted(split.names) == sorted(names)
    assert split.names[-2:] == [split.names[3], split.names[-1]]


def test_reading_labels_and_images_needs_no_torch(tmp_path, shards):
    script = (
        "import sys, conceptry.shards.writing.writer, conceptry.shards.reader as r;"
        "r.ShardSet(sys.argv[1]).split('test').image(0);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == 0
