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
