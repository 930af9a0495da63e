"""YAML files and KEY=VALUE arguments as flat mappings from dotted keys to values."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from conceptry.utils.errors import UserError
from conceptry.utils.text import read_text

MOST_BYTES, MOST_DEPTH, MOST_VALUES = 1 << 20, 32, 50_000


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would keep the last without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_size(text: str, where: object) -> None:
    """Before anything is built: a few aliases can stand for billions of values, or for their own parent."""
    anchors: dict[str, tuple[int, int]] = {}  # the values and the depth of each finished one
    unfinished: list[tuple[str | None, int]] = []  # each with the count at its start
    depths, count = [0], 0
    for event in yaml.parse(text, yaml.SafeLoader):
        anchor: Any = getattr(event, "anchor", None)
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == enclosing for enclosing, _ in unfinished):
                raise UserError(
                    f"{where}: the alias *{anchor} stands inside its own anchor. Write its value out."
                )
            values, depth = anchors.get(anchor, (1, 0))
            count, depths[-1] = count + values, max(depths[-1], depth)
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((anchor, count))
            depths.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), depth = unfinished.pop(), depths.pop() + 1
            anchors[anchor], depths[-1] = (count + 1 - start, depth), max(depths[-1], depth)
        count += isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent)
        if len(unfinished) + depths[-1] > MOST_DEPTH:
            raise UserError(f"{where} is nested deeper than the limit of {MOST_DEPTH} levels.")
        if count > MOST_VALUES:
            raise UserError(
                f"{where} holds more than the limit of {MOST_VALUES:,} values, counting its aliases."
            )


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path} is larger than the limit of {MOST_BYTES:,} bytes for a config.")
    try:
        _check_size(text := read_text(path), path)
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date such as 2024-13-01
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold keys and values, such as `data: {{path: data/cub}}`.")
    return document


def to_yaml(document: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(document), sort_keys=False, allow_unicode=True)


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """A value stays text for the schema to convert, so that a folder may be called `2024` or `a: b`.

    `null` and a `[list]` are read as YAML.
    """
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key.strip():
            raise UserError(f"'{argument}' is not of the form KEY=VALUE, such as train.epochs=10.")
        value: Any = None if text == "null" else text
        if text.startswith("[") and text.endswith("]"):
            try:
                _check_size(text, key)
                value = yaml.load(text, yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise UserError(f"The value of {key} is not a list such as [a, b]: {text}") from error
        overrides[key.strip()] = value
    return overrides


def flatten(document: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in document.items():
        name = f"{prefix}{key}"
        entries = flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if repeated := flat.keys() & entries.keys():
            raise UserError(f"The key {min(repeated)} is given twice.")
        flat |= entries
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        parent = document
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return document
