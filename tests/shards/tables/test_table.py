import bz2
import csv
import gzip
import json
import lzma
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptry.shards.tables.table import is_table, read_table
from conceptry.utils.errors import UserError
from tests.shards.tables.saving import save_csv, save_parquet, save_xlsx

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
ROWS = [["image", "label", "red"], ["a.png", "cat", "1"], ["b.png", "dog", "0"]]


def read(path, sheet=None, encoding=None):
    table = read_table(path, ["image", "label"], sheet, encoding=encoding)
    return [table.columns, *(row.cells for row in table.rows)]


@quick
@given(
    cells=st.lists(
        st.lists(st.text("aé€1.,;|\t\"' \n", max_size=6), min_size=2, max_size=2), min_size=1, max_size=6
    ),
    above=st.lists(
        st.sampled_from([[], ['"Birds, 2024; draft'], ["Made by", "a lab"], ["", "", ""]]), max_size=3
    ),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_cells_survive_any_dialect(
    tmp_path_factory, cells, above, delimiter, encoding, line_end, quoting
):
    if line_end == "\r":
        quoting = csv.QUOTE_ALL  # or the writer leaves a line feed in a cell unquoted
    rows = [ROWS[0], *([f"{at}.png", *row] for at, row in enumerate(cells))]
    path = save_csv(
        tmp_path_factory.getbasetemp() / "any.csv", above + rows, delimiter, encoding, line_end, quoting
    )
    named = None if encoding in ("utf-8", "utf-8-sig", "utf-16") else encoding
    assert read(path, encoding=named) == [[cell.strip() for cell in row] for row in rows]


@quick
@given(st.binary(max_size=40) | st.text('a1,;"#\n\r\t ', max_size=40).map(str.encode), st.booleans())
def test_any_bytes_give_even_rows_or_a_message(tmp_path_factory, data, with_header):
    path = tmp_path_factory.getbasetemp() / "bytes.csv"
    path.write_bytes(b"image,label\n" * with_header + data)
    try:
        outcome = len({len(row) for row in read(path)}) == 1
    except UserError as error:
        outcome = str(path) in str(error)
    assert outcome


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nimage;label;red\na.png;cat;1\nb.png;dog;0",
        '"image" , "label" , "red"\n"a.png" , "cat" , 1\n"b.png" , "dog" , "0" \n',
        '"A stray quote\nimage,label,red\na.png,cat,1,,\n# checked, twice\nb.png,dog,0\n\x1a',
    ],
)
def test_typed_by_hand(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert read(tmp_path / "a.csv") == ROWS


def test_row_numbers_without_a_header_cell(tmp_path):
    path = save_csv(tmp_path / "a.csv", [ROWS[0], ["1", *ROWS[1]], ["2", *ROWS[2]]])
    assert read(path)[:2] == [["column 1", *ROWS[0]], ["1", *ROWS[1]]]


def test_rows_are_numbered_as_an_editor_shows_them(tmp_path):
    path = save_csv(
        tmp_path / "a.csv", [["Title"], ROWS[0], ["a.png", "two\nlines", "1"], [], ["b", "c", "0", "5"]]
    )
    rows = read_table(path, ["image"]).rows
    assert [row.origin for row in rows] == [f"{path}, row 3", f"{path}, row 6"]
    assert rows[1].fault.startswith("has 4 cells for 3 columns")


def test_an_open_quote_cannot_swallow_rows(tmp_path):
    (tmp_path / "a.csv").write_text('image,label,note\na.png,cat,"nice\nb.png,dog,fine\n')
    with pytest.raises(UserError, match=r"row 2: .*Close the quotation mark"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("save", "name", "message"),
    [
        (save_xlsx, "a.csv", "should be text, but is a zip archive or an xlsx"),
        (save_parquet, "a.tsv", "should be text, but is a Parquet file"),
        (save_csv, "a.xlsx", "not the xlsx workbook that its name says"),
        (save_csv, "a.parquet", "not the Parquet file that its name says"),
        (save_csv, "a.xls", "Save it as xlsx or CSV"),
        (lambda path, rows: save_csv(path, rows[:1]), "a.csv", "no rows under a header"),
    ],
)
def test_a_file_that_is_not_what_its_name_says(tmp_path, save, name, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, ROWS))


def test_the_sheet_with_the_table_is_found_and_two_are_not_guessed_between(tmp_path):
    assert (
        read(save_xlsx(tmp_path / "a.xlsx", ROWS, lambda b: b.create_sheet("Notes", 0).append(["a", "b"])))
        == ROWS
    )
    path = save_xlsx(tmp_path / "b.xlsx", ROWS, lambda book: book.copy_worksheet(book.active))
    with pytest.raises(UserError, match="--sheet"):
        read(path)
    assert read(path, "sheet copy") == ROWS


def test_merged_cells_and_uncomputed_formulas_do_not_pass_for_empty(tmp_path):
    def merge(book):
        book.active.merge_cells("A1:C1")
        book.active.merge_cells("C3:C4")

    path = save_xlsx(tmp_path / "a.xlsx", [["Title"], *ROWS, ["c.png", "cat", "=C3"]], merge)
    assert [row[2] for row in read(path)] == ["red", "1", "1", "a formula without a saved result"]


@pytest.mark.parametrize(
    ("encoding", "label", "message"),
    [
        ("gbk", "恶性", "line 3: the byte 0xb6 .*--encoding NAME.* gbk"),
        ("cp1252", "bénin", "line 3: the byte 0xe9 .*--encoding NAME.* cp1252"),
        ("cp1251", "кот", "line 3: the byte 0xea"),
        ("utf-16-le", "dog", "line 1: the byte 0x00 .*--encoding NAME.* utf-16-le"),
    ],
)
def test_no_encoding_is_guessed(tmp_path, encoding, label, message):
    rows = [*ROWS[:2], ["b.png", label, "0"]]
    records = (json.dumps(dict(zip(rows[0], row, strict=True)), ensure_ascii=False) for row in rows[1:])
    (tmp_path / "a.jsonl").write_text("\n".join([" ", *records]), encoding)
    for path in save_csv(tmp_path / "a.csv", rows, encoding=encoding, line_end="\r"), tmp_path / "a.jsonl":
        with pytest.raises(UserError, match=message):
            read(path)
        assert read(path, encoding=encoding) == rows


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"--encoding {name} names no text encoding"):
        read(save_csv(tmp_path / "a.csv", ROWS), encoding=name)


def test_text_that_parquet_stores_as_bytes_follows_the_same_rule(tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table({"label": ["良性".encode("gbk")]}), path := tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"row 1, column 1.*--encoding"):
        read(path)
    assert read(path, encoding="gbk") == [["label"], ["良性"]]


def test_a_repeated_json_key_does_not_lose_a_value(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"image": "a.png", "label": "cat", "label": "dog"}')
    with pytest.raises(UserError, match=r"line 1: .*'label' occurs twice"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_a_compressed_table_reads_like_a_plain_one_and_not_when_cut(tmp_path, suffix, module):
    lines = "".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) + "\n" for row in ROWS[1:])
    for name, text in [("a.tsv", "\n".join(map("\t".join, ROWS))), ("a.jsonl", lines)]:
        (path := tmp_path / f"{name}.{suffix}").write_bytes(module.compress(text.encode()))
        assert (is_table(path), read(path)) == (True, ROWS)
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(UserError, match="Cannot unpack"):
            read(path)


def test_a_zip_is_a_table_if_that_is_all_it_holds(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "labels.zip", "w") as bundle:
        bundle.write(save_csv(tmp_path / "a.csv", ROWS), "data/a.csv")
        bundle.writestr("__MACOSX/data/._a.csv", "")
    assert (is_table(path), read(path)) == (True, ROWS)
    with zipfile.ZipFile(path, "a") as bundle:
        bundle.writestr("data/a.png", "")
    assert not is_table(path)


@pytest.mark.parametrize(
    "more", [[["c.png", "cat", 1]], [["file", "wet"], ["a.png", 1], ["b.png", 0]], [["c", "dog", 1]]]
)
def test_samples_on_another_sheet_are_not_dropped(tmp_path, more):
    path = save_xlsx(tmp_path / "a.xlsx", ROWS, lambda book: [*map(book.create_sheet("More").append, more)])
    with pytest.raises(UserError, match=r"sheets Sheet, More\. Choose one with --sheet"):
        read(path)
    assert read(path, "Sheet") == ROWS


def test_a_legend_on_another_sheet_is_no_table(tmp_path):
    legend = [["column", "meaning", "type"], ["image", "the file", "text"], ["label", "cat or dog", "text"]]
    path = save_xlsx(tmp_path / "a.xlsx", ROWS, lambda book: [*map(book.create_sheet("Key").append, legend)])
    assert read(path) == ROWS
