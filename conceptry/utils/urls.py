"""Keeps a URL's password and signature out of everything that is stored or printed.

They stay in this process's memory, which forked workers inherit. Any other process finds them in an
environment variable, which a user may also set.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

VARIABLE = "CONCEPTRY_SIGNED_URLS"  # whole URLs, with spaces between them
# A name alone before the @ is a token in HTTP, and in other schemes a user or a container.
_PASSWORD = re.compile(r"(https?://)[^/\s]*@|(\w://)[^/\s:]*:(?!\d+/)[^\s?]*@", re.IGNORECASE)
_QUERY = re.compile(r"(\w://[^\s?]*)\?\S*")

_withheld: list[str] = []  # whole URLs, the latest first


def scrubbed(text: str) -> str:
    """Any text, without the secrets of the URLs in it."""
    return _QUERY.sub(r"\1", _PASSWORD.sub(lambda found: found[1] or found[2], text))


def without_secrets(location: str) -> str:
    """The path or URL to store."""
    whole = location.replace(" ", "%20")
    return location if (public := scrubbed(whole)) == whole else public


def withhold_secrets(value: Any) -> Any:
    """Takes them off each URL, also within lists and mappings, and remembers them for `with_secrets`."""
    if isinstance(value, Mapping):
        return {key: withhold_secrets(part) for key, part in value.items()}
    if isinstance(value, list):
        return [withhold_secrets(part) for part in value]
    if not isinstance(value, str) or (public := without_secrets(value)) == value:
        return value
    whole = value.replace(" ", "%20")
    _withheld[:] = [whole, *(url for url in _withheld if url != whole)]
    return public


def with_secrets(url: str) -> str:
    """A file's URL, with the password and the query that were given for its folder."""
    for whole in _signed_urls():
        address, mark, query = whole.partition("?")
        address = address.removesuffix("/manifest.json").rstrip("/")
        if f"{url}/".startswith(f"{(folder := scrubbed(address))}/"):
            return address + url.removeprefix(folder) + mark + query
    return url


def secrets_environment() -> dict[str, str]:
    """The variables that hand the secrets on to a process that is started anew, and not forked."""
    return {VARIABLE: " ".join(urls)} if (urls := _signed_urls()) else {}


def _signed_urls() -> list[str]:
    return [*_withheld, *os.environ.get(VARIABLE, "").split()]
