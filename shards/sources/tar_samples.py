"""Gathers the members of a user's WebDataset tar into samples. Members that are pickles are never opened."""

import io
import shutil
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conceptry.shards.format.source import ImageRef
from conceptry.shards.images import pixels
from conceptry.shards.sources.files.layout import IMAGE_SUFFIXES, is_litter, is_note
from conceptry.shards.sources.files.members import (
    ARCHIVE_ERRORS,
    followed,
    link_target,
    open_tar,
    same_name,
    tar_members,
)
from conceptry.shards.sources.labels.columns import ROLES
from conceptry.shards.tables.cells import cell_text, parse_json
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import name_key
from conceptry.utils.errors import UserError
from conceptry.utils.text import decode_text, first_bytes, tidy

_LABEL_MEMBERS = ("cls", "cls.txt", "label", "label.txt", "class")
_ROLE_MEMBERS = dict.fromkeys(_LABEL_MEMBERS, "label") | {
    role + suffix: role for role in ("split", "group", "fold") for suffix in ("", ".txt")
}
_CONCEPT_MEMBERS = ("concepts.json", "concepts.npy", "concepts.txt")
_DOUBLE_SUFFIXES = (*_CONCEPT_MEMBERS, *(kind for kind in _ROLE_MEMBERS if "." in kind), "image.npy")
_PICKLES = (".pyd", ".pkl", ".pickle", ".pth", ".pt")


@dataclass
class Record:
    """One sample of a tar."""

    key: str
    name: str
    origin: str
    images: list[ImageRef] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    aside: dict[str, str] = field(default_factory=dict)  # entries of its .json that were not asked for
    unread: list[str] = field(default_factory=list)  # the extensions of members that mean nothing here
    fault: str = ""


class _Member(NamedTuple):
    name: str
    read: Callable[[], bytes] | None  # None for a device, or a link to no file of the tar


def read_records(path: Path, name: str, expanded: Path, options: TableOptions) -> list[Record]:
    """A compressed tar is expanded into `expanded`. `options.drop` may name members, as `.mask.png`."""
    dropped = tuple(name.lower() for name in options.drop if name.startswith("."))
    members = [
        member for member in _list_members(path, expanded) if not member.name.lower().endswith(dropped)
    ]
    by_key: dict[str, dict[str, list[_Member]]] = defaultdict(lambda: defaultdict(list))
    for member, (key, extension) in zip(members, _keyed(members), strict=True):
        by_key[key][extension].append(member)
    records = []
    for key, parts in by_key.items():
        record = Record(key, f"{name}/{key}", f"{path}, sample {key}")
        for kind, exact in (("cls", _LABEL_MEMBERS), ("json", ("json", *_CONCEPT_MEMBERS))):
            loose = [extension for extension in parts if extension.endswith(f".{kind}")]
            if len(loose) == 1 and parts.keys().isdisjoint(exact):  # such as output.cls
                parts[kind] = parts.pop(loose[0])
        for extension, (member, *repeats) in sorted(parts.items()):
            if not member.read or not all(repeat.read for repeat in repeats):
                record.fault = f"its member '{member.name}' is neither a plain file nor a link to one"
            elif any(repeat.read and repeat.read() != member.read() for repeat in repeats):
                record.fault = f"its member '{member.name}' occurs twice, with different contents"
            else:
                _take(record, extension, member.read, options)
        if len(record.images) != 1:
            kinds = ", ".join(f".{extension}" for extension in parts)
            remedy = "; leave one out with --drop .EXTENSION" * (len(record.images) > 1)
            record.fault = record.fault or f"has {len(record.images)} images instead of one ({kinds}){remedy}"
        records.append(record)
    return records


def split_name(member: str) -> tuple[str, str]:
    """WebDataset's rule: the key ends at the first dot of the file's name."""
    folder, slash, name = member.rpartition("/")
    stem, _, extension = name.partition(".")
    return folder + slash + stem, extension.lower()


def split_at_suffix(member: str) -> tuple[str, str]:
    """For keys that have dots of their own."""
    if "." not in member.rpartition("/")[2]:
        return member, ""
    known = (suffix for suffix in _DOUBLE_SUFFIXES if member.lower().endswith(f".{suffix}"))
    extension = next(known, member.rpartition(".")[2].lower())
    return member[: -len(extension) - 1], extension


def _is_image(extension: str) -> bool:
    return f".{extension}".endswith(IMAGE_SUFFIXES) or extension == "image.npy"


def _keyed(members: Sequence[_Member]) -> list[tuple[str, str]]:
    """Each member's key and extension: by WebDataset's rule, unless only the last dot pairs them up."""
    first, last = ([split(member.name) for member in members] for split in (split_name, split_at_suffix))
    by_first, by_last = (Counter(key for key, kind in set(keys) if _is_image(kind)) for keys in (first, last))
    others = {key for key, kind in last if not _is_image(kind)}
    if others:
        return last if others == by_last.keys() else first
    return first if all(count == 1 for count in by_first.values()) else last


def _list_members(path: Path, expanded: Path) -> list[_Member]:
    """All but folders, litter and a README or the like."""
    first_bytes(path)  # names a file that cannot be read
    try:
        plain = path
        with open_tar(path) as tar:
            stream: Any = tar.fileobj
            if not isinstance(stream, io.BufferedReader):  # compressed
                stream.seek(0)
                with (plain := expanded).open("wb") as file:
                    shutil.copyfileobj(stream, file)
        with open_tar(plain) as tar:
            found = [(same_name(info.name), info) for info in tar_members(tar, path) if not info.isdir()]
    except ARCHIVE_ERRORS as error:
        reason = str(error).partition(":\n")[0]  # tarfile goes on with a line for each kind of compression
        raise UserError(
            f"{path} is cut short, damaged or not a tar ({reason}). Copy it again, or if it has another "
            "compression than gzip, bzip2 or xz, undo that."
        ) from None

    def reader(info: tarfile.TarInfo) -> Callable[[], bytes] | None:
        whole = info.isfile() and not info.issparse()
        return partial(_read_bytes, plain, info.offset_data, info.size) if whole else None

    files = {name: info for name, info in found if info.isfile()}
    links = {
        name: link_target(name, info.linkname, symbolic=info.issym())
        for name, info in found
        if info.islnk() or info.issym()
    }
    return [
        _Member(name, reader(info if info.isfile() else files.get(followed(name, links), info)))
        for name, info in found
        if not (any(map(is_litter, name.split("/"))) or _is_readme(name))
    ]


def _is_readme(member: str) -> bool:
    name = member.rpartition("/")[2]
    return is_note(name) and is_note(name.partition(".")[0])


def _read_bytes(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _take(record: Record, extension: str, read: Callable[[], bytes], options: TableOptions) -> None:
    def text() -> str:
        return decode_text(read(), f"its .{extension} member", options.encoding)

    try:
        if _is_image(extension):
            record.images.append(read)
        elif extension in _ROLE_MEMBERS:
            _add_fields(record, {_ROLE_MEMBERS[extension]: tidy(text())})
        elif extension == "concepts.npy":
            array = np.lib.format.read_array(io.BytesIO(read()), allow_pickle=False)
            _add_fields(record, _concept_fields(array.ravel().tolist()))
        elif extension == "concepts.txt":
            _add_fields(record, _concept_fields(text().replace(",", " ").split()))
        elif extension == "concepts.json":
            _add_fields(record, _concept_fields(parse_json(text())))
        elif extension == "json":
            _take_json(record, parse_json(text()), options)
        elif extension == "txt" or f".{extension}".endswith(_PICKLES):
            pass  # a caption, or what is never opened
        elif pixels.has_image_header(io.BytesIO(read())):
            record.images.append(read)
        else:
            record.unread.append(extension)
    except UserError as error:
        record.fault = str(error).rstrip(".")
    except (ValueError, TypeError, AttributeError, EOFError, RecursionError, MemoryError) as error:
        record.fault = f"its .{extension} member cannot be read ({error})"


def _add_fields(record: Record, fields: dict[str, str]) -> None:
    for name, text in fields.items():
        earlier = record.fields.get(name, text)
        if name == "label" and earlier.isdecimal() != text.isdecimal():  # a class's number, and its name
            text = text if earlier.isdecimal() and text else earlier or text
        elif earlier != text:
            record.fault = f"its members give both '{earlier[:60]}' and '{text[:60]}' as its {name}"
        record.fields[name] = text


def _concept_fields(concepts: Any) -> dict[str, str]:
    if not isinstance(concepts, list | dict):
        raise ValueError("the concepts should be a list or an object")
    named = (
        concepts
        if isinstance(concepts, dict)
        else {f"concept_{at}": value for at, value in enumerate(concepts)}
    )
    return {name: "nan" if value is None else cell_text(value) for name, value in named.items()}


def _take_json(record: Record, content: Any, options: TableOptions) -> None:
    """Beside a 'concepts' entry only those that are asked for count; without one, all others are concepts."""
    fields = {
        name_key(name) if name_key(name) in ROLES else name: cell_text(value)
        for name, value in content.items()
        if name != "concepts"
    }
    if "concepts" in content:
        wanted = {*ROLES, *options.keep, *options.rename}
        record.aside = {name: text for name, text in fields.items() if name not in wanted}
        fields = {name: text for name, text in fields.items() if name in wanted}
        fields |= _concept_fields(content["concepts"])
    _add_fields(record, fields)
