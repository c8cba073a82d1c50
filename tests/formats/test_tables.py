"""CSV, TSV and Parquet, as people and spreadsheets save them."""

import base64
import csv
import gzip
import io
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.formats.csv.cells import rows_of
from hvdtrain.formats.csv.numbers import parse_number
from hvdtrain.formats.schema import Schema
from hvdtrain.runs.migrations.format_2_reading import Format2Rules
from tests.helpers.reading import AS_RELEASED, new_folder, open_data, read_all

CLEAN = "a,b,y\n1.5,-2,10\n1234.25,0.001,20\n3,4,30\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr, no last line end": CLEAN.replace("\n", "\r").strip().encode(),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "big-endian utf-16 without a mark": CLEAN.encode("utf-16-be"),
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
        ("1,2,3\n4,5,6\n", "no line of column names.*data.csv.columns"),
        ("1,2,cat\n4,5,dog\n", "Line 1 looks like data.*data.csv.columns"),
        ("a,b,y\n1,2,7\n1,2,cat\n", "not a number.*data.classes"),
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


@given(
    st.lists(st.lists(st.text('a1é ,;"\n', max_size=5), min_size=1, max_size=4), max_size=6),
    st.sampled_from(",;\t"),
)
def test_rows_of_any_width_and_their_lines_are_those_of_pythons_csv_module(rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    reader = csv.reader(io.StringIO(text.getvalue()), delimiter=delimiter, skipinitialspace=True)
    expected = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    found = [(row.line, row.cells) for row in rows_of(text.getvalue().encode(), delimiter)]
    assert found == [(line, cells) for line, cells in expected if any(cells)]


def test_a_table_without_a_header_is_read_with_the_names_given_or_refused(tmp_path):
    (tmp_path / "t.csv").write_text("1,2,cat\n4,5,dog\n7,8,cat\n")
    with pytest.raises(InputError, match=r"data\.csv\.columns"):
        open_data(tmp_path)
    with pytest.raises(InputError, match=r"line 1 .* looks like data"):
        open_data(tmp_path, y="cat")
    assert len(open_data(tmp_path, y="cat", csv={"header_line": 1})) == 2
    assert read_all(tmp_path, csv={"columns": ["a", "b", "y"]})["y"].tolist() == [0, 1, 0]


@pytest.mark.filterwarnings("ignore:.*it is read as")
def test_all_files_agree_on_a_name_whatever_their_encodings(tmp_path):
    text = "größe,note,y\n1,,café\n2,NOTE,thé\n"
    (tmp_path / "1.csv").write_bytes(text.encode())
    (tmp_path / "2.csv").write_bytes(text.encode("cp1252"))
    (tmp_path / "3.csv").write_bytes(text.encode("utf-16"))
    (tmp_path / "4.csv").write_bytes(text.replace("é", "e\u0301").encode())
    assert open_data(tmp_path, x="größe").origin.schema.classes == ["café", "thé"]
    assert read_all(tmp_path, x="größe")["y"].tolist() == [0, 1] * 4


@pytest.mark.parametrize("stray", [b"2,\x92,th\xc3\xa9\n", b"2, , th\xc3\xa9\n# \x81\n"])
def test_a_stray_byte_is_refused_in_a_new_run_and_harms_one_cell_in_a_run_of_format_2(tmp_path, stray):
    (tmp_path / "a.csv").write_bytes("size,note,y\n1,,café\n".encode() + stray)
    with pytest.raises(InputError, match=r"data.csv.encoding"):
        open_data(tmp_path, x="size")
    earlier = open_data(tmp_path, x="size", schema=Schema(rules=Format2Rules()))
    assert earlier.origin.schema.classes == ["café", "thé"]


def test_classes_that_look_like_numbers_beside_names_must_be_listed(tmp_path):
    (tmp_path / "1.csv").write_text("a,y\n1,7b\n")
    (tmp_path / "2.csv").write_text("a,y\n1,7\n")
    pq.write_table(pa.table({"a": [1], "y": [7]}), tmp_path / "3.parquet")
    with pytest.raises(InputError, match=r"2.csv look like numbers.*data.classes"):
        open_data(tmp_path)
    assert read_all(tmp_path, classes=["7", "7b"])["y"].tolist() == [1, 0, 0]
    assert read_all(tmp_path / "2.csv", schema=Schema(["3", "7", "7b"]))["y"].tolist() == [1]
    with pytest.raises(InputError, match="are numbers, and other files have class names"):
        open_data(tmp_path / "2.csv", schema=Schema(["cat", "dog"]))
    with pytest.warns(UserWarning, match="look like numbers"):  # A run of an earlier release goes on.
        assert read_all(tmp_path, schema=Schema(rules=Format2Rules()))["y"].tolist() == [1, 0, 0]


def test_a_decimal_mark_that_one_file_leaves_open_and_another_contradicts_is_refused(tmp_path):
    (tmp_path / "1.tsv").write_text("a\ty\n1.234,5\t1\n")
    (tmp_path / "2.tsv").write_text("a\ty\n1.234\t1\n")
    with pytest.raises(InputError, match=r'2.tsv does not show its data.csv.decimal.*1.tsv has ","'):
        open_data(tmp_path)
    assert read_all(tmp_path, csv={"decimal": ","})["x"].tolist() == [[1234.5], [1234]]


@pytest.mark.parametrize("twin", ["cat", "cat.", "\uff43at"])
def test_classes_that_differ_only_in_how_they_are_typed_must_be_listed(tmp_path, twin):
    (tmp_path / "t.csv").write_text(f"a,y\n1,Cat\n2,Dog\n3,{twin}\n")
    with pytest.raises(InputError, match=f'"Cat" and "{twin}" differ only in how they are typed'):
        open_data(tmp_path)
    assert read_all(tmp_path, classes=["Cat", "Dog", twin])["y"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("number", [2**24 + 1, 2**53 - 1, 2**53 + 1, -(2**63) + 1, 2**63 - 1, 2**64 - 3])
def test_no_id_is_rounded(tmp_path, number):
    (tmp_path / "1.csv").write_text(f"id,n,a,y\n{number},1,0.5,0\n")
    (tmp_path / "2.csv").write_text("id,n,a,y\n5,1,0.5,0\n")
    for name, kind in {"3": pa.int64() if number < 2**63 else pa.uint64(), "4": pa.decimal128(20)}.items():
        ids = pa.array([number if name == "3" else Decimal(number)], kind)
        columns = {"id": ids, "n": pa.array([1], "uint8"), "a": [0.5], "y": [0]}
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    found = read_all(tmp_path, x=[["id", "n"], ["a"]])
    assert found["x#0"].tolist() == [[number, 1], [5, 1], [number, 1], [number, 1]]


def test_long_integers_beside_floats_are_refused_and_long_floats_stay_floats(tmp_path):
    (tmp_path / "t.csv").write_text(f"id,a,mass,y\n{2**60 + 1},0.5,1e17,0\n")
    pq.write_table(pa.table({"id": [2**60 + 1], "a": [0.5], "y": [0]}), tmp_path / "t.parquet")
    for name in ("t.csv", "t.parquet"):
        with pytest.raises(InputError, match=r'"id" pass 2\*\*53'):
            open_data(tmp_path / name, x=["id", "a"])
    assert read_all(tmp_path / "t.csv", x="mass")["x"].dtype == "float64"


NUMBER_TYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(NUMBER_TYPES),
    nesting=st.lists(st.sampled_from([pa.list_, pa.large_list, lambda kind: pa.list_(kind, 2)]), max_size=2),
    options=st.fixed_dictionaries(
        {
            "row_group_size": st.integers(1, 9),
            "compression": st.sampled_from(["none", "snappy", "zstd"]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "use_dictionary": st.booleans(),
            "write_statistics": st.booleans(),
            "write_page_checksum": st.booleans(),
            "store_schema": st.booleans(),
        }
    ),
)
def test_parquet_gives_arrows_values(tmp_path_factory, dtype, nesting, options):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, (8, *[2] * len(nesting)))
    values = (values % 2 if dtype == "bool" else values / 2**58 if "float" in dtype else values).astype(dtype)
    column = pa.array(values.ravel())
    for wrap in nesting:
        column = pa.FixedSizeListArray.from_arrays(column, 2).cast(wrap(column.type))
    path = new_folder(tmp_path_factory) / "t.parquet"
    pq.write_table(pa.table({"a": np.arange(8), "y": column}), path, **options)
    found = read_all(path)["y"]
    assert found.dtype == dtype and found.tolist() == pq.read_table(path)["y"].to_pylist()


def test_pandas_named_index_is_no_input_and_an_order_of_categories_is_pointed_out(tmp_path):
    sizes = pa.DictionaryArray.from_arrays([0, 1], ["small", "large"], ordered=True)
    table = pa.table({"a": [1.0, 2.0], "y": sizes, "patient": [70, 71]})
    metadata = {"pandas": json.dumps({"index_columns": ["patient"], "columns": []})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "t.parquet")
    with pytest.warns(UserWarning) as seen:
        assert read_all(tmp_path)["x"].tolist() == [[1], [2]]
    assert '"patient" is the index' in str(seen[0].message) and "[small, large]" in str(seen[1].message)
    classes = ["small", "large"]
    found = read_all(tmp_path, x=["patient", "a"], classes=classes)
    assert found["x"].tolist() == [[70, 1], [71, 2]] and found["y"].tolist() == [0, 1]
    assert read_all(tmp_path, schema=AS_RELEASED, classes=classes)["x"].tolist() == [[1, 70], [2, 71]]


def test_a_flipped_byte_under_a_page_checksum_is_refused(tmp_path):
    path, values = tmp_path / "t.parquet", np.arange(100.0)
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"a": values, "y": -values}), path, 50, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(values[70].tobytes(), np.float64(70.5).tobytes()))
    with pytest.raises(InputError, match=r"t.parquet is damaged.*(checksum|CRC)"):
        read_all(path)


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key, master_key):
        return base64.b64encode(key)


@pytest.mark.parametrize(("secret", "plain_footer"), [("a", True), ("b", True), ("b", False)])
def test_an_encrypted_column_is_refused_and_the_others_can_be_read(tmp_path, secret, plain_footer):
    table = pa.table({"a": [1.0], "b": [2.0], "c": [3.0], "y": [0]})
    properties = encryption.CryptoFactory(lambda _: PlainKeys()).file_encryption_properties(
        encryption.KmsConnectionConfig(),
        encryption.EncryptionConfiguration("f", column_keys={"k": [secret]}, plaintext_footer=plain_footer),
    )
    pq.write_table(table, tmp_path / "t.parquet", encryption_properties=properties)
    with pytest.raises(InputError, match=r"t.parquet .*encrypted"):
        open_data(tmp_path)
    if plain_footer:
        assert read_all(tmp_path, x="c")["x"].tolist() == [[3]]
