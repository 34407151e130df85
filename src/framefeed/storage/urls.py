"""Telling URLs from paths, and showing them without their secrets."""

import re

WEB_SCHEMES = ("http", "https")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_QUERY = re.compile(r"\?[\w.-]+=.*", re.DOTALL)
_WEB_QUERY = re.compile("[?#].*", re.DOTALL)


def scheme_of(location: str) -> str | None:
    """In lower case, or None for a path."""
    found = _URL.fullmatch(location)
    return found[1].lower() if found else None


def has_query(location: str) -> bool:
    return bool(_QUERY.search(location))


def shown(location: str) -> str:
    """Without a user name, password and query, even where the URL is malformed.

    A path or an object's key may hold "?" and "#", so only "?name=" begins a query outside HTTP.
    """
    query = _WEB_QUERY if re.search(r"(?i)\bhttps?:/", location) else _QUERY
    return re.sub("(://?)[^/]*@", r"\1", query.sub("", location))
