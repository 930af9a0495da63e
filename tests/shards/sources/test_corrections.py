"""`corrections.csv` changes its cells and no others, however a spreadsheet has saved it."""

import logging
import math

import numpy as np
import pytest

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.images.encoding import encode_image
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.corrections import read_corrections
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.writing.encoded import EncodedSource
from conceptry.utils.errors import UserError
from tests.shards.data import write
from tests.shards.sources.trees import picture, put
from tests.shards.tables.saving import save_csv, save_xlsx
from tests.trainer.cli.commands import run_in_process

CONCEPTS = [
    Concept(name="Wet Skin", group="Wet Skin"),
    Concept(name="=grade", group="=grade", kind="graded", levels=(0, 0.5, 1, 2)),
    Concept(name="size", group="size", kind="continuous"),
    *(Concept(name=f"shape::{word}", group="shape") for word in ("round", "oval", "-")),
]
CLASSES = ["02", "-1", "KL 0-1", "true"]
NAMES = ["007.jpg", "-8.jpg", "a/1.jpg", "b/1.jpg", "é.jpg", "2.jpg", "3.jpg"]
HEADER = ["image", "concept", "value"]
ROWS = [
    ["007", "label", "02"],
    ["007", "=grade", "0.5"],
    ["-8.jpg", "size", "-1.25"],
    ["-8.jpg", "label", "-1"],
    ["a/1.jpg", "shape", "-"],
    ["a/1.jpg", "Wet Skin", "1"],
    ["é.jpg", "label", "true"],
]
EXPECTED = {0: ({1: 0.5}, 0), 1: ({2: -1.25}, 1), 2: ({3: 0, 4: 0, 5: 1, 0: 1}, None), 4: ({}, 3)}


def each(change):
    return [HEADER, *([change(cell) for cell in row] for row in ROWS)]


def excel(cell):
    return {"007": "7", "0.5": "0,5", "-1.25": "-1,25", "true": "TRUE"}.get(cell, cell)


SAVED = {
    "plain.csv": lambda path: save_csv(path, each(str)),
    "guarded.csv": lambda path: save_csv(path, each(lambda cell: "'" * (cell[0] in "=-0t") + cell)),
    "capitals.csv": lambda path: save_csv(path, each(lambda cell: cell.upper().replace("/", "\\")), "\t"),
    "noted.csv": lambda path: save_csv(path, [["Dr A"], *(["note", *row[::-1]][::-1] for row in each(str))]),
    "german.csv": lambda path: save_csv(path, each(excel), ";", "utf-8-sig", "\r\n"),
    "typed.xlsx": lambda path: save_xlsx(path, each(lambda cell: "'=grade" if cell == "=grade" else cell)),
}


def read(path, names=NAMES, classes=CLASSES):
    found, others = read_corrections(path, CONCEPTS, classes).of(names)
    return {at: (corrected.values, corrected.label) for at, corrected in found.items()}, list(others)


@pytest.mark.parametrize("name", SAVED)
def test_any_saving_reads_alike(tmp_path, name):
    assert read(SAVED[name](tmp_path / name)) == (EXPECTED, [])


def test_paths_may_be_longer_on_either_side_and_other_images_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path / "x/2.jpg", picture(2)).parent)
    path = save_csv(
        tmp_path / "c.csv", [HEADER, *([name, "size", 1] for name in ("x/2.jpg", "9.jpg", "4.jpg"))]
    )
    assert read(path, ["2.jpg", "/home/y/9.jpg"]) == ({0: ({2: 1}, None), 1: ({2: 1}, None)}, ["4.jpg"])


def test_a_file_under_the_written_name_must_be_the_same_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, number in {"2.jpg": 2, "copy/2.jpg": 2, "other/2.jpg": 3}.items():
        put(tmp_path / name, picture(number))
    path = save_csv(tmp_path / "c.csv", [HEADER, ["2.jpg", "size", 1]])
    assert read(path, ["copy/2.jpg"]) == ({0: ({2: 1}, None)}, [])
    with pytest.raises(UserError, match="may be another image"):
        read(path, ["other/2.jpg"])


def test_only_the_word_unknown_erases(tmp_path, caplog):
    rows = [
        ["2.jpg", "size", ""],
        ["2.jpg", "label", "NA"],
        ["3.jpg", "size", "?"],
        ["3.jpg", "label", "Unknown"],
    ]
    found, _ = read(save_csv(tmp_path / "c.csv", [HEADER, *rows]))
    assert found == {6: ({2: pytest.approx(math.nan, nan_ok=True)}, -1)}
    assert "2 row(s) have no value" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["2.jpg", "=grade", "3"]], "row 2: '=grade' takes one of the grades 0, 0.5, 1, 2, not '3'"),
        ([["2.jpg", "=grade", "1,5"]], "one of the grades"),
        ([["2.jpg", "wet_skin", "2"]], "0, 1 or a probability"),
        ([["2.jpg", "size", "1,234"]], "could be 1.234 or 1234; write 1.2340 or 1234"),
        ([["2.jpg", "shap", "oval"]], "Did you mean 'shape'"),
        ([["2.jpg", "shape", "flat"]], "no value of 'shape'"),
        ([["1.jpg", "size", "1"]], "fits 2 images"),
        ([["2.jpg", "size", "1"], ["2.JPG", "size", "2"]], "row 3: .*row 2 gives this cell another value"),
        ([["new/2.jpg", "size", "1"]], "may be another image; write '2.jpg' if it is that one"),
    ],
)
def test_a_wrong_or_ambiguous_row_is_named(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        read(save_csv(tmp_path / "c.csv", [HEADER, *rows]))


def test_a_number_that_two_classes_turn_into_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"'1' could be '01' or '1\.0'"):
        read(save_csv(tmp_path / "c.csv", [HEADER, ["2.jpg", "label", "1"]]), classes=["01", "1.0"])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    samples = [
        Sample(
            name,
            picture(at),
            at % 4,
            np.array([0.25, np.nan if at % 2 else 2, at, 0, 1, 0], np.float32),
            "test" if at == 6 else "train",
            columns={"group": f"P{at}", "site": "Aa"},
        )
        for at, name in enumerate(NAMES)
    ]
    source = Source("table", CONCEPTS, CLASSES, samples, ordinal=True)
    return write(source, tmp_path_factory.mktemp("corrected"), max_side=11)


def cells(shards):
    return {
        name: {
            "split": split.name,
            "image": split.payloads(np.array([at]))[0],
            "label": int(split.labels[at]),
            **{key: column[at] for key, column in split.columns.items()},
            **{k: float(split.concepts[at, k]) if split.known[at, k] else None for k in range(len(CONCEPTS))},
        }
        for split in map(shards.split, shards.splits)
        for at, name in enumerate(split.names)
    }


def test_relabel_changes_those_cells_and_no_others(shards, tmp_path, capsys):
    rows = [*ROWS, ["3.jpg", "shape::round", "1"], ["2.jpg", "size", "unknown"], ["b/1.jpg", "size", ""]]
    table = save_csv(tmp_path / "c.csv", [HEADER, *rows])
    run_in_process(["relabel", shards.location, table, "--out", tmp_path / "out"])
    expected, after = cells(shards), ShardSet(tmp_path / "out")
    for at, (values, label) in (EXPECTED | {5: ({2: None}, None), 6: ({3: 1, 4: 0}, None)}).items():
        expected[NAMES[at]] |= values | ({} if label is None else {"label": label})
    assert cells(after) == expected
    for key in "concepts", "classes", "ordinal", "max_side":
        assert getattr(after.manifest, key) == getattr(shards.manifest, key)
    printed = capsys.readouterr().err
    assert "in 6 stored sample(s): 7 (6 in train, 1 in test)" in printed
    assert "3.jpg: shape from oval to round" in printed


@pytest.mark.parametrize("images", [".", "new"])
def test_new_images_join_training_and_are_known_by_their_pixels(
    shards, tmp_path, monkeypatch, caplog, images
):
    caplog.set_level(logging.INFO)
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "new/2.jpg", picture(50))  # under the name of another
    put(tmp_path / "new/copy.jpg", picture(6))  # of the test image
    rows = [["new/2.jpg", "shape", "oval"], ["new/2.jpg", "label", "-1"], ["new/copy.jpg", "size", "9"]]
    table = save_csv(tmp_path / "c.csv", [HEADER, *rows])
    (problem,) = read_relabelled(shards, [table], TableOptions()).problems
    assert "2.jpg is a new image; pass --images" in problem
    after = write(read_relabelled(shards, [table], TableOptions(), tmp_path / images), tmp_path / "out")
    expected, found = cells(shards), cells(after)
    expected["3.jpg"][2] = 9
    assert found.pop("new/2.jpg") | {"image": None} == {
        **{"split": "train", "image": None, "label": 1, "group": "new/2.jpg", "site": ""},
        **dict(enumerate([None, None, None, 0, 1, 0])),
    }
    assert found == expected
    assert after.split("train").records["width"].max() == 11
    assert "1 new image(s) join the training split" in caplog.text


@pytest.mark.parametrize(("cell", "stored"), [("new/2.jpg", "2.jpg"), ("2.jpg", "train/2.jpg")])
def test_an_ending_alone_corrects_no_sample(tmp_path, cell, stored):
    sample = Sample(stored, picture(2), 0, np.zeros(1, np.float32), "train")
    shards = write(Source("table", CONCEPTS[:1], CLASSES, [sample]), tmp_path / "shards")

    def relabelled(name, images=None):
        table = save_csv(tmp_path / "c.csv", [HEADER, [name, "Wet Skin", "1"]])
        source = read_relabelled(shards, [table], TableOptions(), images)
        return {sample.name: sample.concepts[0] for sample in source.samples}

    with pytest.raises(UserError, match=f"write '{stored}' if it is, and otherwise pass --images"):
        relabelled(cell)
    assert relabelled(stored) == {stored: 1}
    assert relabelled(cell, put(tmp_path / "same/2.jpg", picture(2)).parent) == {stored: 1}
    assert relabelled(cell, put(tmp_path / "other/2.jpg", picture(50)).parent) == {stored: 0, cell: 1}


def test_two_folders_are_not_taken_for_one(shards, tmp_path):
    put(tmp_path / "y/9.jpg", picture(50))
    table = save_csv(tmp_path / "c.csv", [HEADER, ["x/9.jpg", "size", "1"], ["y/9.jpg", "=grade", "2"]])
    source = read_relabelled(shards, [table], TableOptions(), tmp_path / "y")
    assert "fit the same image" in source.problems[0]
    assert len(source.samples) == len(NAMES)


def test_a_new_image_with_nothing_set_is_left_out(shards, tmp_path, capsys):
    for number in range(3):
        put(tmp_path / f"new/n{number}.jpg", picture(50 + number))
    rows = [["n0", "size", "1"], ["n0", "size", "2"], ["n1", "size", "?"], ["n2", "size", "0"]]
    table = save_csv(tmp_path / "c.csv", [HEADER, *rows])
    options = "--images", tmp_path / "new", "--skip-bad", "--out", tmp_path / "out"
    run_in_process(["relabel", shards.location, table, *options])
    assert cells(ShardSet(tmp_path / "out")).keys() == {*NAMES, "n2.jpg"}
    assert "2 new image(s) are left out" in capsys.readouterr().err


@pytest.mark.parametrize("max_side", [None, 8])
@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_images_that_have_no_digests_are_known_by_their_pixels(tmp_path, max_side, form):
    def undigested(number):
        return lambda: encode_image(picture(number, form), max_side)[0]._replace(digest=0)

    samples = [
        Sample(f"{at}.img", undigested(at), 0, np.zeros(1, np.float32), split)
        for at, split in enumerate(["train", "test"])
    ]
    source = EncodedSource("table", CONCEPTS[:1], CLASSES, samples)
    shards = write(source, tmp_path / "shards", max_side=max_side)
    assert not shards.everything().records["digest"].any()
    put(tmp_path / "new/0.img", picture(50, form))  # under the name of another
    put(tmp_path / "new/copy.img", picture(1, form))  # of the test image
    rows = [["new/0.img", "Wet Skin", "1"], ["new/copy.img", "Wet Skin", "1"]]
    table = save_csv(tmp_path / "c.csv", [HEADER, *rows])
    after = read_relabelled(shards, [table], TableOptions(), tmp_path / "new").samples
    assert {sample.name: (sample.split, sample.concepts[0]) for sample in after} == {
        "0.img": ("train", 0),
        "1.img": ("test", 1),
        "new/0.img": ("train", 1),
    }


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (["2.jpg", "size", "1"], {}, "another picture than the sample '2.jpg'"),
        (["9.jpg", "size", "1"], {}, "names no sample"),
        (["floats.npy", "size", "1"], {}, "holds floats"),
        (["3.jpg", "shape::oval", "0"], {}, "'shape' has exactly one value"),
        (["3.jpg", "size", "1"], {"blank": "unknown"}, "--blank does not act"),
    ],
)
def test_what_relabel_refuses(shards, tmp_path, row, options, message):
    put(tmp_path / "2.jpg", picture(50))
    np.save(tmp_path / "floats.npy", np.eye(8))
    table = save_csv(tmp_path / "c.csv", [HEADER, row])
    with pytest.raises(UserError, match=message):
        write(read_relabelled(shards, [table], TableOptions(**options), tmp_path), tmp_path / "out")
