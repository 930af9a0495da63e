import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import webdataset

from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.loading import rows
from conceptry.shards.loading.loader import LoaderOptions, evaluation_batches
from conceptry.shards.loading.store import LocalStore
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing import split_writer
from conceptry.shards.writing.features import write_features
from conceptry.utils.errors import UserError
from tests.shards.data import assert_same, flip_byte, joined, noise, number_of, tiny_source, train, write
from tests.utils.killing import contents

PREPROCESSING = Preprocessing(image_size=8)
READING = LoaderOptions(PREPROCESSING, 7)


class FirstPixels:
    """An extractor that counts its images, and is killed once it has seen `limit`."""

    def __init__(self, limit=None):
        self.seen, self.limit = 0, limit

    def __call__(self, images):
        if self.seen == self.limit:
            os.kill(os.getpid(), signal.SIGKILL)
        self.seen += len(images)
        return images[:, 0, 0, :5]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(split_writer, "SHARD_SAMPLES", 16)
        return write(tiny_source(), tmp_path_factory.mktemp("images"))


def embed(images, out, encode=None, **options):
    defaults = {
        "extractor": {"name": "first"},
        "preprocessing": PREPROCESSING,
        "batch_size": 6,
        "progress": False,
    }
    return write_features(images, out, encode or FirstPixels(), **defaults | options)


def expected_vectors(split):
    return np.array([noise(number_of(name))[0, :5, 0] for name in split.names], np.float64)


@pytest.mark.parametrize("memory", [rows.MEMORY_BYTES, 0], ids=["in memory", "mapped"])
def test_features_stand_in_for_their_images(images, tmp_path, monkeypatch, memory):
    monkeypatch.setattr(rows, "MEMORY_BYTES", memory)
    embed(images, tmp_path, workers=2)
    features = ShardSet(tmp_path)
    features.verify()
    for name in ("train", "test"):
        split = features.split(name)
        assert list(split.names) == list(images.split(name).names)
        assert np.array_equal(joined(evaluation_batches(split, READING)).inputs, expected_vectors(split))
        batch = joined(train(split, READING))
        assert np.array_equal(batch.inputs, expected_vectors(split)[batch.sample_id])
        assert_same([batch], [joined(train(images.split(name), READING))._replace(inputs=batch.inputs)])


def test_features_follow_images_that_were_sharded_again_as_ordered(tmp_path):
    for ordinal in False, True:
        images = write(replace(tiny_source(12), ordinal=ordinal), tmp_path / "images")
        embed(images, tmp_path / "features")
        assert ShardSet(tmp_path / "features").manifest.ordinal == ordinal


def test_the_manifest_has_training_statistics_and_the_source(images, tmp_path):
    info = embed(images, tmp_path).features
    vectors = expected_vectors(images.split("train"))
    np.testing.assert_allclose([info.mean, info.std], [vectors.mean(0), vectors.std(0)], rtol=1e-12)
    assert (info.width, info.source_path, info.source_fingerprint) == (
        5,
        images.location,
        images.manifest.fingerprint,
    )
    with pytest.raises(UserError, match="only features"):
        ShardSet(tmp_path).split("train").image(0)


def test_stock_webdataset_reads_features(images, tmp_path):
    embed(images, tmp_path)
    read = list(webdataset.WebDataset(str(tmp_path / "test-000000.tar"), shardshuffle=False).decode())
    assert np.array_equal([item["npy"] for item in read], expected_vectors(images.split("test")))
    assert [item["cls"] for item in read] == images.split("test").labels.tolist()


def test_a_killed_job_keeps_its_finished_and_intact_shards(images, tmp_path):
    out = tmp_path / "out"
    if (child := os.fork()) == 0:
        try:
            embed(images, out, FirstPixels(limit=38))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    with pytest.raises(UserError, match="no shards"):
        ShardSet(out)
    with pytest.raises(UserError, match=r"'first'.* instead of .*'other'"):
        embed(images, out, extractor={"name": "other"})
    with pytest.raises(UserError, match="other data"):
        write(tiny_source(), out)
    flip_byte(next(out.rglob("train-000000.tar")), 3000)
    encode = FirstPixels()
    assert embed(images, out, encode) == embed(images, tmp_path / "unbroken")
    assert encode.seen == 60 - 16
    ShardSet(out).verify()


class Threads:
    """A team whose ranks are threads."""

    def __init__(self, rank, board, barrier):
        self.rank, self.world, self.board, self.barrier = rank, len(board), board, barrier

    def _exchange(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def broadcast(self, value):
        return self._exchange(value)[0]

    def collect(self, items):
        everything = [item for of_rank in self._exchange(items) for item in of_rank]
        return everything if self.rank == 0 else []


@pytest.mark.parametrize("world", [2, 7, 20])
def test_ranks_get_equal_shares_and_write_the_bytes_of_one(images, tmp_path, world):
    board, barrier = [None] * world, threading.Barrier(world, timeout=60)
    encoders, teams = [FirstPixels() for _ in board], [Threads(rank, board, barrier) for rank in range(world)]
    with ThreadPoolExecutor(world) as pool:
        list(
            pool.map(
                lambda encode, team: embed(images, tmp_path / "many", encode, team=team), encoders, teams
            )
        )
    embed(images, tmp_path / "one")
    assert contents(tmp_path / "many") == contents(tmp_path / "one")
    assert sum(encode.seen for encode in encoders) == 60
    assert max(encode.seen for encode in encoders) <= 60 / world + 6


def test_two_jobs_on_one_folder_do_the_work_once(images, tmp_path):
    encode = FirstPixels()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: embed(images, tmp_path, encode), range(2))
    assert first == second
    assert encode.seen == 60
    ShardSet(tmp_path).verify()


def test_a_used_folder_is_refused_for_anything_else(images, tmp_path):
    out = tmp_path / "out"
    manifest = embed(images, out)
    with pytest.raises(UserError, match="preprocessing"):
        embed(images, out, preprocessing=Preprocessing(image_size=9))
    with pytest.raises(UserError, match="made with images"):
        embed(write(tiny_source(12), tmp_path / "other"), out)
    with pytest.raises(UserError, match="holds shards of images"):
        embed(images, images.location)
    with pytest.raises(UserError, match="features already"):
        embed(ShardSet(out), tmp_path / "again")
    assert ShardSet(out).manifest == manifest


def test_the_fingerprint_ignores_where_the_images_lie(images, tmp_path):
    here, there = (write(tiny_source(12), tmp_path / name) for name in "ab")
    prints = [
        embed(source, tmp_path / str(at)).fingerprint for at, source in enumerate((here, there, images))
    ]
    assert prints[0] == prints[1] != prints[2] != images.manifest.fingerprint


@pytest.mark.parametrize(
    ("encode", "message"),
    [(lambda x: x, "one vector for each"), (lambda x: x.flatten(1) / 0, "'birds/.*not finite")],
)
def test_unusable_features_are_refused_and_the_folder_stays_usable(images, tmp_path, encode, message):
    with pytest.raises(UserError, match=message):
        embed(images, tmp_path, encode)
    assert embed(images, tmp_path, extractor={"name": "other"}).features.width == 5


@pytest.mark.parametrize("memory", [rows.MEMORY_BYTES, 0], ids=["in memory", "mapped"])
def test_shards_are_checked_once_and_again_if_they_change(images, tmp_path, monkeypatch, memory):
    monkeypatch.setattr(rows, "MEMORY_BYTES", memory)
    embed(images, tmp_path)
    checked, is_intact = [], LocalStore.is_intact
    monkeypatch.setattr(
        LocalStore, "is_intact", lambda store, file: checked.append(file) or is_intact(store, file)
    )
    for _ in range(2):
        list(train(ShardSet(tmp_path).split("train"), replace(READING, workers=2)))
    assert len(checked) == 4
    flip_byte(tmp_path / "train-000001.tar", 2700)
    with pytest.raises(UserError, match=r"train-000001.tar is damaged"):
        list(train(ShardSet(tmp_path).split("train"), READING))
