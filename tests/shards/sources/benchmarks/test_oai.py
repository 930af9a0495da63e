import numpy as np
import pytest

from conceptry.shards.sources.benchmarks.oai import read_oai
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import (
    OAI_COLUMNS,
    OAI_FOLDER,
    OAI_KNEES,
    edit,
    labelled,
    oai_code,
    oai_pixels,
    oai_tree,
    picture,
    put,
)

LEVELS = ["KL 0-1", "KL 0-1", "KL 2", "KL 3", "KL 4"]
TABLE = f"proc_npz_0.5/train/{OAI_FOLDER}/non_image_data.csv"


def assert_own_pixels(source):
    knee_of = {oai_code(knee): knee for knee in range(40)}
    assert all(np.array_equal(sample.image(), oai_pixels(knee_of[sample.name])) for sample in source.samples)


@pytest.mark.parametrize("form", ["npz", "npy"])
def test_grades_are_truncated_and_pixels_kept(tmp_path, form):
    source = read_oai(oai_tree(tmp_path, form))
    assert [(c.name, c.kind) for c in source.concepts] == [(name, "graded") for name in OAI_COLUMNS]
    assert labelled(source) == {
        oai_code(knee): (
            LEVELS[knee % 5],
            split,
            [None if (knee, k) == (1, 0) else (knee + k) % 4 for k in range(10)],
        )
        for split, knees in OAI_KNEES.items()
        for knee in knees
    }
    assert_own_pixels(source)


def test_one_hot_grades_come_in_ten_groups(tmp_path):
    source = read_oai(oai_tree(tmp_path), one_hot=True)
    assert [concept.group for concept in source.concepts] == [name for name in OAI_COLUMNS for _ in range(4)]
    assert labelled(source)[oai_code(1)][2][:12] == [*[None] * 4, 0, 0, 1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("change", "message"), [(sorted, "row 2 describes"), (lambda rows: rows[1:], "has 11 rows.* lists 12")]
)
def test_a_sorted_or_filtered_table_is_refused(tmp_path, change, message):
    header, *rows = (oai_tree(tmp_path) / TABLE).read_text().splitlines()
    put(tmp_path / TABLE, [header, *change(rows)])
    with pytest.raises(UserError, match=message):
        read_oai(tmp_path)


def test_bad_rows_do_not_shift_the_images_after_them(tmp_path):
    table = oai_tree(tmp_path) / TABLE
    edit(table, ",0.0\n", ",\n")
    edit(table, ",2.0\n", "\n\n")
    edit(table, "496,9000002", "496,9000015")
    edit(table, "right,0.0,0.0,3.0", "right,0.0,0.0,7.0")
    source = read_oai(tmp_path)
    expected = [
        "not a grade from 0 to 4",
        "has 15 cells",
        "'7.0', not a grade from 0 to 3",
        "is also in test",
    ]
    assert all(part in problem for part, problem in zip(expected, source.problems, strict=True))
    assert_own_pixels(source)


def knee_name(knee):
    return f"{9000000 + knee // 2}{'RL'[knee % 2]}.png"


def grade_folders(root, knees_of=OAI_KNEES, spelt=str):
    """As `oai_tree` grades them. A second project reads every knee otherwise."""
    lines = ["|".join(["ID", "SIDE", "READPRJ", "V00XRKL", *(f"V00{name.upper()}" for name in OAI_COLUMNS)])]
    for split, knees in knees_of.items():
        for knee in knees:
            grades = [spelt("" if (knee, k) == (1, 0) else (knee + k) % 4) for k in range(10)]
            grades[2] = f"{(knee + 2) % 4}.8"
            person = [knee_name(knee)[:7], spelt(1 + knee % 2)]
            lines += [
                "|".join([*person, "37", *"0" * 11]),
                "|".join([*person, "15", spelt(knee % 5), *grades]),
            ]
            put(root / "kneeKL224" / split / str(knee % 5) / knee_name(knee), picture(knee, "PNG", "L"))
    put(root / "KXR_SQ_BU00.txt", lines)
    return root


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("spelt", [str, lambda code: f"{code}: Word" if code != "" else ".: Missing Form"])
def test_grade_folders_with_the_readings_give_what_the_arrays_do(tmp_path, spelt, one_hot):
    root = grade_folders(tmp_path / "folders", spelt=spelt)
    put(root / "kneeKL224/auto_test/0/9000015_1.png", picture(30, "PNG"))
    source, arrays = (read_oai(path, one_hot=one_hot) for path in (root, oai_tree(tmp_path / "arrays")))
    knees = [knee for knees in OAI_KNEES.values() for knee in knees]
    assert labelled(source) == {knee_name(knee): labelled(arrays)[oai_code(knee)] for knee in knees}
    assert (source.concepts, source.ordinal, arrays.ordinal) == (arrays.concepts, True, True)
    assert all(sample.columns == {"group": sample.name[:7]} for sample in source.samples)
    assert not source.problems


def test_grade_folders_without_splits_are_split_by_patient(tmp_path):
    samples = read_oai(grade_folders(tmp_path, {"": range(40)})).samples
    assert len({(sample.name[:7], sample.split) for sample in samples}) == 20
    assert {sample.split for sample in samples} == {"train", "val", "test"}


def test_knees_that_disagree_with_the_readings_or_leak_are_reported(tmp_path):
    train = grade_folders(tmp_path) / "kneeKL224/train"
    (train / "2" / knee_name(2)).rename(train / "3" / knee_name(2))
    (train.parent / "test/0" / knee_name(30)).rename(train / "0" / knee_name(30))
    put(train / "4/9999999L.png", picture(99, "PNG"))
    expected = ["is also in test", "another grade's folder", "has no reading"]
    assert all(part in found for part, found in zip(expected, read_oai(tmp_path).problems, strict=True))
    (tmp_path / "KXR_SQ_BU00.txt").unlink()
    with pytest.raises(UserError, match=r"Put kxr_sq_bu00\.txt there"):
        read_oai(tmp_path)
