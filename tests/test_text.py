"""Bytes to text."""

import pytest

from hvdtrain.system.text import decode_text

WORDS = ["a", "é", "ß", "€", "°", "½", "“Maß”", "año", "Größe", "\xa0"]
FORMS = ["{}", "a: {}\n", "{};y\r\n1,5;2\r\n", "x,y\n" + "1.5,cat\n" * 300 + "2,{}\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_a_text_with_one_accented_letter_is_decoded_however_short(encoding):
    for text in (form.format(word) for form in FORMS for word in WORDS):
        assert decode_text(text.encode(encoding)) == text
        assert decode_text(f"{text}\x1a".encode(encoding)) == text


def test_other_scripts_no_bytes_and_binary_data():
    for text in ("", "猫", "name: кошка\n", "😀"):
        assert decode_text(text.encode()) == decode_text(text.encode("utf-16")) == text
    with pytest.raises(ValueError, match="binary"):
        decode_text(bytes(range(8)) * 9)
