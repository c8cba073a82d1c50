"""Keeps passwords, tokens and keys out of what we write."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "(secret)"

_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|secret|credential|authorization|cookie|webhook"
    r"|(api|access|private|account|license)_?key|(^|_)(token|auth|pass|pwd|signature)$"
)
# A vocabulary has tokens too, and the shell keeps its folder in PWD.
_HARMLESS_NAME = re.compile(r"(^|_)(pad|mask|oov|unk|bos|eos|sep|cls|start|end|stop)_token$|^(old)?pwd$")
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
_SHORTEST_SOUGHT = 6  # A shorter value would be found in many an innocent text.


def is_secret_name(name: str) -> bool:
    """Takes a key, an option or a header, such as `apiKey`, `--db-password` or `X-Auth-Token`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _secret_arguments() -> Iterator[str]:
    for before, word in zip(["", *sys.orig_argv], sys.orig_argv, strict=False):
        name, _, value = word.partition("=")
        if value and is_secret_name(name):
            yield value
        elif before.startswith("-") and "=" not in before and is_secret_name(before):
            yield word


def known_secrets() -> list[str]:
    """Returns the secrets of this process's environment and command line, the longest first."""
    found = {value for name, value in os.environ.items() if is_secret_name(name)} | set(_secret_arguments())
    return sorted((value for value in found if len(value) >= _SHORTEST_SOUGHT), key=len, reverse=True)


def without_secrets(text: str, secrets: list[str] | None = None) -> str:
    """A caller with many texts passes `known_secrets()`, so that they are looked up once."""
    for secret in known_secrets() if secrets is None else secrets:
        text = text.replace(secret, HIDDEN)
    return _PASSWORD_IN_URL.sub(HIDDEN, text)


def redacted(value: Any, name: str = "", secrets: list[str] | None = None) -> Any:
    """Returns a copy of nested lists and dicts without their secrets. `name` is the key of `value`."""
    secrets = known_secrets() if secrets is None else secrets
    if isinstance(value, str):
        return HIDDEN if value and is_secret_name(name) else without_secrets(value, secrets)
    if isinstance(value, Mapping):
        return {
            key: redacted(item, name if is_secret_name(name) else str(key), secrets)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(redacted(item, name, secrets) for item in value)
    return value
