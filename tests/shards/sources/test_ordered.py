"""Graded concepts have levels, and classes may have an order. Neither changes what the data is known by."""

import json
from dataclasses import replace

import numpy as np
import pytest

from conceptry.shards.format.source import Concept
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.oai import read_oai
from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.sources.labels.class_order import in_evident_order, in_given_order
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.data import CONCEPTS, tiny_source, write
from tests.shards.sources.trees import labelled, oai_tree, own_rows, own_tree, picture, put
from tests.trainer.cli.commands import run_in_process

GRADE = CONCEPTS[2]
# Of `tiny_source`, as format 2 wrote it.
TINY_FINGERPRINT = "4bd67d98742027400b8012e591ccd89be3f82320079ba29d90220633843b3ee0"


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        ([3, 0, np.nan, 1], (0, 1, 2, 3)),
        ([-2, 1], (-2, -1, 0, 1)),
        ([0, 0.5, 2, 0.1], (0, 0.1, 0.5, 1, 2)),
        ([0, 500, 1000], (0, 500, 1000)),
        (np.linspace(0, 2, 500), (0, 1, 2)),
        (range(5000), (0, 4999)),
        ([np.nan], None),
    ],
)
def test_levels_follow_from_the_values(values, levels):
    assert GRADE.covering(np.array(values, np.float32)).levels == levels


@pytest.mark.parametrize(("kind", "levels"), [("binary", (0, 1)), ("graded", (2, 1)), ("graded", ())])
def test_levels_rise_and_belong_to_grades(kind, levels):
    with pytest.raises(ValueError, match="levels"):
        Concept(name="a", group="a", kind=kind, levels=levels)


def test_given_levels_stay_and_bind_the_samples(tmp_path):
    def with_levels(*levels):
        return replace(tiny_source(), concepts=[*CONCEPTS[:2], GRADE.model_copy(update={"levels": levels})])

    assert write(with_levels(0, 1, 2, 3, 4), tmp_path / "a").manifest.concepts[2].levels == (0, 1, 2, 3, 4)
    with pytest.raises(UserError, match="has the value 3 for the graded concept 'grade'"):
        write(with_levels(0, 1, 2), tmp_path / "b")


def as_format_2(folder):
    manifest = json.loads((folder / "manifest.json").read_text()) | {"format_version": 2}
    del manifest["ordinal"]
    for concept in manifest["concepts"]:
        del concept["levels"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return ShardSet(folder).manifest


def test_earlier_shards_take_levels_from_their_data_and_are_written_again_as_the_same(tmp_path):
    write(tiny_source(), tmp_path)
    earlier = as_format_2(tmp_path)
    assert [concept.levels for concept in earlier.concepts] == [None, None, (0, 1, 2, 3)]
    again = write(replace(tiny_source(), ordinal=True), tmp_path).manifest
    assert (again.fingerprint, again.concepts, again.ordinal) == (TINY_FINGERPRINT, earlier.concepts, True)


def test_earlier_knees_have_ordered_classes(tmp_path):
    write(read_oai(oai_tree(tmp_path)), tmp_path / "shards")
    assert as_format_2(tmp_path / "shards").ordinal


@pytest.mark.parametrize(
    "classes",
    [
        ["-10", "-2", "0", "0.25", "0.5", "2", "10"],
        ["0,25", "0,5", "1"],
        ["grade-1", "grade-2", "grade-10"],
        ["KL 0-1", "KL 2", "KL 4"],
        ["0_none", "1_mild", "2_severe"],
        ["0 No DR", "1 (mild)", "2 - very severe"],
        ["KL 0-1", "KL 2"],
        ["2 weeks", "10 weeks"],
        ["0.125", "0.5", "1.125"],
    ],
)
def test_numbers_show_the_order(classes):
    assert in_evident_order(sorted(classes, reverse=True)) == classes


@pytest.mark.parametrize(
    "classes",
    [
        *(["mild", "none"], ["1a", "1b", "2"], ["<10", "20", ">30"], ["0", "1", "x"]),
        *(["1 month", "6 weeks"], ["1 month", "2 weeks"], ["0_none", "1_Monat", "2_Wochen"]),
        *(["1 cm", "2"], ["1'", '2"'], ["1%", "5‰"], ["1 normal", "2 nodes"], ["500 mg", "1,000 mg"]),
    ],
)
def test_other_names_are_asked_about(classes):
    with pytest.raises(UserError, match="--class-order"):
        in_evident_order(classes)


def test_a_given_order():
    assert in_given_order(["a, b", "0", "very_bad"], 'Very bad, unseen, "a, b",No') == [
        "very_bad",
        "a, b",
        "0",
    ]
    for order in "mild", "mild,none,Mild ,mild":
        with pytest.raises(UserError, match="names the class"):
            in_given_order(["mild", "none"], order)


def test_relabelling_keeps_the_order_and_widens_the_levels(tmp_path):
    header, *rows = own_rows()
    rows = [[image, ["-1.5", "10", "-2"][at % 3], *cells] for at, (image, _, *cells) in enumerate(rows)]
    source = read_own_images(own_tree(tmp_path, [header, *rows]), TableOptions(ordinal=True))
    shards = write(source, tmp_path / "shards")
    assert (shards.manifest.classes, shards.manifest.ordinal) == (("-2", "-1.5", "10"), True)
    table = put(tmp_path / "b.csv", ["image,label,grade", "é00.png,3,5"])
    changed = read_relabelled(shards, [table], TableOptions())
    assert (changed.classes, changed.ordinal) == (["-2", "-1.5", "3", "10"], True)
    assert changed.concepts[3].levels == (0, 1, 2, 3, 4, 5)
    assert labelled(changed)["photos/é01.png"][0] == "10"


def test_class_folders_in_a_given_order(tmp_path, capsys):
    for number in range(30):
        put(tmp_path / "images" / ["none", "mild", "severe"][number % 3] / f"{number}.jpg", picture(number))
    command = ["shard", "folders", tmp_path / "images", "--out", tmp_path / "shards"]
    run_in_process([*command, "--ordinal"], status=2)
    assert "--class-order mild,none,severe" in capsys.readouterr().err
    run_in_process([*command, "--class-order", "none,mild,severe"])
    run_in_process(["inspect", tmp_path / "shards"])
    assert capsys.readouterr().out.count("none < mild < severe") == 2
    split = ShardSet(tmp_path / "shards").split("train")
    assert [name.partition("/")[0] for name in split.names] == [
        split.manifest.classes[at] for at in split.labels
    ]
