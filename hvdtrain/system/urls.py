"""Telling a URL, such as s3://bucket/data, from a path."""

import re

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+-]+(://|::)")


def is_url(place: object) -> bool:
    return isinstance(place, str) and _SCHEME.match(place) is not None
