"""Bytes to text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.text import decode_text

WORDS = ["a", "é", "ß", "€", "°", "½", "“Maß”", "año", "Größe", "\xa0", "BMÜ", "OTTO Müller"]
FORMS = ["{}", "a: {}\n", "{};y\r\n1,5;2\r\n", "x,y\n" + "1.5,cat\n" * 300 + "2,{}\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_a_text_with_one_accented_letter_is_decoded_however_short(encoding):
    for text in (form.format(word) for form in FORMS for word in WORDS):
        assert decode_text(text.encode(encoding)) == text
        assert decode_text(f"{text}\x1a".encode(encoding)) == text


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufeff\x1a")))
def test_any_unicode_text_comes_back(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-32"):
        assert decode_text(text.encode(encoding)) == text
    assert decode_text(f"a{text}".encode("utf-16")) == f"a{text}"


def test_a_byte_that_windows_leaves_undefined_does_no_harm_to_the_rest():
    assert decode_text(b"caf\xe9 \x81").startswith("café ")


@given(st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"+/v8"]), st.binary())
def test_no_bytes_raise_an_error(mark, content):
    assert len(decode_text(mark + content)) <= len(mark + content)
