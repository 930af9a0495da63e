"""Relabelling says what it changes, and loses no annotation unasked."""

import logging

import numpy as np
import pytest

from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from conceptry.utils.spreadsheets import csv_text
from tests.shards.data import write
from tests.shards.sources.trees import labelled, picture, put
from tests.shards.tables.saving import save_csv, save_xlsx

SPLITS = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
ROWS = [
    ["image", "label", "split", "wet", "shape"],
    *(
        [f"{n}.jpg", ["cat", "dog"][n % 2], split, n % 2, ["round", "oval", "flat"][n % 3]]
        for n, split in enumerate(SPLITS)
    ),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for n in range(12):
        put(folder / f"{n}.jpg", picture(n))
    return folder


@pytest.fixture(scope="module")
def shards(root):
    return write(read_own_images(save_csv(root / "t.csv", ROWS), TableOptions()), root / "shards")


@pytest.fixture
def relabel(shards, tmp_path):
    def read(*lines, **options):
        return read_relabelled(shards, [put(tmp_path / "b.csv", lines)], TableOptions(**options))

    return read


def predictions(cell=str):
    shares = np.random.default_rng(0).uniform(0.5, 1, (12, 2)).round(6).tolist()
    rows = [[f"{n}.jpg", "cat", *map(cell, shares[n]), "oval"] for n in range(12)]
    return [["image", "label", "confidence", "wet", "shape"], *rows]


SAVED = {
    "p.csv": lambda path: put(path, csv_text(predictions()).encode()),
    "p.xlsx": lambda path: save_xlsx(path, predictions()),
    "rounded.csv": lambda path: save_csv(path, predictions(lambda v: f"{v:.2f}".replace(".", ",")), ";"),
    "percent.csv": lambda path: save_csv(path, [row[::-1] for row in predictions("{:.0%}".format)]),
    "words.csv": lambda path: save_csv(path, [row[:3] + row[4:] for row in predictions()]),
}


@pytest.mark.parametrize("drop", [[], ["confidence"]])
@pytest.mark.parametrize("name", SAVED)
def test_a_table_of_predictions_is_no_annotation(shards, root, tmp_path, name, drop):
    path, options = SAVED[name](tmp_path / name), TableOptions(drop=drop)
    with pytest.raises(UserError, match="predict --out"):
        read_relabelled(shards, [path], options)
    with pytest.raises(UserError, match="predict --out"):
        read_own_images(path, options, root)


def test_predictions_without_their_confidence_are_told_from_the_stored_answers(relabel):
    lines = [",".join(row[:2] + row[3:]) for row in predictions()]
    with pytest.raises(UserError, match=r"turns 12 whole answer.*'wet'.*--drop label"):
        relabel(*lines)
    assert labelled(relabel(*lines, drop=["label"]))["1.jpg"][2][0] == pytest.approx(0.508264)


def test_a_persons_confidence_is_a_column_like_any_other(relabel):
    noted = relabel("image,label,confidence,wet", "0.jpg,dog,0.8,1", keep=["confidence"])
    assert labelled(noted)["0.jpg"][0] == "dog"
    renamed = relabel("image,label,confidence", "0.jpg,dog,0.66667", rename={"confidence": "certainty"})
    assert renamed.concepts[-1].name == "certainty"


def test_it_says_how_many_cells_of_each_column_change(relabel, caplog):
    caplog.set_level(logging.INFO)
    lines = ["image,label,split,shape,new", "0.jpg,dog,test,round,1", "1.jpg,dog,train,flat,0"]
    relabel(*lines, "2.jpg,cat,train,square,1", drop=["wet"])
    assert caplog.messages[-1].split("\n  ") == [
        "Cells that change, in 12 samples:",
        "label: 1",
        "split: 1 (1 from train to test)",
        "shape: 2",
        "new: 3 (new)",
        "wet: 12 (removed)",
    ]


@pytest.mark.parametrize(
    ("row", "column"), [("1.jpg,,1,oval", "label"), ("1.jpg,dog,NA,oval", "wet"), ("1.jpg,dog,1,", "shape")]
)
def test_an_empty_cell_erases_only_on_request(relabel, caplog, row, column):
    caplog.set_level(logging.INFO)
    lines = ["image,label,wet,shape", "0.jpg,cat,0,round", row]
    with pytest.raises(UserError, match=rf"row 3: '{column}' is empty.*--blank unknown"):
        relabel(*lines)
    relabel(*lines, blank="unknown")
    assert f"{column}: 1 (1 erased)" in caplog.text


def test_a_column_that_one_of_two_tables_lacks_is_not_erased(shards, tmp_path):
    tables = [
        put(tmp_path / "a.csv", ["image,wet,shape", "0.jpg,1,oval"]),
        put(tmp_path / "b.csv", ["image,wet", "1.jpg,0"]),
    ]
    with pytest.raises(UserError, match="'shape' is empty or unknown"):
        read_relabelled(shards, tables, TableOptions())


def test_a_bad_row_leaves_its_sample_as_it_was(relabel):
    source = relabel("image,label,wet", "0.jpg,dog,1", "2.jpg,dog,1", "1.jpg,cat,O")
    assert ["row 4" in problem for problem in source.problems] == [True]
    assert labelled(source)["1.jpg"] == ("dog", "train", [1, 0, 1, 0])


def test_the_tables_names_move_no_trained_sample_into_the_test_split(shards, tmp_path):
    tables = [
        put(tmp_path / f"{name}.csv", ["image,wet", f"{n}.jpg,1"]) for n, name in enumerate(["train", "test"])
    ]
    with pytest.raises(UserError, match=r"move 1 sample.* from train to test"):
        read_relabelled(shards, tables, TableOptions())
    for answer, split in ("use", "test"), ("ignore", "train"):
        assert (
            labelled(read_relabelled(shards, tables, TableOptions(split_names=answer)))["1.jpg"][1] == split
        )


def test_a_dot_in_place_of_an_image_is_a_bad_row(relabel):
    (problem,) = relabel("image,wet", "0.jpg,1", ".,0").problems
    assert problem.endswith("row 3: 0 samples have the name '.'")
