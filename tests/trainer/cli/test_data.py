import gzip
import json
import shutil
import sys

import numpy as np
import pytest

from conceptry.shards.images.pixels import load_image
from conceptry.shards.reader import ShardSet
from conceptry.trainer.cli.main import main
from tests.shards.sources import trees
from tests.shards.sources.trees import own_rows, own_tree, put
from tests.shards.tables.saving import save_csv


@pytest.fixture
def conceptry(monkeypatch, capsys, tmp_path):
    """Runs a command in the test's folder, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["conceptry", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def shard(conceptry, tmp_path):
    """Shards into a new folder, and returns `inspect --json`."""

    def run(arguments):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        conceptry(f"shard {arguments} --out out")
        return json.loads(conceptry("inspect out --json --verify").out)

    return run


def test_inspect_counts_classes_and_rates(shard, conceptry, tmp_path):
    own_tree(tmp_path)
    summary = shard("table labels.csv")
    assert summary["splits"] == {"train": 14, "val": 2, "test": 4}
    assert summary["classes"] == ["café bird", "dog"]
    assert summary["class_counts"] == {"train": [7, 7], "val": [1, 1], "test": [2, 2]}
    assert summary["concepts"] == own_rows()[0][2:]
    rates = [(row["positive_rate"], row["unknown_rate"]) for row in summary["concept_statistics"]]
    assert rates == [(0.5, 0), (0.5, pytest.approx(0.3)), (0.3, 0), (0.75, 0), (None, 0)]
    lines = [line.split() for line in conceptry("inspect out").out.splitlines()]
    assert ["dog", "7", "1", "2", "50.0%"] in lines
    assert ["colour::red", "binary", "50.0%", "0.5"] in [line[:4] for line in lines]
    unknown = summary["attributes"][1]["unknown_rates"]
    assert sum(rate * summary["splits"][name] for name, rate in unknown.items()) == pytest.approx(6)
    assert "/".join(f"{100 * rate:.3g}" for rate in unknown.values()) in [line[-1] for line in lines if line]


def test_names_are_printed_as_text(shard, conceptry, tmp_path):
    rows = own_rows()
    rows[0][2], rows[1][1] = "[/bold]:dog:", "[red]cat"
    own_tree(tmp_path, rows)
    assert "perhaps misspelt: '[red]cat'" in conceptry("shard table labels.csv --out out").err
    printed = conceptry("inspect out").out
    assert "[/bold]:dog:" in printed
    assert "[red]cat" in printed


def test_only_verify_finds_a_flipped_bit(shard, conceptry, tmp_path):
    own_tree(tmp_path)
    shard("table labels.csv")
    tar = next((tmp_path / "out").glob("train*.tar"))
    data = bytearray(tar.read_bytes())
    data[2600] ^= 1
    tar.write_bytes(data)
    conceptry("inspect out")
    printed = conceptry("inspect out --verify --json", status=2)
    assert (printed.out, tar.name in printed.err) == ("", True)


def test_a_spreadsheets_export_and_an_archive_give_the_clean_fingerprint(shard, tmp_path):
    own_tree(tmp_path / "mine")
    shutil.make_archive(tmp_path / "mine", "zip", tmp_path, "mine")
    rows = [["Labels"], [], *([cell.upper().replace("/", "\\") for cell in row] for row in own_rows())]
    rows[2][0] = "File"
    save_csv(tmp_path / "export.csv", [[*row, "note"] for row in rows], ";", "utf-16", "\r\n")
    forms = ["mine/labels.csv", "mine.zip", "export.csv --images mine --rename file=image --drop note"]
    assert len({shard(f"table {form}")["fingerprint"] for form in forms}) == 1
    assert shard("table mine --seed 1")["fingerprint"] != shard("table mine")["fingerprint"]


def test_bad_samples_are_reported_together_or_skipped_and_counted(shard, conceptry, tmp_path):
    rows = [*own_rows(), own_rows()[9]]
    rows[3][2] = "perhaps"
    own_tree(tmp_path, rows)
    (tmp_path / "photos/é04.png").unlink()
    put(tmp_path / "photos/é05.png", b"not a picture")
    message = conceptry("shard table labels.csv --out out", status=2).err
    assert all(f"labels.csv, row {row}:" in message for row in (4, 6, 7, 22))
    assert not (tmp_path / "out").exists()
    summary = shard("table labels.csv --skip-bad")
    assert (summary["skipped"], sum(summary["splits"].values())) == (4, 17)


def test_one_image_in_two_splits_is_refused_however_its_path_is_spelt(conceptry, tmp_path):
    header, *rows = own_rows()
    twin = ["PHOTOS\\É00.PNG", *rows[0][1:], "test"]
    own_tree(tmp_path, [[*header, "split"], *([*row, "train"] for row in rows), twin])
    assert "is in two splits" in conceptry("shard table labels.csv --out out", status=2).err


def test_the_option_that_a_message_names_settles_it(shard, conceptry, tmp_path):
    rows = own_rows()
    rows[1][2] = "-1"
    own_tree(tmp_path, rows)
    assert "--minus-one" in conceptry("shard table labels.csv --out out", status=2).err
    summary = shard("table labels.csv --minus-one unknown --blank absent --continuous grade")
    first, second, _, grade, _ = summary["concept_statistics"]
    assert (first["unknown_rate"], second["unknown_rate"]) == (pytest.approx(0.05), 0)
    assert grade["kind"] == "continuous"


@pytest.mark.parametrize(
    ("build", "arguments", "splits", "concepts"),
    [
        (trees.cub_tree, "cub {} --concepts soft --val-fraction 0.4", (9, 6, 9), 112),
        (trees.travelingbirds_tree, "travelingbirds {} --max-side 8", (12, 3, 9), 112),
        (trees.awa2_tree, "awa2 {} --concepts continuous --test-fraction 0.3", (18, 3, 9), 4),
        (trees.chexpert_tree, "chexpert {} --frontal-only --val-fraction 0", (27, 5), 13),
        (trees.celeba_tree, "celeba {} --target Young --split random --one-in 4", (21, 3, 6), 39),
        (trees.oai_tree, "oai {} --concepts one-hot", (12, 4, 4), 40),
    ],
)
def test_a_download_gives_the_same_shards_packed_or_not(shard, tmp_path, build, arguments, splits, concepts):
    shutil.make_archive(tmp_path / "download", "gztar", build(tmp_path / "download"))
    summary = shard(arguments.format("download"))
    assert (tuple(summary["splits"].values()), len(summary["concepts"])) == (splits, concepts)
    assert shard(arguments.format("download.tar.gz")) == summary
    assert {path.name for path in tmp_path.iterdir()} == {"download", "download.tar.gz", "out"}


def test_oai_pixels_reach_the_shards_without_loss(shard, tmp_path):
    shard(f"oai {trees.oai_tree(tmp_path / 'oai', 'npy').name}")
    split = ShardSet(tmp_path / "out").split("train")
    stored = dict(zip(split.names, map(load_image, split.payloads(np.arange(12))), strict=True))
    assert all(np.array_equal(stored[trees.oai_code(knee)], trees.oai_pixels(knee)) for knee in range(12))


def test_tars_from_webdatasets_own_writer_are_adopted(shard, tmp_path):
    from webdataset import TarWriter

    with TarWriter(str(tmp_path / "all.tar.gz")) as writer:
        for n in range(10):
            writer.write({"__key__": f"s{n}", "jpg": trees.picture(n), "cls": n % 2, "json": {"big": n > 6}})
    summary = shard("webdataset all.tar.gz")
    assert (summary["classes"], summary["concepts"]) == (["0", "1"], ["big"])
    assert summary["concept_statistics"][0]["positive_rate"] == 0.3


@pytest.mark.parametrize(
    "source",
    ["cifar100", "cub", "travelingbirds", "awa2", "chexpert", "celeba", "oai", "table", "webdataset"],
)
def test_a_wrong_path_gives_one_message(conceptry, tmp_path, source):
    (tmp_path / "empty").mkdir()
    put(tmp_path / "page.zip", ["<html>Sign in</html>"])
    for path in "empty", "nowhere", "page.zip":
        message = conceptry(f"shard {source} {path} --out out", status=2).err
        assert (path in message, message.count("\n")) == (True, 1)


def test_a_compressed_table_is_no_archive(shard, tmp_path):
    (tmp_path / "labels.csv.gz").write_bytes(gzip.compress(own_tree(tmp_path).read_bytes()))
    assert shard("table labels.csv.gz") == shard("table labels.csv")


def test_a_tables_encoding_can_be_named(shard, tmp_path):
    header, *rows = own_rows()
    rows = [[row[0], ["良性", "恶性"][at % 2], *row[2:]] for at, row in enumerate(rows)]
    save_csv(own_tree(tmp_path), [header, *rows], encoding="gbk")
    assert set(shard("table labels.csv --encoding gbk")["classes"]) == {"良性", "恶性"}
