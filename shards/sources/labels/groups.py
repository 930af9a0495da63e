"""Groups that the data shows without a column 'group': by another column's ids, or by its folders."""

import logging
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from conceptry.shards.sources.labels.split_names import mentioned
from conceptry.shards.tables.identities import divides_like_people
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


def by_likely_group(column: str, cells: Sequence[str], splits: Sequence[str | None]) -> list[str] | None:
    """Numbered, so that a dropped id is not stored after all. An empty cell is a group of its own."""
    numbers: dict[str | int, int] = {}
    groups = [str(numbers.setdefault(cell or at, len(numbers))) for at, cell in enumerate(cells)]
    if len(set(zip(groups, splits, strict=True))) == len(groups):
        return None  # row numbers that start again in each split
    if (at := _divided(groups, splits)) is not None:
        raise UserError(
            f"The column '{column}' looks like an identifier, and the given splits divide its value "
            f"'{cells[at]}'. If that is a person or a lesion, pass --rename {shlex.quote(column)}=group in "
            "place of --keep or --drop, to list such rows. Otherwise pass --no-guess-groups."
        )
    log.warning(
        "The column '%s' looks like an identifier, so rows that share a value stay in one split. "
        "--no-guess-groups lets them part.",
        column,
    )
    return groups


def by_subfolder(
    paths: Sequence[str], labels: Sequence[str], splits: Sequence[str | None], answer: str | None
) -> list[str] | None:
    """By the outermost level of folders that could be people. Without an `answer`, that is a question."""
    if answer in ("ignore", "class"):
        return None
    folders = [path.split("/")[:-1] for path in paths]
    levels = [
        [parts[depth].casefold() if depth < len(parts) else "" for parts in folders]
        for depth in range(len(os.path.commonprefix(folders)), max(map(len, folders)))  # noqa: RUF071
    ]
    like_people = (
        level for level in levels if divides_like_people(Counter(filter(None, level)), level, labels)
    )
    names = next(like_people, None)
    if answer is None and names is not None:
        example = next(path for path, name in zip(paths, names, strict=True) if name)
        raise UserError(
            f"The images lie in {len(set(names)):,} folders, as '{example}' does, which could be people or "
            "lesions. Pass --subfolders group to keep each in one split, or --subfolders ignore to draw "
            "splits anyway."
        )
    if answer is None:
        return None
    names = names or next((level for level in levels if _is_finer(level, labels)), None)
    if names is None:
        raise UserError("The images have no folders that could be groups. Leave out --subfolders group.")
    groups = [name or path for name, path in zip(names, paths, strict=True)]
    if (at := _divided(groups, splits)) is not None:
        raise UserError(
            f"The folder '{names[at]}' is in two splits, and '{paths[at]}' in one of them. Move it, or pass "
            "--subfolders ignore if the name does not stand for one person."
        )
    return groups


def _is_finer(level: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether these folders are neither the splits nor the classes."""
    return not all(map(mentioned, set(level))) and len(set(zip(level, labels, strict=True))) > len(
        set(labels)
    )


def _divided(groups: Sequence[str], splits: Sequence[str | None]) -> int | None:
    """A sample whose group the given splits divide."""
    splits_of = defaultdict(set)
    for group, split in zip(groups, splits, strict=True):
        splits_of[group].add(split)
    return next((at for at, group in enumerate(groups) if len(splits_of[group]) > 1), None)
