"""Bytes to text, in configs and in tables."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.text import decode_settings
from tests.helpers.reading import open_data

PORTS = {
    "cp1252": ["Malmö", "Köln", "São Paulo", "Orléans"],
    "cp1251": ["Мурманск", "Владивосток", "Сочи", "Архангельск"],
    "cp1250": ["Gdańsk", "Łódź", "Świnoujście", "Kołobrzeg"],
    "shift_jis": ["東京", "大阪", "横浜", "はい"],
    **{encoding: ["Köln", "Сочи", "東京"] for encoding in ("utf-8", "utf-16", "utf-16-be", "utf-32")},
}
WORDS = ["a", "é", "ß", "€", "°", "½", "“Maß”", "año", "Größe", "\xa0", "BMÜ", "OTTO Müller", "Tromsø"]
FILE = Path("config.yaml")


def write_table(path, words, rows, encoding):
    lines = (f"{row * 0.37:.2f},{words[row % len(words)]},{row % 7}\r\n" for row in range(rows))
    path.write_bytes(("length,port,y\r\n" + "".join(lines)).encode(encoding))
    return path


def ports_in(path, **config):
    dataset = open_data(path, categorical=["port"], **config)
    return dataset.gather(np.arange(len(dataset)))["words.port"].tolist()


@pytest.mark.filterwarnings("ignore:.*it is read as")
@pytest.mark.parametrize("rows", [4, 30_000])
@pytest.mark.parametrize("encoding", PORTS)
def test_a_table_gives_its_text_short_or_long(tmp_path, encoding, rows):
    words = PORTS[encoding]
    found = ports_in(write_table(tmp_path / "a.csv", words, rows, encoding))
    assert found == [words[row % len(words)] for row in range(rows)]


def test_the_encoding_that_was_found_is_shown_with_a_word_in_it(tmp_path):
    path = write_table(tmp_path / "a.csv", PORTS["cp1251"], 8, "cp1251")
    with pytest.warns(UserWarning, match='read as cp1251, which gives "Мурманск"'):
        assert "(CSV in cp1251)" in open_data(path, categorical=["port"]).summary


def test_text_that_first_comes_late_in_a_file_counts(tmp_path):
    words = ["plain"] * 40_000 + PORTS["cp1251"]
    with pytest.warns(UserWarning, match="cp1251"):
        assert ports_in(write_table(tmp_path / "a.csv", words, len(words), "cp1251")) == words


def test_a_close_call_is_refused_where_the_text_is_used_and_the_key_settles_it(tmp_path):
    path = write_table(tmp_path / "a.csv", ["Armenië", "Tunesië"], 4, "cp1252")
    with pytest.raises(InputError, match=r'does not show its encoding.*"Armenië" in cp1252.*csv.encoding'):
        ports_in(path)
    with warnings.catch_warnings(action="error"):
        assert ports_in(path, csv={"encoding": "cp1252"})[:2] == ["Armenië", "Tunesië"]
        assert len(open_data(path, x="length")) == 4


def test_a_line_in_another_encoding_is_named(tmp_path):
    path = write_table(tmp_path / "a.csv", ["Köln", "München", "Zürich", "Сочи"], 8, "utf-8")
    path.write_bytes(path.read_bytes() + "1,café,2\r\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"a.csv, line 10 is not utf-8 text"):
        ports_in(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_a_config_with_one_accented_letter_is_never_misread_in_silence(encoding):
    for text in (f"run_dir: {word}\n" for word in WORDS):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                found = decode_settings(f"{text}\x1a".encode(encoding), FILE)
            except InputError as error:
                assert encoding == "cp1252" and "Save the file as UTF-8" in str(error)
                continue
        assert found == text or (encoding == "cp1252" and "it is read as" in str(caught[0].message))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("word", WORDS)
def test_a_comment_in_a_config_may_be_in_any_encoding(word):
    assert decode_settings(f"seed: 1 # {word} x\n".encode("cp1252"), FILE).startswith("seed: 1 #")


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")))
def test_any_unicode_text_comes_back(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert decode_settings(f"key: {text}".encode(encoding), FILE) == f"key: {text}"


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"+/v8"]), st.binary())
def test_any_bytes_give_text_or_a_message(mark, content):
    try:
        assert len(decode_settings(mark + content, FILE)) <= len(mark + content)
    except InputError as error:
        assert str(error).startswith("config.yaml")
