"""CSV text that a spreadsheet opens safely."""

import csv
import io
from collections import Counter
from collections.abc import Iterable


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """An apostrophe keeps a spreadsheet from running text that starts like a formula."""

    def escaped(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(escaped, row) for row in rows)
    return text.getvalue()


def distinct_names(headings: Iterable[str]) -> list[str]:
    """Numbers a repeated one: a user's concept may be called `label`."""
    seen: Counter[str] = Counter()
    names = []
    for heading in headings:
        seen[heading] += 1
        names.append(heading if seen[heading] == 1 else f"{heading} ({seen[heading]})")
    return names
