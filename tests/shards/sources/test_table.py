import unicodedata
from collections import Counter

import pytest

from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import content, labelled, own_rows, own_tree, picture, put
from tests.shards.tables.saving import save_csv, save_parquet, save_xlsx

DEFAULT = TableOptions()


def with_column(name, value, rows=None):
    header, *rows = rows or own_rows()
    return [[*header, name], *([*row, str(value(at))] for at, row in enumerate(rows))]


def each(columns, change, rows):
    return [rows[0], *([change(c) if at in columns else c for at, c in enumerate(row)] for row in rows[1:])]


def test_a_clean_table(tmp_path):
    source = read_own_images(own_tree(tmp_path), DEFAULT)
    assert [(c.name, c.group, c.kind) for c in source.concepts] == [
        ("has_wings", "has_wings", "binary"),
        ("colour::red", "colour", "binary"),
        ("colour::blue", "colour", "binary"),
        ("grade", "grade", "graded"),
        ("length", "length", "continuous"),
    ]
    assert labelled(source)["photos/é05.png"][::2] == ("dog", [1, None, 1, 1, 3.5])
    assert labelled(source)["photos/é06.png"][::2] == ("café bird", [0, 1, 0.25, 2, 5])
    assert Counter((s.label, s.split) for s in source.samples) == {
        (label, split): n for label in range(2) for split, n in [("train", 7), ("val", 1), ("test", 2)]
    }


NUMBERS = range(2, 7)
RETYPED = {
    "as it was": lambda rows: rows,
    "decimal commas": lambda rows: each(NUMBERS, lambda c: c.replace(".", ","), rows),
    "floats": lambda rows: each(NUMBERS, lambda c: str(float(c or "nan")), rows),
    "yes and no": lambda rows: each([2, 3], lambda c: {"1": "Yes", "0": "no", "": "N/A"}[c], rows),
    "TRUE and FALSE": lambda rows: each([2], lambda c: str(c == "1").upper(), rows),
    "capitals": lambda rows: [[cell.upper() for cell in row] for row in rows],
    "spaces": lambda rows: [[f" {cell}\u00a0" for cell in row] for row in rows],
    "words in the header": lambda rows: [
        [c.replace("_", " ").replace("::", " :: ") for c in rows[0]],
        *rows[1:],
    ],
    "backslashes": lambda rows: each([0], lambda c: ".\\" + c.replace("/", "\\"), rows),
    "decomposed accents": lambda rows: each([0, 1], lambda c: unicodedata.normalize("NFD", c), rows),
    "title and blank rows": lambda rows: [
        ["Image labels; 2024, draft"],
        [],
        *rows[:5],
        [],
        [""] * 8,
        *rows[5:],
    ],
    "index": lambda rows: [[str(at - 1) if at else "", *row] for at, row in enumerate(rows)],
    "index saved twice": lambda rows: [
        [str(at) if at else "", str(at) if at else "Unnamed: 0", *row] for at, row in enumerate(rows)
    ],
    "moved right": lambda rows: [["", *row, ""] for row in rows],
    "sorted": lambda rows: [rows[0], *reversed(rows[1:])],
    "two files joined": lambda rows: [*rows[:9], rows[0], *rows[9:]],
    "other split names": lambda rows: each(
        [7], lambda c: {"val": "Validation", "train": "training"}.get(c, c), rows
    ),
}
SAVED = {
    "labels.csv": save_csv,
    "german.csv": lambda path, rows: save_csv(path, rows, ";", "utf-8-sig", "\r\n"),
    "unicode.txt": lambda path, rows: save_csv(path, rows, "\t", "utf-16", "\r\n"),
    "labels.xlsx": save_xlsx,
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return own_tree(tmp_path_factory.mktemp("own")).parent


@pytest.mark.parametrize("retyped", RETYPED)
@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them_equal_the_clean_one(photos, tmp_path, retyped, saved):
    rows = with_column("split", lambda at: ["train", "train", "val"][at % 3])
    if retyped != "other split names" and saved != "labels.csv":
        rows = own_rows()  # so that drawn splits are compared too
    clean = read_own_images(save_csv(tmp_path / "clean.csv", rows), DEFAULT, photos)
    source = read_own_images(SAVED[saved](tmp_path / saved, RETYPED[retyped](rows)), DEFAULT, photos)
    assert (content(source), source.protocol) == (content(clean), clean.protocol)


def test_parquet_windows_1252_and_absolute_paths(photos, tmp_path):
    absolute = each([0], lambda cell: str(photos / cell), own_rows())
    for path in (
        save_parquet(tmp_path / "a.parquet", with_column("__index_level_0__", lambda at: at * 2)),
        save_csv(tmp_path / "a.csv", own_rows(), encoding="cp1252"),
        save_csv(tmp_path / "b.csv", absolute),
    ):
        options = TableOptions(encoding="cp1252" if path.name == "a.csv" else None)
        assert content(read_own_images(path, options, photos)) == content(read_own_images(photos, DEFAULT))


def test_columns_can_be_renamed_and_dropped(photos, tmp_path):
    rows = with_column("Notes", lambda _: "seen, twice")
    rows[0][:2] = ["File Name", "species"]
    path = save_csv(tmp_path / "a.csv", rows)
    rename = {"file name": "image", "species": "label"}
    for options, message in [
        (TableOptions({"file name": "picture"}), "no column 'image'.*--rename picture=image"),
        (TableOptions({"file name": "image"}), "no column 'label'.*--rename"),
        (TableOptions(rename), "row 2: column 'notes' has 'seen, twice'.*--drop notes"),
        (TableOptions(rename, ["note"]), "Did you mean 'Notes'"),
        (TableOptions(rename | {"notes": "Grade"}), "columns 6 and 8 are both called"),
    ]:
        with pytest.raises(UserError, match=message):
            read_own_images(path, options, photos)
    source = read_own_images(path, TableOptions(rename, ["notes"]), photos)
    assert content(source) == content(read_own_images(photos, DEFAULT))


def test_an_unnamed_concept_is_not_taken_for_an_index(photos, tmp_path):
    rows = [[str(at % 2) if at else "", *row] for at, row in enumerate(own_rows())]
    with pytest.raises(UserError, match="--rename column_1=NAME"):
        read_own_images(save_csv(tmp_path / "a.csv", rows), DEFAULT, photos)


@pytest.mark.parametrize("seed", range(4))
def test_a_group_is_never_divided_however_it_is_spelt(photos, tmp_path, seed):
    rows = with_column("group", lambda at: f"{at // 2}.0" if at % 2 else at // 2)
    source = read_own_images(save_csv(tmp_path / "a.csv", rows), TableOptions(seed=seed), photos)
    splits = [sample.split for sample in source.samples]
    assert splits[::2] == splits[1::2]
    assert set(splits) == {"train", "val", "test"}


def test_given_splits_are_kept_and_validation_is_drawn_from_training(photos, tmp_path):
    path = save_csv(tmp_path / "a.csv", with_column("split", lambda at: "test" if at < 10 else "train"))
    splits = [sample.split for sample in read_own_images(path, DEFAULT, photos).samples]
    assert (set(splits[:10]), Counter(splits[10:])) == ({"test"}, {"train": 9, "val": 1})
    with pytest.raises(UserError, match="test split of its own"):
        read_own_images(path, TableOptions(test_fraction=0.3), photos)


def test_numbered_classes_keep_their_order(photos, tmp_path):
    rows = [[row[0], str(8 + at % 4) if at else "label", *row[2:]] for at, row in enumerate(own_rows())]
    assert read_own_images(save_csv(tmp_path / "a.csv", rows), DEFAULT, photos).classes == [
        "8",
        "9",
        "10",
        "11",
    ]


def test_yes_and_no_make_two_classes_however_they_are_spelt(photos, tmp_path):
    header, *rows = own_rows()
    spellings = ["no", "Yes", "FALSE", "TRUE", "0", "1.0"]
    rows = [header, *([row[0], spellings[at % 6], *row[2:]] for at, row in enumerate(rows))]
    source = read_own_images(save_csv(tmp_path / "a.csv", rows), DEFAULT, photos)
    assert (source.classes, [sample.label for sample in source.samples]) == (["0", "1"], [0, 1] * 10)


def test_bad_rows_are_reported_together(photos, tmp_path):
    rows = with_column(
        "group", lambda at: max(at, 1), with_column("split", lambda at: "train" if at else "test")
    )
    rows[3][1], rows[4][2], rows[5][7], rows[6][8] = "", "maybe", "tarin", ""
    rows[7].pop()
    rows.append(["", "Total", "10", "7", "7", "30", "205", "", ""])
    path = save_csv(tmp_path / "a.csv", rows)
    source = read_own_images(path, TableOptions(unlabelled="skip"), photos)
    assert [problem.removeprefix(f"{path}, ") for problem in source.problems] == [
        "row 4: the label is empty",
        "row 5: column 'has_wings' has 'maybe', not a number, yes or no",
        "row 6: the split is 'tarin', not train, val or test",
        "row 7: the group is empty",
        "row 8: has 8 cells for 9 columns; give empty cells their separators",
        "row 22: the image is empty",
        "row 2: group '1' is divided between test and train",
        "row 3: group '1' is divided between test and train",
    ]
    assert len(source.samples) == 13


def test_paths_that_all_miss_point_to_the_images_option(tmp_path):
    with pytest.raises(UserError, match="--images"):
        read_own_images(save_csv(tmp_path / "a.csv", own_rows()), DEFAULT)


def class_folders(root, classes=("Grizzly_Bear", "zebra")):
    for number in range(20):
        put(root / classes[number % 2] / f"{number}.JPG", picture(number))
    put(root / classes[0] / "Thumbs.db", b"")


@pytest.mark.parametrize("folder", ["", "images"])
@pytest.mark.parametrize("corner", ["class", "label", "", "Animal"])
def test_class_folders_take_their_classs_row(tmp_path, folder, corner):
    class_folders(tmp_path / folder)
    rows = [["Our animals"], [corner, "striped", "fierce"], ["Zebra", "1", "0,5"], ["grizzly bear", "0", "1"]]
    source = read_own_images(save_csv(tmp_path / "classes.csv", rows, ";"), DEFAULT)
    assert {name: sample[::2] for name, sample in labelled(source).items()} == {
        f"Grizzly_Bear/{n}.JPG": ("grizzly bear", [0, 1]) for n in range(0, 20, 2)
    } | {f"zebra/{n}.JPG": ("zebra", [1, 0.5]) for n in range(1, 20, 2)}


def test_class_folders_inside_split_folders(tmp_path):
    for split in "train", "valid":
        class_folders(tmp_path / split, ["0", "1"])
    put(tmp_path / "train/2/a.png", picture(0, "PNG"))
    rows = [["", "odd"], ["0", "no"], ["1", "yes"], ["3", "yes"]]
    source = read_own_images(save_csv(tmp_path / "classes.csv", rows), DEFAULT)
    assert Counter(sample.split for sample in source.samples) == {"train": 20, "val": 20}
    assert labelled(source)["valid/1/1.JPG"] == ("1", "val", [1])
    assert "class '2' has no row" in source.problems[0]
    assert "row 4: class '3' has no images" in source.problems[1]
