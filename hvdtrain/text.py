"""Turning bytes into text."""

import charset_normalizer

# Latin-1 is for the five bytes that Windows-1252 leaves undefined.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def encoding_of(content: bytes) -> str:
    """The name of the text's codec. Any bytes are text in one of them."""
    # How plausible a text looks misleads on short ones, so only what decodes without error is left to count.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=100, preemptive_behaviour=False
    )
    return matches[0].encoding


def decode_text(content: bytes) -> str:
    """Text in UTF-8, UTF-16, UTF-32 or Windows-1252, without its byte order mark or a DOS end mark."""
    return content.decode(encoding_of(content)).removeprefix("\ufeff").rstrip("\x1a")
