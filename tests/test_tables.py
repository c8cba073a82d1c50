"""CSV, TSV and Parquet, as people and spreadsheets save them."""

import csv
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.data.formats.csv_numbers import parse_number
from hvdtrain.errors import InputError
from tests.reading import open_data, read_all

CLEAN = "a,b,y\n1.5,-2,10\n1234.25,0.001,20\n3,4,30\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr, no last line end": CLEAN.replace("\n", "\r").strip().encode(),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "quoted commas": b'"a","b","y"\n"1.5","-2","10"\n"1,234.25","1E-03","20"\n"3","4","30"\n',
    "decimal commas": b"a;b;y\n1,5;-2;10\n1.234,25;0,001;20\n3;4;30\n",
    "sep line": b"sep=;\n" + CLEAN.replace(",", ";").encode(),
    "title and empty rows": "Maß,,\n,,\na,b,y\n1.5,-2,10\n\n,,\n1234.25,0.001,20\n3,4,30\n\n".encode(
        "cp1252"
    ),
    "spaces and trailing commas": b"a , b , y,\n 1.5 , -2 , 10,\n1234.25, 0.1%, 20,\n3, 4, 30,\n",
    "capitals": CLEAN.upper().encode(),
    "pandas index": b",a,b,y\n0,1.5,-2,10\n1,1234.25,0.001,20\n2,3,4,30\n",
    "savetxt": b"# made today\n# a b y\n1.5  -2 10\n1.23425D+03 0.001 20\n3 4 30\n",
    "concatenated": b"a,b,y\n1.5,-2,10\na,b,y\n1234.25,0.001,20\n3,4,30\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_saved_table_gives_the_values_of_the_clean_one(tmp_path, name):
    (tmp_path / "t.csv").write_bytes(VARIANTS[name])
    found = read_all(tmp_path)
    assert found["x"].tolist() == [[1.5, -2], [1234.25, 0.001], [3, 4]] and found["y"].tolist() == [
        10,
        20,
        30,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\n" + CLEAN.replace("0.001", ""), 'line 5: column "b" is empty'),
        (CLEAN.replace("0.001", "n/a"), 'line 3: column "b" holds "n/a", which is not a number'),
        (CLEAN.replace("0.001", "NaN"), 'line 3: column "b" holds "NaN"'),
        (CLEAN + "5,6\n", "line 5 has 2 cells"),
        (CLEAN + "5,6,7,8\n", "line 5 has 4 cells"),
        (CLEAN + '5,6,"7\n', "never closed"),
        ("a;b;y\n1.234;2;3\n", "decimal mark or a thousands mark"),
        ("a;b;y\n1,5;2,5;3\n1.5;2;3\n", 'line 3: column "a" holds "1.5", but'),
        ("1,2,3\n4,5,6\n", "no line of column names"),
        ("a,a,y\n1,2,3\n", 'two columns named "a"'),
        ("a,b,yy\n1,2,3\n", 'no column "y"'),
        ("a,b,y\n", "no samples"),
    ],
)
def test_a_bad_table_is_reported_with_its_place(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_data(tmp_path, y="y")


def test_a_summary_row_is_not_taken_for_a_sample(tmp_path):
    (tmp_path / "t.csv").write_text("name,a,y\nfirst,1,2\nTotal,1,2\n")
    with pytest.raises(InputError, match=r"line 3.*summary row"):
        open_data(tmp_path, x="a")


def test_a_long_table_with_line_breaks_in_cells_and_class_names(tmp_path):
    with (tmp_path / "t.csv").open("w", newline="") as file:
        rows = (
            [f'two\nlines, 5" ({number})', number, ("dog", "cat")[number % 2]] for number in range(30_000)
        )
        csv.writer(file).writerows([["note", "a", "y"], *rows])
    found = read_all(tmp_path, x=["a"])
    assert found["x"][:, 0].tolist() == list(range(30_000)) and found["y"][:3].tolist() == [1, 0, 1]
    with (tmp_path / "t.csv").open("a") as file:
        file.write("last,oops,cat\n")
    with pytest.raises(InputError, match="line 60002"):
        open_data(tmp_path, x=["a"])


def test_columns_are_matched_by_name_across_files_and_formats(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,y\n1,2,3\n")
    (tmp_path / "2.csv").write_text("y,b,a\n3,2,1\n")
    pq.write_table(
        pa.table({"b": [2], "a": [1.0], "y": [3], "__index_level_0__": [9]}), tmp_path / "3.parquet"
    )
    assert read_all(tmp_path)["x"].tolist() == [[1, 2]] * 3
    (tmp_path / "4.csv").write_text("a,c,y\n1,2,3\n")
    with pytest.raises(InputError, match=r'4.csv .* differ in the column "b"'):
        open_data(tmp_path)


def test_parquet_lists_classes_and_empty_cells(tmp_path):
    vectors, path = np.arange(300, dtype="f4").reshape(100, 3), tmp_path / "t.parquet"
    columns = {
        "v": list(vectors),
        "gap": [None if row == 57 else 1 for row in range(100)],
        "y": pa.array(["b", "a"] * 50).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), path, row_group_size=30)
    found = read_all(path, x="v")
    np.testing.assert_array_equal(found["x"], vectors, strict=True)
    assert found["y"].tolist() == [1, 0] * 50
    with pytest.raises(InputError, match='column "gap" is empty in row 57'):
        open_data(path)


@given(
    st.floats(-1e12, 1e12), st.sampled_from([(".", ","), (",", "."), (",", "\xa0"), (".", "'"), (".", "")])
)
def test_numbers_in_any_locale(value, marks):
    text = f"{value:,.4f}".translate(str.maketrans({".": marks[0], ",": marks[1]}))
    assert parse_number(text, marks[0]) == float(f"{value:.4f}")
