"""Findings that are joined as `Effusion|Mass`."""

import pytest

from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.data import write
from tests.shards.sources.trees import labelled, picture, put
from tests.shards.tables.saving import save_csv

CELLS = ["Effusion|Mass", "No Finding", "mass | Pleural Thickening", "Pleural_Thickening", "NA", ""]
VALUES = [[1, 1, 0], [0, 0, 0], [0, 1, 1], [0, 0, 1], [None] * 3, [None] * 3]
NAMES = ["effusion", "mass", "pleural_thickening"]


def read(folder, cells, column="Finding Labels", labels="ababab", delimiter=",", **options):
    rows = [[put(folder / f"{at}.jpg", picture(at)).name, labels[at], cell] for at, cell in enumerate(cells)]
    table = save_csv(folder / "t.csv", [["image", "label", column], *rows], delimiter)
    return read_own_images(table, TableOptions(split="test", **options))


def values(source):
    return [concepts for *_, concepts in labelled(source).values()]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_each_finding_is_a_concept(tmp_path, delimiter):
    source = read(tmp_path, CELLS, delimiter=delimiter)
    assert [concept.name for concept in source.concepts] == [f"finding_labels::{name}" for name in NAMES]
    assert values(source) == VALUES


def test_a_column_called_concepts_lends_no_prefix_and_semicolons_join_too(tmp_path):
    source = read(tmp_path, ["Effusion; Mass", "Effusion", "none"], "concepts")
    assert ([concept.name for concept in source.concepts], values(source)) == (
        NAMES[:2],
        [[1, 1], [1, 0], [0, 0]],
    )


def test_an_empty_cell_is_asked_about_where_no_other_says_that_nothing_was_found(tmp_path):
    with pytest.raises(UserError, match=r"row 3: .*--blank absent or --blank unknown"):
        read(tmp_path, ["Effusion|Mass", ""])
    assert values(read(tmp_path, ["Effusion|Mass", ""], blank="absent")) == [[1, 1], [0, 0]]
    assert values(read(tmp_path, ["Effusion|Mass", ""], blank="unknown")) == [[1, 1], [None, None]]


def test_they_stay_one_word_on_request(tmp_path):
    source = read(tmp_path, ["a|b", "a", "a|b"], "c", categorical=["c"])
    assert [concept.name for concept in source.concepts] == ["c::a", "c::a|b"]


def test_they_are_refused_as_a_label(tmp_path):
    with pytest.raises(UserError, match=r"row 3: the label 'Effusion\|Mass' joins several findings"):
        read(tmp_path, ["0", "1"], labels=["Mass", "Effusion|Mass"])


@pytest.mark.parametrize(("cell", "expected"), [("No Finding", [0, 0, 0]), ("Pleural Thickening", [0, 0, 1])])
def test_relabelling_reads_a_cell_without_a_bar_alike(tmp_path, cell, expected):
    shards = write(read(tmp_path, CELLS), tmp_path / "shards")
    table = put(tmp_path / "b.csv", ["image,Finding Labels", f"0.jpg,{cell}"])
    assert values(read_relabelled(shards, [table], TableOptions())) == [expected, *VALUES[1:]]
