import shutil
from collections import Counter

import pytest

from conceptry.shards.sources.benchmarks.awa2 import read_awa2
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import AWA_BINARY, AWA_CLASSES, awa2_tree, edit, labelled, put


@pytest.fixture
def home(tmp_path):
    return awa2_tree(tmp_path) / "Animals_with_Attributes2"


def test_labels_follow_classes_txt_and_not_the_alphabet(home):
    put(home / "JPEGImages/zebra/._zebra_10001.jpg", b"left by macOS")
    source = read_awa2(home.parent)
    assert source.classes == AWA_CLASSES
    assert [concept.name for concept in source.concepts] == ["black", "flys", "quadrapedal", "fierce"]
    for name, (label, _, concepts) in labelled(source).items():
        assert name.startswith(f"{label}/")
        assert concepts == AWA_BINARY[AWA_CLASSES.index(label)]
    assert Counter((sample.label, sample.split) for sample in source.samples) == {
        (label, split): n for label in range(3) for split, n in [("train", 7), ("val", 1), ("test", 2)]
    }


def test_minus_one_is_unknown_in_the_continuous_matrix(home):
    source = read_awa2(home, continuous=True)
    assert labelled(source)["antelope/antelope_10001.jpg"][2] == [None, None, 12.5, 3.0]
    assert {concept.kind for concept in source.concepts} == {"continuous"}


def test_a_misnamed_folder_is_reported(home):
    (home / "JPEGImages/zebra").rename(home / "JPEGImages/okapi")
    problems = read_awa2(home).problems
    assert sum("class 'okapi' is not in" in problem for problem in problems) == 10
    assert "class 'zebra' has no images" in problems[-1]


@pytest.mark.parametrize(
    ("new", "message"),
    [("", "2 rows for 3"), ("0 1 1\n", "line 2: expected 4"), ("0 1 7 0\n", "only 0 and 1")],
)
def test_a_damaged_matrix_is_refused(home, new, message):
    edit(home / "predicate-matrix-binary.txt", "0 1 1 0\n", new)
    with pytest.raises(UserError, match=message):
        read_awa2(home)


def test_the_archive_without_images_is_named(home):
    shutil.rmtree(home / "JPEGImages")
    with pytest.raises(UserError, match=r"AwA2-data\.zip"):
        read_awa2(home)


def test_every_file_among_the_images_is_read_or_named(home):
    (home / "JPEGImages/zebra/zebra_10001.jpg").rename(home / "JPEGImages/zebra/zebra_10001")
    stray = put(home / "JPEGImages/zebra/clip.mov", b"no image")
    source = read_awa2(home)
    assert (len(source.samples), source.problems) == (30, [f"{stray} cannot be read as an image"])
