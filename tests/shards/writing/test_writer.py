import errno
import os
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import webdataset
from PIL import Image

from conceptry.shards.format.tars import ShardFile, label_members
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing import split_writer, writer
from conceptry.utils.errors import UserError
from tests.shards.data import (
    encoded,
    flip_byte,
    images_split,
    noise,
    number_of,
    sample,
    smooth,
    source_of,
    tiny_source,
    write,
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_labels_and_pixels_come_back(tmp_path):
    shards = write(tiny_source(), tmp_path)
    assert {name: info.count for name, info in shards.manifest.splits.items()} == {"train": 50, "test": 10}
    split = shards.split("train")
    numbers = [number_of(name) for name in split.names]
    assert numbers != sorted(numbers) == [at for at in range(60) if at % 6]
    for at, number in enumerate(numbers):
        assert split.labels[at] == number % 5
        assert split.known[at].tolist() == [True, number % 3 != 0, True]
        assert split.concepts[at].tolist() == [number % 2, 0.25 if number % 3 else 0, number % 4]
        assert np.array_equal(split.image(at), noise(number))


def test_stock_webdataset_reads_every_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(split_writer, "SHARD_SAMPLES", 16)
    split = write(tiny_source(), tmp_path).split("train")
    assert [shard.count for shard in split.shards] == [16, 16, 16, 2]
    tars = [str(tmp_path / shard.name) for shard in split.shards]
    read = list(webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8"))
    assert [item["json"]["name"] for item in read] == list(split.names)
    for item in read:
        number = number_of(item["json"]["name"])
        assert {key for key in item if not key.startswith("__")} == {"png", "cls", "json"}
        assert item["cls"] == number % 5
        assert item["json"]["concepts"] == [number % 2, 0.25 if number % 3 else None, number % 4]
        assert np.array_equal(item["png"], noise(number))


def test_shards_are_also_limited_by_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(split_writer, "SHARD_BYTES", 30_000)
    assert [shard.count for shard in write(tiny_source(), tmp_path).split("train").shards] == [10] * 5


def test_the_same_data_gives_the_same_bytes_in_any_order_and_with_any_workers(tmp_path):
    source = tiny_source(100)
    write(source, tmp_path / "a")
    write(replace(source, samples=source.samples[::-1]), tmp_path / "b", workers=3)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    others = [sample(at) for at in range(1, 6)]
    changes = [
        {},
        {"label": 1},
        {"image": noise(99)},
        {"split": "val"},
        {"name": "x"},
        {"concepts": np.zeros(3)},
    ]
    sources = [source_of([replace(sample(0), **change), *others]) for change in changes]
    prints = [write(source, tmp_path / str(at)).manifest.fingerprint for at, source in enumerate(sources)]
    assert len(set(prints)) == len(changes)
    elsewhere = replace(sources[0], protocol={"layout": "mirror"})
    assert write(elsewhere, tmp_path / "same").manifest.fingerprint == prints[0]


def test_original_bytes_are_kept_under_their_true_extension(tmp_path):
    files = {form: encoded(smooth(0, 20, 30), form) for form in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")}
    for form, data in files.items():
        (tmp_path / f"{form}.jpg").write_bytes(data)
    images_split([tmp_path / f"{form}.jpg" for form in files], tmp_path / "out", max_side=30)
    with tarfile.open(tmp_path / "out/train-000000.tar") as tar:
        stored = {member.name.split(".")[1]: tar.extractfile(member).read() for member in tar}
    assert {form: stored[form.lower().replace("jpeg", "jpg")] for form in files} == files


@pytest.mark.parametrize("form", ["JPEG", "PNG", "array", "floats"])
def test_shrinking_keeps_the_shape_and_the_look(tmp_path, form):
    image = smooth(0, 200, 300)
    arrays = {"array": np.asarray(image), "floats": np.asarray(image, np.float32) / 255}
    shrunk = images_split(
        [arrays[form] if form in arrays else encoded(image, form)], tmp_path, max_side=60
    ).image(0)
    assert shrunk.size == (60, 40)
    assert np.abs(np.asarray(shrunk, int) - np.asarray(image.resize((60, 40)))).mean() < 5


@pytest.fixture
def messy(tmp_path):
    """Three good samples, and one or two rows for each kind of fault."""
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "shared.png").write_bytes(encoded(smooth(0, 8, 8), "PNG"))
    (tmp_path / "alias").symlink_to(tmp_path)
    faults = {
        "row 10: .*gone.jpg is missing": [sample(10, tmp_path / "gone.jpg")],
        "row 11: .*page.jpg is not an image": [sample(11, tmp_path / "page.jpg")],
        "row 12: .*empty.jpg is empty": [sample(12, tmp_path / "empty.jpg")],
        "row 13: .*truncated": [sample(13, encoded(Image.fromarray(noise(0, 64, 64)), "JPEG")[:-500])],
        "again: .* repeats table.csv row 1": [sample(1, origin="again")],
        "row 14: .*different labels": [sample(14), sample(14, label=0)],
        "row 15: .*two splits": [sample(15), sample(15, split="test")],
        "row 16: .*two splits.* row 17": [
            sample(16, tmp_path / "shared.png"),
            sample(17, tmp_path / "alias/shared.png", "val"),
        ],
        "row 18: .*label 5": [sample(18, label=5)],
        "row 19: .*-1 for the binary concept 'wing'": [sample(19, concepts=np.array([-1, 0, 0], np.float32))],
        "row 20: .*not finite": [sample(20, np.full((4, 4), np.nan, np.float32))],
        "row 21: .*'holdout'": [sample(21, split="holdout")],
    }
    samples = [sample(0), sample(1), sample(2), *(bad for rows in faults.values() for bad in rows)]
    return source_of(samples, problems=["table.csv row 22: no label"]), [*faults, "row 22: no label"]


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_samples_are_reported_together_and_nothing_is_left(tmp_path, messy, workers, monkeypatch):
    monkeypatch.setattr("conceptry.shards.writing.encoded._CHUNK", 2)
    source, expected = messy
    with pytest.raises(UserError, match="--skip-bad") as caught:
        write(source, tmp_path / "out", workers=workers)
    for pattern in expected:
        caught.match(pattern)
    assert not (tmp_path / "out").exists()


def test_skipping_is_counted_and_equals_the_clean_data(tmp_path, messy, capsys):
    manifest = write(messy[0], tmp_path / "out", skip_bad=True, progress=True).manifest
    assert manifest.skipped == 16
    assert (
        manifest.fingerprint
        == write(source_of(messy[0].samples[:3]), tmp_path / "clean").manifest.fingerprint
    )
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Sharding" in printed.err
    assert "gone.jpg is missing" in printed.err


def test_identical_pixels_under_other_names_are_kept_and_counted(tmp_path):
    samples = [sample(0), sample(1, noise(0)), sample(2, noise(0), "test"), sample(3)]
    manifest = write(source_of(samples), tmp_path).manifest
    assert (manifest.identical_images, manifest.identical_across_splits, manifest.skipped) == (2, 1, 0)


def test_no_samples_is_refused(tmp_path):
    with pytest.raises(UserError, match="no samples"):
        write(source_of([]), tmp_path)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "train-000000.tar"])
def test_a_users_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="already holds other files"):
        write(tiny_source(), tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_file_or_a_url_is_no_output_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for out, message in (
        ("file", "is a file"),
        ("file/below", "Cannot write"),
        ("s3://bucket/x", "not to a URL"),
    ):
        with pytest.raises(UserError, match=message):
            write(tiny_source(), out)
    assert list(contents(tmp_path)) == ["file"]


def test_running_again_repairs_the_same_data_and_refuses_other_data(tmp_path):
    write(tiny_source(), tmp_path)
    before = contents(tmp_path)
    flip_byte(tmp_path / "train-000000.tar", 600)
    write(tiny_source(), tmp_path)
    for source, seed in ((tiny_source(61), 0), (tiny_source(), 1)):
        with pytest.raises(UserError, match="other data"):
            write(source, tmp_path, seed=seed)
    assert contents(tmp_path) == before


def test_a_killed_writer_leaves_nothing_that_opens_and_can_be_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(split_writer, "SHARD_SAMPLES", 16)
    if (child := os.fork()) == 0:
        try:
            split_writer.store_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            write(tiny_source(), tmp_path)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert list(tmp_path.rglob("*.tar"))
    with pytest.raises(UserError, match="no shards"):
        ShardSet(tmp_path)
    shards = write(tiny_source(), tmp_path)
    shards.verify()
    assert set(contents(tmp_path)) == {"manifest.json", *(file.name for file in shards.manifest.files())}


def test_a_full_disk_is_one_message(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ShardFile, "finish", full)
    with pytest.raises(UserError, match="No space left"):
        write(tiny_source(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_two_writers_take_turns(tmp_path):
    def job(_):
        return writer.write_shards(tiny_source(), tmp_path, workers=0, progress=False)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(job, range(2))
    assert first == second == ShardSet(tmp_path).manifest
    ShardSet(tmp_path).verify()


@pytest.mark.parametrize(
    ("concepts", "text"),
    [([], ""), ([1, np.nan, -0.0, 0.1, np.nan, 1], "1.0,null,0.0,0.10000000149011612,null,1.0")],
)
def test_concepts_are_spelled_as_stored_fingerprints_have_them(concepts, text):
    members = label_members("a", 3, np.array(concepts, np.float32))
    assert members == {"cls": b"3", "json": f'{{"name":"a","concepts":[{text}]}}'.encode()}
