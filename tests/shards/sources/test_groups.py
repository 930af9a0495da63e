"""Columns that divide the rows as people do."""

import numpy as np
import pytest

from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import put

ROWS = 120
PEOPLE = {
    "codes": lambda n: f"P{n // 6:02}",
    "numbers": lambda n: n // 6,
    "long numbers": lambda n: 9_000_000 + n // 6 * 37,
    "names": lambda n: "abcdefghijklmnopqrst"[n // 6] + "anna",
}
AGES = np.random.default_rng(0).integers(20, 80, ROWS)


def read(root, options=None, **columns):
    columns = {
        "image": lambda n: f"{n:03}.png",
        "label": lambda n: n % 2,
        "a": lambda n: n % 3 // 2,
    } | columns
    put(root / "000.png", b"")
    rows = (",".join(str(cell(n)) for cell in columns.values()) for n in range(ROWS))
    return read_own_images(put(root / "t.csv", [",".join(columns), *rows]), options or TableOptions())


def divided_people(source):
    return len({(n // 6, sample.split) for n, sample in enumerate(source.samples)}) - 20


@pytest.mark.parametrize("name", ["participant", "who"])
@pytest.mark.parametrize("cell", [*PEOPLE.values(), lambda n: f"S0{n // 24}", lambda n: 1 + n // 12])
def test_a_column_of_people_is_a_question_whatever_it_is_called(tmp_path, name, cell):
    with pytest.raises(UserError, match=f"--rename {name}=group"):
        read(tmp_path, **{name: cell})


@pytest.mark.parametrize("kind", PEOPLE)
@pytest.mark.parametrize("answer", [{"rename": {"who": "group"}}, {"keep": ["who"]}, {"drop": ["who"]}])
def test_people_stay_whole_also_if_their_column_is_kept_or_dropped(tmp_path, kind, answer):
    source = read(tmp_path, TableOptions(**answer), who=PEOPLE[kind])
    assert (divided_people(source), [concept.name for concept in source.concepts]) == (0, ["a"])
    if "drop" in answer:
        assert source.samples[-1].columns == {"group": "19"}  # and not the id
        assert divided_people(read(tmp_path, TableOptions(**answer, guess_groups=False), who=PEOPLE[kind]))


@pytest.mark.parametrize(("kind", "concepts"), [("categorical", 21), ("graded", 2), ("continuous", 2)])
def test_it_is_a_concept_on_request(tmp_path, kind, concepts):
    options = TableOptions(**{kind: ["who"]})
    assert len(read(tmp_path, options, who=PEOPLE["numbers"]).concepts) == concepts


def test_people_take_the_place_of_a_finer_group(tmp_path):
    columns = {"who": PEOPLE["codes"], "group": lambda n: n // 2}
    with pytest.raises(UserError, match="--rename who=group --drop group"):
        read(tmp_path, **columns)
    assert not divided_people(read(tmp_path, TableOptions({"who": "group"}, ["group"]), **columns))


def test_given_splits_that_divide_a_dropped_id_are_a_question(tmp_path):
    columns = {"split": lambda n: "train" if n < 99 else "test"}
    with pytest.raises(UserError, match=r"divide its value 'p16'.*--no-guess-groups"):
        read(tmp_path, TableOptions(drop=["who"]), who=PEOPLE["codes"], **columns)
    assert not read(tmp_path, TableOptions(drop=["id"]), id=lambda n: n % 99, **columns).samples[0].columns


@pytest.mark.parametrize(
    "cell",
    [
        lambda n: ["red", "blue", "green", "buff", "grey", "black", "white", "pink"][n % 8],
        lambda n: f"T{1 + n % 4}",
        lambda n: n % 7,
        lambda n: n // 6 * 1.5 + 0.25,
    ],
)
def test_ordinary_concepts_raise_no_alarm(tmp_path, cell):
    assert read(tmp_path, c=cell).concepts[-1].group == "c"


@pytest.mark.parametrize("cell", [AGES.item, lambda n: f"site{n % 3}", lambda n: 2001 + n % 12 * 2])
def test_other_kept_columns_do_not_change_the_splits(tmp_path, cell):
    kept = read(tmp_path, TableOptions(keep=["c"]), c=cell)
    assert [sample.split for sample in kept.samples] == [sample.split for sample in read(tmp_path).samples]
