from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptry.shards.tables.cells import cell_text
from conceptry.shards.tables.concepts import read_concepts
from conceptry.shards.tables.numbers import read_numbers
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import build_table
from conceptry.utils.errors import UserError

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def table_of(cells, delimiter=","):
    rows = [["image", "c"], *([f"{at}.png", cell] for at, cell in enumerate(cells))]
    return build_table(Path("t.csv"), enumerate(rows, start=1), delimiter)


@pytest.mark.parametrize(
    ("cells", "answers", "kind", "values"),
    [
        ("Yes|FALSE|1.0|0,0|WAHR|NA|", {}, "binary", [1, 0, 1, 0, 1, None, None]),
        ("0.25|50%|1e0|.5|-0", {}, "binary", [0.25, 0.5, 1, 0.5, 0]),
        ("1|-1|0", {"minus_one": "unknown"}, "binary", [1, None, 0]),
        ("1|−1.0|", {"minus_one": "absent"}, "binary", [1, 0, None]),
        ("x||?", {"blank": "absent"}, "binary", [1, 0, None]),
        ("0|1|2|3|2|-1", {"minus_one": "unknown"}, "graded", [0, 1, 2, 3, 2, None]),
        ("0|5|0", {"graded": ["C"]}, "graded", [0, 5, 0]),
        ("-2|-1|2", {"graded": ["c"]}, "graded", [-2, -1, 2]),
        ("31|-1|", {"continuous": ["c"]}, "continuous", [31, -1, None]),
        ("1.500|2,5|1 000", {}, "continuous", [1500, 2.5, 1000]),
        ("1,500|2.5|-1", {}, "continuous", [1500, 2.5, -1]),
        ("1,500|2|3", {"decimal": "comma"}, "continuous", [1.5, 2, 3]),
    ],
)
def test_values_and_kinds(cells, answers, kind, values):
    columns = read_concepts(table_of(cells.split("|")), [1], TableOptions(**answers))
    assert (columns.concepts[0].kind, columns.faults) == (kind, {})
    assert [None if value != value else value for value in columns.values[:, 0]] == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("1|0|-1", "row 4: column 'c' has '-1', which could mean absent or uncertain. Pass --minus-one"),
        ("1||1", "row 3: column 'c' is empty.*--blank absent"),
        ("none|1|2|3|2", "row 2: column 'c' has 'none'.*--blank absent"),
        ("0|1|1|2|0", "row 5: column 'c' has '2'.*--graded c"),
        ("1|2|1|2", "--graded c"),
        ("0|1|9|9|0", "--graded c"),
        ("0|1|2|3|4", "--drop c"),
        ("0.2|0.4|1.5|0.9", "row 4.*--continuous c"),
        ("1|x|0|1", "row 3.*yes, no or unknown"),
        ("a17|a17|b2|b2|c3|c4|c5", "--rename c=group"),
        ("red|blue|1", "row 2.*--drop c"),
        ("1,234|2", "row 2: '1,234' in column 'c' could be 1234 or 1.234. Pass --decimal"),
        ("1.234|0,5|0.5", "--decimal"),
    ],
)
def test_an_open_question_names_the_cell_and_the_option(cells, message):
    with pytest.raises(UserError, match=message):
        read_concepts(table_of(cells.split("|")), [1], TableOptions())


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (
            "absent|Typical|atypical|typical|ABSENT|atypical|NA",
            "absent|typical|atypical|typical|absent|atypical|",
        ),
        ("F|M|f|F", "f|m|f|f"),
        ("N|T|N", "n|t|n"),
        ("light blue|Light-Blue|none|none|", "light-blue|light-blue|none|none|"),
        ("yes|no|maybe|maybe|yes|no", "yes|no|maybe|maybe|yes|no"),
        ("+|-|+|-", "+|-|+|-"),
    ],
)
def test_a_few_repeated_words_are_one_categorical_concept(cells, words):
    concepts, values, faults = read_concepts(table_of(cells.split("|")), [1], TableOptions())
    assert ({concept.group for concept in concepts}, faults) == ({"c"}, {})
    found = ["" if np.isnan(row).all() else concepts[row.tolist().index(1)].name[3:] for row in values]
    assert found == words.split("|")
    assert np.nansum(values) == sum(map(bool, found))


def test_numbers_are_categorical_on_request_and_a_tick_is_mentioned(caplog):
    declared = read_concepts(table_of(["1", "3.0", "3"]), [1], TableOptions(categorical=["c"]))
    assert [concept.name for concept in declared.concepts] == ["c::1", "c::3"]
    assert read_concepts(table_of(["x", "0", "X"]), [1], TableOptions()).values.tolist() == [[1], [0], [1]]
    assert "Reading 'x' as yes" in caplog.text


@pytest.mark.parametrize("cell", ["inf", "1e99", "1_0", "1,2,3", "#DIV/0!", "1 2", "2024-01-02"])
def test_what_is_not_a_number_is_a_fault_of_its_row(cell):
    assert list(read_concepts(table_of(["1", cell, "0"]), [1], TableOptions()).faults) == [1]


@quick
@given(
    st.lists(st.integers(-3000, 3000) | st.integers(-(10**10), 10**10), min_size=1, max_size=4),
    st.integers(0, 4),
    st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\u00a0"), (".", "'")]),
)
def test_numbers_in_any_locale_are_read_right_or_asked_about(integers, places, marks):
    numbers = [integer / 10**places for integer in integers]
    local = {ord("."): marks[0], ord(","): marks[1]}
    table = table_of([f"{n:,.{places}f}".translate(local) for n in numbers], ";" if marks[0] == "," else ",")
    try:
        values = read_numbers(table, [1]).values
    except UserError:
        assert places in (0, 3)
        values = read_numbers(table, [1], "comma" if marks[0] == "," else "point").values
    assert values[:, 0].tolist() == np.float32(numbers).tolist()


@quick
@given(st.floats(-(2.0**99), 2.0**99) | st.integers(-9999, 9999).map(lambda n: n / 1000))
def test_a_workbooks_own_numbers_are_never_ambiguous(number):
    assert read_numbers(table_of([cell_text(number), "0,5"]), [1]).values[0, 0] == np.float32(number)
