"""Words and missing values in text tables, beside pandas."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.formats.csv import column_values
from hvdtrain.formats.source import TEXT, Field
from tests.helpers.reading import new_folder, open_data, read_all

PASSENGERS = """Survived,Class,Name,Age,Ticket,Port
0,3,"Braun, Mr. Otto",22.5,007,S
1,1,"Côté, Mrs. Anne (""Annie"")",,PC 17599,C
NA,3,,N/A,1.50,
1,2,"two
lines",?,113803,NA
"""
WORDS = {"y": "survived", "categorical": ["class", "ticket", "port"], "text": "name"}


def table(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / "t.csv"


def saved(delimiter=",", **options):
    rows = csv.reader(io.StringIO(PASSENGERS))
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


FORMS = {
    "plain": PASSENGERS,
    "crlf": PASSENGERS.replace("\n", "\r\n"),
    "cp1252": PASSENGERS.encode("cp1252"),
    "utf-16 tabs": saved("\t").encode("utf-16"),
    "all quoted": saved("|", quoting=csv.QUOTE_ALL),
    "decimal commas": saved(";").replace("22.5", "22,5"),
    "title and blank rows": "Passengers,,,,,\n" + PASSENGERS.replace("S\n1", "S\n,,,,,\n\n1"),
    "spaces": saved(";").replace(";", "; "),
    "header again": PASSENGERS + PASSENGERS.splitlines()[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_words_and_gaps_however_the_table_was_saved(tmp_path, form):
    found = read_all(table(tmp_path, FORMS[form]), missing="mean", **WORDS)
    np.testing.assert_array_equal(found.pop("x"), [[22.5], [np.nan], [np.nan], [np.nan]])
    np.testing.assert_array_equal(found.pop("y"), [0, 1, np.nan, 1])
    assert {key: values.tolist() for key, values in found.items()} == {
        "words.class": ["3", "1", "3", "2"],
        "words.ticket": ["007", "PC 17599", "1.50", "113803"],
        "words.port": ["S", "C", None, None],
        "words.name": ["Braun, Mr. Otto", 'Côté, Mrs. Anne ("Annie")', "", "two\nlines"],
    }


def test_such_a_table_is_converted_by_arrow(tmp_path, monkeypatch):
    monkeypatch.delattr(column_values, "_values_by_cell")
    dataset = open_data(table(tmp_path, PASSENGERS), missing="drop", **WORDS)
    assert dataset.fields["words.name"] == Field((), TEXT) and dataset.sample_bytes > 4 * 64


@pytest.mark.parametrize(
    ("text", "config", "message"),
    [
        ("a,y\n1,0\n,1\n", {}, 'line 3: column "a" is empty.*data.missing'),
        ("a,y\n1,0\nNA,1\n", {}, 'line 3: column "a" holds "NA".*data.missing'),
        ("a,y\n1,cat\n2,\n", {}, "line 3.*no class.*data.missing"),
        ("a,y\nS,0\n", {"missing": 0}, "line 2.*data.categorical or data.text"),
        ("a,y\n1,0\ninf,0\n", {"missing": 0}, 'line 3: column "a" holds "inf"'),
        ("a,y\nS,0\n,1\n", {"categorical": "a"}, 'line 3: column "a" is empty.*data.missing'),
        ("a,y\nS,0\n", {"categorical": "b"}, 'no column "b"'),
        ("a,y\n1,b\n", {"y": "y", "text": "y"}, "only a single target can be categorical"),
        ('y,a\n1,ok\n0,"so\n1,it "is" good\n', {"text": "a"}, "line 3: a quote opens a cell"),
    ],
)
def test_a_refusal_names_the_line_and_the_setting(tmp_path, text, config, message):
    with pytest.raises(InputError, match=message):
        open_data(table(tmp_path, text), **config)


def test_targets_with_gaps(tmp_path):
    assert read_all(table(tmp_path, "a,y\n1,b\n2,NA\n3,a\n4,\n"), missing="mask")["y"].tolist() == [
        1,
        -1,
        0,
        -1,
    ]
    late = read_all(table(tmp_path, "a,y\n" + "1,NA\n" * 6000 + "2,0.5\n"), missing="drop")["y"]
    assert np.isnan(late[:-1]).all() and late[-1] == 0.5
    listed = read_all(table(tmp_path, "a,y\n1,?\n2,!\n3,\n"), missing="drop", classes=["!", "?"])
    assert listed["y"].tolist() == [1, 0, -1]


@pytest.mark.parametrize("y", ["y", None])
def test_a_categorical_target_holds_class_names_and_is_no_input(tmp_path, y):
    dataset = open_data(table(tmp_path, "a,y\n1,10\n2,007\n"), y=y, categorical="y")
    assert dataset.origin.schema.classes == ["007", "10"] and list(dataset.fields) == ["x", "y"]


def test_a_marker_is_a_category_without_data_missing(tmp_path):
    with pytest.warns(UserWarning, match='"NA" in column "land" is read as a category'):
        found = read_all(table(tmp_path, "land,y\nNA,1\nZA,2\n"), categorical="land")
    assert found["words.land"].tolist() == ["NA", "ZA"] and "x" not in found


def test_long_ids_with_a_gap_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"pass 2\*\*53"):
        read_all(table(tmp_path, f"a,y\n{2**60 + 1},1\n,2\n"), missing=0)


def test_rows_that_are_no_samples_are_left_out_of_a_table_of_words_alone(tmp_path):
    path = table(tmp_path, "Note,Y\nI give 5 of 10,a\n,\nNote,Y\nI give 1 of 10,b\n")
    assert read_all(path, text="note")["words.note"].tolist() == ["I give 5 of 10", "I give 1 of 10"]
    path = table(tmp_path, 'note\none two\n"three, four"\nfive six\n')
    assert read_all(path, text="note", targets=False)["words.note"][1] == "three, four"


@pytest.mark.parametrize("has_header", [True, False])
def test_a_tsv_of_sentences_keeps_its_stray_quotes_and_its_rows(tmp_path, has_header):
    sentences = ["plain, and; long enough to fill a chunk " * 8] * 1000
    sentences += ['"never closed', 'a "b', '"Good" film', 'ends"', '"whole"', 'a 5" disk'] * 50
    path = table(tmp_path, "y\tnote\n" * has_header + "".join(f"ham\t{line}\n" for line in sentences))
    expected = pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, header=0 if has_header else None)
    settings = {} if has_header else {"columns": ["y", "note"]}
    found = read_all(path, text="note", csv=settings)["words.note"]
    assert found.tolist() == expected.iloc[:, 1].str.strip().tolist()
    assert len(open_data(path, x="y", categorical="y", targets=False, csv=settings)) == len(sentences)


@pytest.mark.parametrize("delimiter", ",\t")
def test_long_reviews_with_line_breaks_are_those_of_pandas(tmp_path, delimiter):
    reviews = [f'"Good", he said.\n\nThen; {number} more "\nlines' * 9 for number in range(2000)]
    frame = pd.DataFrame({"review": reviews, "stars": np.arange(2000) % 5})
    frame.to_csv(tmp_path / "t.csv", sep=delimiter)
    found = read_all(tmp_path, y="stars", text="review")
    assert found["words.review"].tolist() == reviews and found["y"].tolist() == frame["stars"].tolist()


@given(
    st.lists(st.tuples(st.text('a1é ,;"\n#', max_size=8), st.sampled_from("ab")), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_any_text_that_pandas_writes_comes_back(tmp_path_factory, rows, delimiter):
    path = new_folder(tmp_path_factory) / "t.csv"
    pd.DataFrame(rows, columns=["note", "y"]).to_csv(path, sep=delimiter, index=False)
    assert read_all(path, text="note")["words.note"].tolist() == [note.strip() for note, _ in rows]
