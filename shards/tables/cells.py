"""Typed values and JSON Lines as the text that a CSV file would hold."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conceptry.utils.errors import UserError
from conceptry.utils.text import text_lines, tidy

Rows = list[tuple[int, list[str]]]
MOST_COLUMNS = 50_000


def cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = tidy(str(value))
    if not isinstance(value, str) and re.fullmatch(r"-?[1-9]\d*\.\d{3}", text):
        return text + "0"  # as text, 1.234 could be taken for a thousand
    return text


@contextmanager
def reading_with_library(path: Path, kind: str) -> Iterator[None]:
    """Names a missing extra, or a damaged file."""
    try:
        yield
    except ImportError as error:
        raise UserError(f"Reading {path} needs {error.name}. Run: pip install 'conceptry[tables]'") from None
    except UserError:
        raise
    except Exception as error:  # both libraries raise many types for a damaged file
        raise UserError(
            f"{path} is damaged, or is not the {kind} that its name says ({error}). "
            "Save it again, or correct its extension."
        ) from None


def parse_json(text: str) -> Any:
    """Raises ValueError also for a repeated key, of which `json` would keep the last value."""

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            raise ValueError(
                f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' occurs twice"
            )
        return found

    return json.loads(text, object_pairs_hook=as_object)


def json_rows(path: Path, text: str) -> Rows:
    """From an object on each line. The header has every key."""
    records = []
    for number, line in enumerate(text_lines(text), start=1):
        if tidy(line):
            try:
                records.append((number, dict(parse_json(tidy(line)).items())))
            except (ValueError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: expected one JSON object ({error}).") from None
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    check_width(path, len(keys))
    # JSON's null is unknown, where an empty cell could mean absent.
    body = [
        (number, [cell_text("?" if record.get(key) is None else record[key]) for key in keys])
        for number, record in records
    ]
    return [(0, list(map(tidy, keys))), *body]


def check_width(path: Path, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UserError(
            f"{path} has {columns:,} columns, past the limit of {MOST_COLUMNS:,}. Embeddings belong in "
            "--features."
        )
