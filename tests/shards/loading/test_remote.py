import base64
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.loading import remote, retries
from conceptry.shards.loading.loader import LoaderOptions, evaluation_batches
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing import split_writer
from conceptry.shards.writing.features import write_features
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.utils import urls
from conceptry.utils.errors import UserError
from tests.running import run
from tests.shards.data import assert_same, flip_byte, tiny_source, train, write
from tests.shards.server import serving

READING = LoaderOptions(Preprocessing(image_size=8), batch_size=10)
EPOCH = 10  # steps


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CONCEPTRY_CACHE_GB", raising=False)
    monkeypatch.setattr(urls, "_withheld", [])
    for name in ("OPENING_WAITS", "READING_WAITS"):
        monkeypatch.setattr(retries, name, [0] * len(getattr(retries, name)))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(split_writer, "SHARD_SAMPLES", 25)
        images = write(tiny_source(120), root / "images")
    options = {"extractor": {}, "preprocessing": READING.preprocessing, "progress": False}
    write_features(images, root / "features", lambda inputs: inputs.flatten(1), **options)
    return root


@pytest.fixture(params=["images", "features"])
def folder(request, folders):
    return folders / request.param


def epoch(location, reading=READING):
    shards = ShardSet(location)
    shards.check()
    return list(train(shards.split("train"), reading, stop_step=EPOCH))


def training_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("train-*.tar"))


@pytest.mark.filterwarnings("ignore:.*ignores range")
@pytest.mark.parametrize(("ranges", "workers"), [(True, 0), (True, 2), (False, 2)])
def test_a_flaky_server_gives_the_same_batches_as_the_disk(folder, ranges, workers):
    with serving(folder, ranges=ranges) as server:
        server.fault = lambda request: {1: "cut", 3: "hang up", 5: 503}.get(request % 9)
        assert_same(epoch(server.url, replace(READING, workers=workers)), epoch(folder))
        shards = ShardSet(server.url)
        assert_same(*(evaluation_batches(each.split("test"), READING) for each in (shards, ShardSet(folder))))
        shards.verify()


def test_bytes_garbled_on_the_way_are_fetched_again(folder):
    with serving(folder) as server:
        server.fault = lambda request: "garble" if request % 40 == 0 else None
        assert_same(epoch(server.url), epoch(folder))


def test_each_of_two_machines_fetches_about_its_share(folder, tmp_path, monkeypatch):
    with serving(folder) as server:
        for rank in range(2):
            monkeypatch.setenv("CONCEPTRY_CACHE", str(tmp_path / str(rank)))
            epoch(f"{server.url}/{rank}", replace(READING, rank=rank, world=2, workers=2))
            assert 0.8 < server.sent[str(rank)] / (training_bytes(folder) / 2) < 1.25


def test_a_later_run_reads_the_cache_and_repairs_it(folder, cache):
    with serving(folder) as server:
        epoch(f"{server.url}/first")
        flip_byte(next(cache.rglob("*.shard")), 100)
        assert_same(epoch(f"{server.url}/second"), epoch(folder))
    metadata = sum((folder / name).stat().st_size for name in ("manifest.json", "train-index.npz"))
    assert server.sent["second"] - metadata == ShardSet(folder).split("train").records["size"][0]


def test_evaluation_asks_for_neighbours_together(folders):
    with serving(folders / "images") as server:
        list(evaluation_batches(ShardSet(server.url).split("train"), replace(READING, batch_size=50)))
        assert (
            server.requests == 2 + 1 + 4
        )  # manifest and index, a first sample alone, then one for each shard


def test_without_ranges_a_machine_downloads_each_shard_once(folders):
    readings = [replace(READING, rank=rank, world=2) for rank in range(2)]
    with serving(folders / "images", ranges=False) as server, ThreadPoolExecutor(2) as ranks:
        with pytest.warns(UserWarning, match="ignores range requests"):
            list(ranks.map(epoch, [server.url] * 2, readings))
        assert 1 < server.sent.total() / training_bytes(folders / "images") < 1.1


@pytest.mark.parametrize("limit", [0, 150_000])
def test_the_cache_stays_within_its_limit(folders, cache, monkeypatch, limit):
    monkeypatch.setenv("CONCEPTRY_CACHE_GB", str(limit / 1e9))
    batches, used = [], []
    with serving(folders / "images") as server:
        for batch in train(ShardSet(server.url).split("train"), READING, stop_step=EPOCH):
            batches.append(batch)
            used.append(sum(path.stat().st_blocks * 512 for path in cache.rglob("*.shard")))
    assert limit / 2 <= max(used) <= limit < training_bytes(folders / "images") / 2
    assert_same(batches, epoch(folders / "images"))


def test_an_unusable_cache_is_reported_and_done_without(folders, cache, monkeypatch):
    cache.touch()
    with serving(folders / "images") as server:
        with pytest.warns(UserWarning, match="not cached"):
            assert_same(epoch(server.url), epoch(folders / "images"))
        monkeypatch.setenv("CONCEPTRY_CACHE_GB", "plenty")
        with pytest.raises(UserError, match="CONCEPTRY_CACHE_GB is 'plenty'"):
            ShardSet(server.url)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip_byte(path, 5000), "(is damaged|does not match)"),
        (lambda path: path.write_bytes(path.read_bytes()[:4000]), "(is damaged|has 4,000 bytes)"),
        (Path.unlink, "is missing"),
    ],
    ids=["changed", "cut", "missing"],
)
@pytest.mark.filterwarnings("ignore:.*ignores range")
def test_damage_on_the_server_is_named(folders, tmp_path, ranges, damage, message):
    damage(shutil.copytree(folders / "images", tmp_path / "copy") / "train-000002.tar")
    with serving(tmp_path / "copy", ranges=ranges) as server:
        shards = ShardSet(server.url)
        with pytest.raises(UserError, match=f"train-000002.tar {message}"):
            shards.verify()
        with pytest.raises(UserError, match=f"train-000002.tar {message}"):
            list(train(shards.split("train"), READING, stop_step=EPOCH))


@pytest.mark.parametrize(
    ("status", "message", "requests"), [(404, "no shards", 1), (403, "403", 1), (500, "500", 8)]
)
def test_only_passing_failures_are_retried(tmp_path, status, message, requests):
    with serving(tmp_path) as server:
        server.fault = lambda _: status
        with pytest.raises(UserError, match=message):
            ShardSet(server.url)
        assert server.requests == requests


def test_an_outage_is_not_taken_for_damage(folders):
    with serving(folders / "images") as server:
        shards = ShardSet(server.url)
        split = shards.split("train")
        server.fault = lambda _: 503
        for action in (shards.check, shards.verify, lambda: split.image(0)):
            with pytest.raises(UserError, match=r"Cannot read http.*503"):
                action()


def test_a_closed_port_and_an_unknown_scheme_are_one_message():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and not listening
        with pytest.raises(UserError, match="Check the address"):
            ShardSet(f"http://127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(UserError, match="Cannot open nonesuch://"):
        ShardSet("nonesuch://bucket")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setitem(
        fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    )
    yield S3FileSystem(skip_instance_cache=True)
    server.stop()


@pytest.mark.slow
def test_s3_gives_the_same_batches_as_the_disk(folders, s3):
    s3.mkdir("birds")
    s3.pipe({f"birds/v1/{path.name}": path.read_bytes() for path in (folders / "images").iterdir()})
    assert_same(epoch("s3://birds/v1/", replace(READING, workers=2)), epoch(folders / "images"))
    s3.rm_file("birds/v1/test-000000.tar")
    with pytest.raises(UserError, match=r"test-000000.tar is missing"):
        ShardSet("s3://birds/v1").check()
    with pytest.raises(UserError, match="no shards at s3://birds/v2"):
        ShardSet("s3://birds/v2")


@pytest.mark.slow
def test_a_public_bucket_needs_no_credentials(folders, s3, monkeypatch):
    s3.mkdir("open", acl="public-read")
    for path in (folders / "images").iterdir():
        s3.pipe_file(f"open/{path.name}", path.read_bytes(), ACL="public-read")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]})
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert_same(epoch("s3://open"), epoch(folders / "images"))


def test_a_proxy_is_honoured(folders, monkeypatch):
    with serving(folders / "images") as proxy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert_same(epoch(f"http://127.0.0.1:{closed.getsockname()[1]}/shards"), epoch(folders / "images"))


def test_it_waits_as_the_server_tells_it(folders, monkeypatch):
    waits = []
    never = SimpleNamespace(wait=waits.append, is_set=lambda: False)
    monkeypatch.setattr(remote._thread, "abandoned", never, raising=False)
    with serving(folders / "images") as server:
        server.fault = lambda request: {"Retry-After": "10"} if request < 3 else None
        ShardSet(server.url)
        assert waits == [10, 10]
        server.fault = lambda _: {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}
        with pytest.raises(UserError, match="asks for a pause"):
            ShardSet(server.url)


def test_a_password_and_a_signature_are_sent_but_never_stored_or_printed(digits, tmp_path, caplog):
    with serving(digits) as server:
        server.secrets = ("Basic " + base64.b64encode(b"me:hunter2").decode(), "sig=sesame")
        url = server.url.replace("//", "//me:hunter2@") + "/shards?sig=sesame"
        trained = run("digits-cbm", url, tmp_path / "run", {"train.max_steps": 2})
        evaluate(trained.path)
        urls._withheld.clear()  # as in a later process
        with pytest.raises(UserError, match=r"403.*never stored") as refusal:
            evaluate(trained.path)
        with pytest.raises(UserError, match="403") as wrong:
            ShardSet(url.replace("me:", "you:"))
        assert evaluate(trained.path, data=url).data.location == f"{server.url}/shards"
    stored = b"".join(path.read_bytes() for path in trained.path.rglob("*") if path.is_file())
    everything = stored + f"{caplog.text}{refusal.value}{wrong.value}".encode()
    assert (b"hunter2" in everything, b"sesame" in everything) == (False, False)
