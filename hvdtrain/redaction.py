"""Keeps passwords, tokens and keys out of what we write.

A secret is told by its name, as in `--db-password X`, or by its shape, as in `Bearer X`. One that is known
from the environment, the command line or a config is also found where it stands alone, as in an error.
"""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "(secret)"

_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credential|authorization|cookie|webhook|connection_string)s?\d*(_|$)"
    r"|(api|access|private|account|license|secret|subscription)_?keys?\d*(_|$)"
    r"|((^|_|access|api|auth|session)token|(^|_)(auth|pass|pwd|jwt|bearer))_?\d*$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)(pad|padding|mask|oov|unk|unknown|bos|eos|sep|cls|class|start|end|stop|special|blank|per)_token$"
    r"|(^|_)(low|high|band|first|second|single|multi|forward|backward|per)_pass$"
    r"|_(env|file|path|dir|name|type|mode|column|size|length)$"  # These tell about a secret, and hold none.
    r"|^data_[xy]_|^(old)?pwd$"
)
# `label_key` names a column and `signature` a function, so under such names the value decides.
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|signature|sig|sas)$")
_LOOKS_RANDOM = re.compile(r"(?=.*[A-Za-z]\d+[A-Za-z]+\d)[\w+/=%.:-]{16,}")
_PATH = re.compile(r"(~|\.\.?)?/[^\s:?]*|[\w./-]+\.(json|ya?ml|toml|ini|txt|pem|key|crt)")
_BASE64_KEY = re.compile(r"(?=.*\d)(?=(.*?[A-Z]){6})[A-Za-z0-9+/]{20,}=*")  # It may start like a path.
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,13}|[A-Z]{1,13}")
_NUMBER = re.compile(r"[-+]?[\d.]{1,11}(e[-+]?\d+)?")
_SHORTEST_SOUGHT = 6  # A shorter value would be found in many an innocent text.

# A password may hold an @, a ? or a slash that nobody escaped. A colon before digits starts a port.
_LOGIN = re.compile(r"://((?:[^\s/:'\"\[]*+:(?!\d+[/?])[^\s@'\"]{0,200}+(?=@))?[^\s/'\"?]*)@")
_SCHEMES_WITH_BARE_NAMES = ("abfs", "abfss", "wasb", "wasbs", "az", "ssh", "sftp", "ftp", "smb", "hdfs")
_QUERY = re.compile(r"\?([\w.%-]+=(?:\(secret\)|[^\s'\"<>#()])*(?<![.,:;]))")
_SIGNATURE = re.compile(r"(^|-)(sig|signature|key|hmac)$", re.IGNORECASE)
# These change along with a signature, as S3, Google, CloudFront and Azure write them.
_PART_OF_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|expires?|googleaccessid|policy|key-pair-id|s[vsrtepi]|s(pr|rt|ip|dd|k\w+)",
    re.IGNORECASE,
)
_SHAPES = re.compile(
    r"""
      \b(?:Bearer|bearer|Basic)\ +(?P<scheme>(?![a-z]+\b(?![\w~+/=-]))[\w.~+/=-]{8,}(?<!\.))
    | (?<![\w-])(?:-u|--user)[\ =](?P<user>[^\s:]+:\S+)
    | (?:hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot
        |webhook\.office\.com/|\b(?:slack|discord|tgram|msteams|pover|pbul|gotifys?)://)(?P<hook>[^\s'",}\]]+)
    | (?<![A-Za-z0-9])(?P<token>
          (?:gh[pousr]_|hf_|npm_|[sr]k_live_)[A-Za-z0-9]{24,}
        | (?:github_pat_|glpat-|xox[abeprs]-|pypi-AgE|AIza|ya29\.)[\w-]{20,}
        | sk-(?=[\w-]{0,40}[A-Z])[\w-]{24,}
        | A[KS]IA[A-Z0-9]{16}\b
        | (?<!-)eyJ[\w-]{8,}+\.eyJ[\w-]{8,}\.[\w-]*
        | -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----(?s:.*?)(?:-----END\ [A-Z\ ]*PRIVATE\ KEY-----|\Z))
    """,
    re.VERBOSE,
)
# A name after a slash is part of a path, and a colon without a space starts the name of a function.
_LABEL = re.compile(r"(?<![\w./-])(?:(--[\w.-]++) +(?!-)|([\w.-]++)(?:=| = |: +|['\"]\]? *[:=] *))")
_QUOTED = re.compile(r"""b?(?:"((?:[^"\\\n]|\\.)*)"|'((?:[^'\\\n]|\\.)*)')""")
_WORD = re.compile(r"(\[[^\]\n]*\]|\{[^}\n]*\}|(?:\(secret\)|[^\s'\",;)}\]])+)")
_REST_OF_ENTRY = re.compile(r"(\[[^\]\n]*\]|\{[^}\n]*\}|[^\n'\",}]+)")
_REST_OF_HEADER = re.compile(r"([^\n'\"}\]]+)")
_PROSE = re.compile(r"([A-Z]?[a-z]+,? ){2}|[A-Z]?[a-z]+ [a-z]+\.")
_HEADER = re.compile(r"((proxy-)?authorization|(set-)?cookie)", re.IGNORECASE)

_remembered: set[str] = set()


def _words_of(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Returns whether a key, an option or a header names a secret.

    Examples are `apiKey`, `--db-password` and `X-Auth-Token`.
    """
    words = _words_of(name)
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def _is_path(text: str) -> bool:
    return bool(_PATH.fullmatch(text)) and not _BASE64_KEY.fullmatch(text)


def _is_secret(name: str, text: str) -> bool:
    """Returns whether the text under this name is a secret.

    A password may be any text. Under other names, a path, a number or `<mask>` is a setting.
    """
    if not is_secret_name(name):
        is_doubtful = bool(_LOOKS_RANDOM.fullmatch(text) and _DOUBTFUL_NAME.search(_words_of(name)))
        return is_doubtful and not _is_path(text)
    if re.search(r"pass(word|wd|phrase)$", _words_of(name)):
        return bool(text)
    is_setting = _is_path(text) or _NUMBER.fullmatch(text) or re.fullmatch(r"<\S*>|\[[A-Z]+\]", text)
    return bool(text) and not is_setting


def _is_worth_seeking(secret: str) -> bool:
    is_common = _PLAIN_WORD.fullmatch(secret) or _NUMBER.fullmatch(secret) or _is_path(secret)
    is_stand_in = secret.startswith(("$", "<python>")) or HIDDEN in secret or secret in HIDDEN
    return len(secret) >= _SHORTEST_SOUGHT and not (is_common or is_stand_in)


def _name_of_item(before: Any, item: Any, name_of_list: str) -> str:
    """Returns the name by which an item of a list is judged.

    An option names the word after it, and so does the first item of a header's pair.
    """
    if not (isinstance(before, str) and isinstance(item, str)) or item.startswith("--"):
        return name_of_list
    if before in ("-u", "--user") and ":" in item:
        return "password"
    is_option = re.fullmatch(r"-[\w.-]+", before)
    may_be_header = "header" in name_of_list.lower() or re.fullmatch(r"(?i)(x-[\w-]+|authorization)", before)
    is_header = may_be_header and re.fullmatch(r"[\w-]+", before)
    return before if (is_option or is_header) and _is_secret(before, item) else name_of_list


class _Hider:
    """Hides the `known` secrets and those that it can tell, and notes the latter in `found`."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known = sorted(filter(None, known), key=len, reverse=True)
        self.found: set[str] = set()

    def _hide(self, secret: str) -> str:
        self.found |= {secret, re.sub(r"^(?i:bearer|basic|token) +", "", secret)}
        return HIDDEN

    def _login(self, match: re.Match[str]) -> str:
        name, colon, password = match[1].partition(":")
        if not match[1] or (not colon and match.string.endswith(_SCHEMES_WITH_BARE_NAMES, 0, match.start())):
            return match[0]
        if colon or _LOOKS_RANDOM.fullmatch(name):
            self._hide(password or name)
        return f"://{HIDDEN}@"

    def _query(self, match: re.Match[str]) -> str:
        """Returns a URL's query without its secrets.

        All that belongs to a signature becomes one mark, so that a renewed URL gives the same text.
        """
        entries = [entry.partition("=") for entry in match[1].split("&")]
        secret = {name for name, _, _ in entries if is_secret_name(name) or _SIGNATURE.search(name)}
        if not secret:
            return match[0]
        self.found.update(value for name, _, value in entries if name in secret)
        left_out = secret | {HIDDEN} | {name for name, _, _ in entries if _PART_OF_SIGNING.fullmatch(name)}
        return "?" + "&".join([*("".join(entry) for entry in entries if entry[0] not in left_out), HIDDEN])

    def _shape(self, match: re.Match[str]) -> str:
        assert match.lastgroup is not None
        secret = match[match.lastgroup]
        if match.lastgroup == "scheme" and _PLAIN_WORD.fullmatch(secret):
            return match[0]
        return match[0].removesuffix(secret) + self._hide(secret)

    def _labelled(self, text: str) -> str:
        """Hides what follows a secret name, as in `token=X`, `--token X` or `{"token": "X"}`."""
        pieces, done = [], 0
        for label in _LABEL.finditer(text):
            name, start = label[1] or label[2], label.end()
            if start <= done or not (is_secret_name(name) or _DOUBTFUL_NAME.search(_words_of(name))):
                continue
            has_colon = label[0].rstrip().endswith(":")
            if has_colon and _HEADER.fullmatch(name):
                bare = _REST_OF_HEADER
            elif has_colon and text.rfind("{", 0, start) > text.rfind("}", 0, start):
                bare = _REST_OF_ENTRY
            elif has_colon and _PROSE.match(text, start):
                continue
            else:
                bare = _WORD
            value = _QUOTED.match(text, start) or bare.match(text, start)
            if value and value.lastindex and _is_secret(name, value[value.lastindex]):
                pieces += [text[done : value.start(value.lastindex)], self._hide(value[value.lastindex])]
                done = value.end(value.lastindex)
        return "".join(pieces) + text[done:]

    def text(self, text: str) -> str:
        """Returns the text without secrets.

        One round can lay open what another hides, so the rounds go on until nothing changes.
        """
        for _ in range(8):
            before = text
            for secret in filter(text.__contains__, self._known):
                text = HIDDEN.join(piece.replace(secret, HIDDEN) for piece in text.split(HIDDEN))
            text = _QUERY.sub(self._query, _LOGIN.sub(self._login, text))
            text = self._labelled(_SHAPES.sub(self._shape, text))
            if text == before:
                break
        return text

    def _string(self, text: str, name: str) -> str:
        if _is_secret(name, text):
            return self._hide(text)
        if _is_path(text):
            return text
        assignment = re.fullmatch(r"([\w.-]+)=(.+)", text, re.DOTALL)  # Its value may hold spaces.
        if assignment and _is_secret(*assignment.groups()):
            return f"{assignment[1]}={self._hide(assignment[2])}"
        return self.text(text)

    def _items(self, items: Sequence[Any], name: str) -> list[Any]:
        pairs = itertools.pairwise([None, *items])
        return [self.value(item, _name_of_item(before, item, name)) for before, item in pairs]

    def _entries(self, entries: Mapping[Any, Any], name: str) -> dict[Any, Any]:
        # Here the keys name a model's inputs or outputs, and one of those may well be called "token".
        are_parts = name in ("x", "y") or (name in ("loss", "metrics") and not entries.get("name"))
        hidden = {}
        for key, item in entries.items():
            own_name = "" if are_parts else str(key)
            if key == "value" and is_secret_name(str(entries.get("name"))) and len(entries) == 2:
                own_name = entries["name"]
            if is_secret_name(name) and not is_secret_name(own_name):
                item = _Hider(self._known).value(item, name)  # It may be a region, which is not to be sought.
            else:
                item = self.value(item, own_name)
            hidden[self._string(key, "") if isinstance(key, str) else key] = item
        return hidden

    def value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, str):
            return self._string(value, name)
        if isinstance(value, Mapping):
            return self._entries(value, name)
        if type(value) in (list, tuple):
            return type(value)(self._items(value, name))
        if type(value) is int and _is_secret(name, "0"):  # YAML takes a password of digits for a number.
            return self._hide(str(value))
        return value


def secrets_in(value: Any, name: str = "") -> list[str]:
    """Returns those secrets of nested lists and dicts which are worth seeking in other texts."""
    hider = _Hider()
    hider.value(value, name)
    sought = set(filter(_is_worth_seeking, hider.found))
    in_urls = {quote(secret, safe="", errors="replace") for secret in sought} | set(map(unquote, sought))
    return sorted(sought | set(filter(_is_worth_seeking, in_urls)))


def remember_secrets(value: Any, name: str = "") -> None:
    """Adds the secrets of some settings to `known_secrets`, since any later error may quote one."""
    _remembered.update(secrets_in(value, name))


@lru_cache(1)
def _secrets_of_process(environment: tuple[tuple[str, str], ...], command: tuple[str, ...]) -> list[str]:
    return secrets_in([dict(environment), command])


def known_secrets() -> list[str]:
    """Returns the secrets of this process's environment, command line and configs, the longest first."""
    found = _remembered.union(_secrets_of_process(tuple(os.environ.items()), tuple(sys.orig_argv)))
    return sorted(found, key=lambda secret: (-len(secret), secret))


def without_secrets(text: str, secrets: list[str] | None = None) -> str:
    """Returns the text with its secrets hidden.

    A caller with many texts passes `known_secrets()`, so that they are looked up once.
    """
    return _Hider(known_secrets() if secrets is None else secrets).text(text)


def redacted(value: Any, name: str = "", secrets: list[str] | None = None) -> Any:
    """Returns a copy of nested lists and dicts without their secrets. `name` is the key of `value`."""
    return _Hider(known_secrets() if secrets is None else secrets).value(value, name)
