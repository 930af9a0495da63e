"""Keeps folders and hosts, which name people and institutions, out of what is made to be passed on."""

import re
from typing import Any

from conceptry.utils.urls import scrubbed

# A URL's host, or an absolute or upward path, also behind a prefix such as `local-dir:`; then the folders.
_FOLDERS = re.compile(r"^([\w-]+:)??(?:\w+://[^/]*|(?:~[^/]*|\.\.)?(?=/))(?:.*/)?", re.DOTALL)


def without_folders(value: Any) -> Any:
    """A path or URL becomes its last name, also within lists and mappings. Any other value stays."""
    if isinstance(value, dict):
        return {key: without_folders(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(part) for part in value]
    if isinstance(value, str) and value.strip("/") and _FOLDERS.match(value):
        return _FOLDERS.sub(r"\1", scrubbed(value).rstrip("/")) or "…"
    return value


def last_name(location: str) -> str:
    """Of what is known to be a path or URL, relative or not."""
    return without_folders(location).rstrip("/").rpartition("/")[2]
