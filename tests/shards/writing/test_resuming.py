"""A stopped job goes on to an unbroken one's bytes, and keeps no work that a change has outdated."""

import os
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest

from conceptry.shards.format.tars import ShardFile
from conceptry.shards.sources.feature_table import read_own_features
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.writing import encoded, split_writer
from tests.shards.data import flip_byte, sample, source_of, write
from tests.shards.sources.trees import picture, put
from tests.utils.killing import contents, killed_at

COUNT, WRITTEN = 40, 28


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(split_writer, "SHARD_SAMPLES", 8)


@pytest.fixture
def source(tmp_path):
    files = [put(tmp_path / f"images/{at}.bmp", picture(at, "BMP")) for at in range(COUNT)]
    return source_of([sample(at, file, "train" if at % 4 else "val") for at, file in enumerate(files)])


@pytest.fixture
def stop(tmp_path):
    def stopped(source, number=signal.SIGKILL, **options):
        killed_at(number, ShardFile, "add", lambda: write(source, tmp_path / "out", **options), WRITTEN + 1)

    return stopped


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Gives the number of samples that were encoded, once the bytes are seen to be an unbroken job's."""

    def resumed(source, **options):
        write(source, tmp_path / "unbroken", **options)
        calls, original = [], encoded.encode_image
        monkeypatch.setattr(encoded, "encode_image", lambda *given: calls.append(1) or original(*given))
        write(source, tmp_path / "out", **options)
        assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
        return len(calls)

    return resumed


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_only_the_rest_is_done(source, stop, resume, number, monkeypatch):
    stop(source, number, max_side=9, workers=2)
    monkeypatch.setattr(encoded, "source_digest", None)  # files that have not changed are not read
    assert resume(source, max_side=9) == COUNT - WRITTEN


def test_it_goes_on_after_several_stops(source, resume, tmp_path):
    for _ in range(3):
        killed_at(signal.SIGKILL, ShardFile, "add", lambda: write(source, tmp_path / "out"), 11)
    assert resume(source) == COUNT - 30


def test_images_that_were_unpacked_again_or_have_no_file_are_known_by_content(source, stop, resume, tmp_path):
    mixed = replace(source, samples=[*source.samples[:20], *map(sample, range(20, COUNT))])
    stop(mixed)
    shutil.copytree((tmp_path / "images").rename(tmp_path / "before"), tmp_path / "images")
    assert resume(mixed) == COUNT - WRITTEN


def test_bad_samples_are_skipped_and_counted_as_before(source, stop, resume):
    for bad in source.samples[:5]:
        bad.image.unlink()
    stop(source, skip_bad=True)
    assert resume(source, skip_bad=True) == COUNT - WRITTEN


def test_identical_images_are_still_brought_together(source, stop, resume):
    for at, twin in enumerate(source.samples[20:]):
        twin.image.write_bytes(picture(at + 1, "PNG"))
    stop(drawn := replace(source, drawn_splits=["val"]))
    assert resume(drawn) == COUNT - WRITTEN


def test_relabelled_features_go_on(stop, resume, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(COUNT, 5)))
    table = put(tmp_path / "t.csv", ["image,label,wet", *(f"{at},{at % 2},1" for at in range(COUNT))])
    shards = write(read_own_features([table], [tmp_path / "x.npy"], TableOptions()), tmp_path / "features")
    corrections = put(tmp_path / "c.csv", ["image,concept,value", "3,wet,0"])
    stop(source := read_relabelled(shards, [corrections], TableOptions()))
    assert resume(source) == COUNT - WRITTEN


def repainted(given):
    """Under the same name, size and time."""
    before = given.image.stat()
    flip_byte(given.image, 100)
    os.utime(given.image, ns=(before.st_atime_ns, before.st_mtime_ns))
    return given


CHANGES = {
    "pixels": repainted,
    "label": lambda given: replace(given, label=None),
    "concepts": lambda given: replace(given, concepts=np.ones(3, np.float32)),
    "split": lambda given: replace(given, split="test"),
    "name": lambda given: replace(given, name=f"other/{given.name}"),
    "column": lambda given: replace(given, columns={"fold": "2"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_sample_is_done_again(source, stop, resume, change):
    stop(source)
    samples = [CHANGES[change](given) if at % 8 == 5 else given for at, given in enumerate(source.samples)]
    assert (resume(replace(source, samples=samples)) > COUNT - WRITTEN) == (change != "column")


@pytest.mark.parametrize("options", [{"max_side": 9}, {"pixel_range": (0, 255)}, {"seed": 1}])
def test_other_options_start_again(source, stop, resume, options):
    stop(source)
    assert resume(source, **options) > COUNT - 3


def test_fewer_samples_leave_nothing_of_the_others(source, stop, resume):
    stop(source)
    resume(replace(source, samples=[given for given in source.samples if given.split == "train"][:11]))


DAMAGE = {
    "a byte": lambda folder: flip_byte(folder / "train-000001.tar", 2000),
    "a cut tar": lambda folder: os.truncate(folder / "train-000002.tar", 1000),
    "a lost tar": lambda folder: (folder / "val-000000.tar").unlink(),
    "a cut journal": lambda folder: os.truncate(folder / "journal.jsonl", 1500),
    "zeros": lambda folder: (folder / "journal.jsonl").write_bytes(bytes(3000)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_a_power_cut_has_spoilt_is_done_again(source, stop, resume, tmp_path, damage):
    stop(source)
    DAMAGE[damage](tmp_path / "out/.conceptry-partial")
    assert resume(source) > COUNT - WRITTEN
