import csv
import io

from markdown_it import MarkdownIt

from conceptry.trainer.report import latex
from conceptry.trainer.report.settings import over_runs
from conceptry.trainer.report.tables import Number, Table

NAMES = ["<script>", "=1+1", " @x", "a_b%", "翼の色", "[a]*b*|c\nd", "\\input{x} & $#~^", "`x--y &amp;`"]
FORMS = Table.of(
    "test",
    [
        {"Name": name, "Empty": None, "R²": Number(-0.12345, 0.01), "n": Number(1000, None, ",.0f")}
        for name in NAMES
    ],
).forms()


def test_csv_keeps_text_from_being_a_formula_and_numbers_whole():
    head, *rows = csv.reader(io.StringIO(FORMS["csv"], newline=""))
    assert head == ["Name", "R²", "R² (sd)", "n"]
    assert [row[0] for row in rows] == [NAMES[0], "'=1+1", "' @x", *NAMES[3:]]
    assert rows[0][1:] == ["-0.12345", "0.01", "1000"]


def test_latex_escapes_every_special_character():
    lines = FORMS["tex"].splitlines()
    assert lines[2] == r"\begin{tabular}{lrr}"
    assert lines[4] == r"Name & R\textsuperscript{2} & n \\"
    assert [line.removesuffix(r" & -0.123 $\pm$ 0.010 & 1,000 \\") for line in lines[6:-3]] == [
        r"\textless{}script\textgreater{}",
        "=1+1",
        " @x",
        r"a\_b\%",
        "翼の色",
        r"{[}a]{*}b{*}\textbar{}c d",
        r"\textbackslash{}input\{x\} \& \$\#\textasciitilde{}\textasciicircum{}",
        r"\textasciigrave{}x-{}-y \&amp;\textasciigrave{}",
    ]


def test_markdown_renders_as_the_same_text():
    tokens = MarkdownIt().enable("table").parse(FORMS["md"])
    cells = [token.children for token in tokens if token.type == "inline"][3:]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert [cell[0].content for cell in cells[::3]] == [" ".join(name.split()) for name in NAMES]
    assert cells[1][0].content == "-0.123 ± 0.010"


def test_a_figure_says_its_interval_and_when_it_rests_on_fewer_runs():
    rows = [
        {"Model": "a", "AUROC": over_runs([0.5, None, 0.7]), "Gain": Number(0.1, None, "+.1f", (-0.2, 0.4))}
    ]
    assert Number(0.1, 0.2, "+.1f").lines() == ["+0.1", "± 0.2"]
    forms = Table.of("test", rows).forms()
    assert forms["md"].endswith("| a | 0.600 ± 0.141 (2 of 3 runs) | +0.1 (-0.2 to +0.4) |\n")
    (row,) = csv.DictReader(io.StringIO(forms["csv"]))
    assert (row["AUROC (runs)"], row["Gain, from"], row["Gain, to"]) == ("2", "-0.2", "0.4")


def test_each_part_of_a_wide_and_long_table_says_what_its_rows_are_and_no_figure_is_lost():
    rows = [
        {"Model": "crbm + hsic, residual_size=32", "Less": f"other{row}"}
        | {f"Heading number {column}": Number(row + column / 100, 0.001) for column in range(14)}
        for row in range(40)
    ]
    table = Table.of("wide", rows, keys=2)
    assert [part.columns for part in table.parts()] == [[0, 1, *range(2, 9)], [0, 1, *range(9, 16)]]
    found = []
    for tabular in table.forms()["tex"].split(r"\midrule")[1:]:
        lines = tabular.partition(r"\bottomrule")[0].strip().splitlines()
        assert 2 * len(lines) <= latex.PAGE_LINES
        for model, other, *figures in (line.split(" & ") for line in lines):
            assert r"size=32" in model
            assert len(figures) <= 3  # of 6.5 ems each, beside 15 of names
            found += [(other, figure.partition(" ")[0]) for figure in figures]
    expected = [(f"other{row}", f"{row + column / 100:.3f}") for row in range(40) for column in range(14)]
    assert sorted(found) == sorted(expected)
