import csv
import io
import re

from markdown_it import MarkdownIt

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


def test_a_wide_table_is_stacked_and_loses_no_column():
    figures = {f"Heading number {at}": Number(at / 100, 0.001) for at in range(14)}
    text = Table.of("wide", [{"Model": "crbm + hsic, residual_size=32, lambda_c=10", **figures}]).forms()[
        "tex"
    ]
    blocks = re.findall(r"\\begin\{tabular\}\{(\w+)\}", text)
    assert blocks == ["lrrr"] * 4 + ["lrr"]
    assert re.findall(r"(0\.\d+) \$", text) == [f"{at / 100:.3f}" for at in range(14)]
    assert text.count(r"\parbox") == len(blocks)
