"""Keeps a URL's password and signature out of everything that is stored or printed.

They go into an environment variable, which worker processes inherit and a user may also set.
"""

import os
import re

VARIABLE = "CONCEPTRY_SIGNED_URLS"  # whole URLs, with spaces between them
# A name alone before the @ is a token in HTTP, and in other schemes a user or a container.
_PASSWORD = re.compile(r"(https?://)[^/\s]*@|(\w://)[^/\s:]*:(?!\d+/)[^\s?]*@", re.IGNORECASE)
_QUERY = re.compile(r"(\w://[^\s?]*)\?\S*")


def scrubbed(text: str) -> str:
    """Any text, without the secrets of the URLs in it."""
    return _QUERY.sub(r"\1", _PASSWORD.sub(lambda found: found[1] or found[2], text))


def without_secrets(location: str) -> str:
    """The location to store. `with_secrets` gives the whole one back."""
    whole = location.replace(" ", "%20")
    if "://" not in location or (public := scrubbed(whole)) == whole:
        return location
    others = [url for url in os.environ.get(VARIABLE, "").split() if url != whole]
    os.environ[VARIABLE] = " ".join([whole, *others])
    return public


def with_secrets(url: str) -> str:
    """A file's URL, with the password and the query that were given for its folder."""
    for whole in os.environ.get(VARIABLE, "").split():
        address, mark, query = whole.partition("?")
        address = address.removesuffix("/manifest.json").rstrip("/")
        if f"{url}/".startswith(f"{(folder := scrubbed(address))}/"):
            return address + url.removeprefix(folder) + mark + query
    return url
