"""The user's answers to what a table or a folder leaves open.

Each field with an `Option` is a flag of the commands, so this module imports nothing that slows `--help`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from typer import Option

Meaning = Literal["absent", "unknown", "present"]
DecimalMark = Literal["point", "comma"]

WholeSplit = Annotated[
    Literal["train", "val", "test"] | None, Option(help="Put every sample into this split.")
]
SplitNames = Annotated[
    Literal["use", "ignore"] | None,
    Option(help="Follow train, val and test in paths, or ignore them and draw the splits anyway."),
]
Subfolders = Annotated[
    Literal["class", "group", "ignore"] | None,
    Option(help="What the inner folders are: classes, groups such as patients, or nothing."),
]
Ordinal = Annotated[
    bool, Option("--ordinal", help="The classes are ordered, as grades are, by the numbers in their names.")
]
ClassOrder = Annotated[
    str | None,
    Option(metavar="A,B,C", help="The classes are ordered, and these are their names from the lowest."),
]
DrawnVal = Annotated[
    float | None, Option(min=0, max=1, help="Share to hold out for validation; 0.1 if the data has none.")
]
DrawnTest = Annotated[
    float | None, Option(min=0, max=1, help="Share to hold out for testing; 0.2 if the data has no splits.")
]


@dataclass(frozen=True)
class TableOptions:
    """How to read a user's own data. Where an answer is None and the data needs one, reading asks for it."""

    rename: Annotated[
        Mapping[str, str], Option(metavar="OLD=NEW", help="Rename a column. May be repeated.")
    ] = field(default_factory=dict)
    drop: Annotated[Sequence[str], Option(metavar="COLUMN", help="Leave out a column. May be repeated.")] = ()
    graded: Annotated[
        Sequence[str], Option(metavar="COLUMN", help="A concept in grades. May be repeated.")
    ] = ()
    continuous: Annotated[
        Sequence[str], Option(metavar="COLUMN", help="A measured concept. May be repeated.")
    ] = ()
    categorical: Annotated[
        Sequence[str], Option(metavar="COLUMN", help="A concept with exclusive values. May be repeated.")
    ] = ()
    keep: Annotated[
        Sequence[str], Option(metavar="COLUMN", help="Store a column, but not as a concept. May be repeated.")
    ] = ()
    ordinal: Ordinal = False
    class_order: ClassOrder = None
    split: WholeSplit = None
    split_names: SplitNames = None
    subfolders: Subfolders = None
    guess_groups: Annotated[
        bool, Option(help="Keep rows in one split if they share an id in a kept or dropped column.")
    ] = True
    unlabelled: Annotated[
        Literal["keep", "skip"] | None,
        Option(help="What to do with samples that have no label. They stay, except with --skip-bad."),
    ] = None
    label_minus_one: Annotated[
        Literal["unlabelled", "class"] | None, Option(help="What the label -1 means.")
    ] = None
    letter_case: Annotated[
        Literal["ignore", "keep"] | None, Option(help="Whether A and a are one class.")
    ] = None
    missing: Annotated[
        Sequence[str], Option(metavar="WORD", help="A label or value that means missing. May be repeated.")
    ] = ()
    not_missing: Annotated[
        Sequence[str],
        Option(metavar="WORD", help="A label or value, such as NA, that is a name. May be repeated."),
    ] = ()
    minus_one: Annotated[Meaning | None, Option(help="What -1 means.")] = None
    blank: Annotated[Literal["absent", "unknown"] | None, Option(help="What an empty cell means.")] = None
    decimal: Annotated[DecimalMark | None, Option(help="The decimal mark in 1,234.")] = None
    sheet: Annotated[str | None, Option(help="The sheet of an xlsx workbook.")] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of a text table, such as gbk or cp1252.")
    ] = None
    val_fraction: DrawnVal = None
    test_fraction: DrawnTest = None
    seed: int = 0
    # Columns that are known to join findings, with those that they may hold.
    joined: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def skip_unlabelled(self) -> bool:
        return self.unlabelled == "skip"
