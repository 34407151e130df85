"""Telling URLs from paths, sorting them, and showing them without their secrets."""

import os
import re
from typing import Any

WEB_SCHEMES = ("http", "https")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_QUERY = re.compile(r"\?[\w.-]+=.*", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEB_QUERY = re.compile("[?#].*", re.DOTALL)


def scheme_of(location: str) -> str | None:
    """In lower case, or None for a path."""
    found = _URL.fullmatch(location)
    return found[1].lower() if found else None


def is_hub_id(location: str) -> bool:
    """Whether it has the form owner/name. A relative path with one slash has that form too."""
    return bool(_HUB_ID.fullmatch(location))


def suffix_of(location: str) -> str:
    """The suffix of a path, or of a URL's path, in lower case and with its dot."""
    if scheme_of(location):
        location = shown(location).partition("://")[2].partition("/")[2]
    return os.path.splitext(location)[1].lower()


def has_query(location: str) -> bool:
    return bool(_QUERY.search(location))


def shown(location: str) -> str:
    """Without a user name, password and query, even where the URL is malformed.

    A path or an object's key may hold "?" and "#", so only "?name=" begins a query outside HTTP.
    """
    query = _WEB_QUERY if re.search(r"(?i)\bhttps?:/", location) else _QUERY
    return re.sub("(://?)[^/]*@", r"\1", query.sub("", location))


def by_numbers(name: str) -> list[Any]:
    """The key that sorts "demo_2" before "demo_10"."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [[int(part) if n % 2 else part for n, part in enumerate(parts)], name]
