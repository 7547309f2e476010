"""Data files: each gives the clean file's array, or a message that names the cause."""

import io
import random
import zipfile
from contextlib import suppress
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest

from sparse8 import Sparse8Error, Sparse8Warning
from sparse8_cli.data import read_array, read_inputs, write_outputs
from sparse8_cli.options.data import DataOptions

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([[0.5, -1.25, 3], [1234.5, 0, -0.75], [2.5, 7, 0.125]])
CLEAN = "0.5,-1.25,3\n1234.5,0,-0.75\n2.5,7,0.125\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def labelled(*labels, text=CLEAN):
    return "".join(f"{a},{b}\n" for a, b in zip(labels, text.splitlines(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, features=3, columns=(), **options):
        path = tmp_path / "x.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_array(path, features, DataOptions(**options), columns)[0]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.encode("utf-16"),
        "a,b,c\n" + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " ,\t"),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("-", "\N{MINUS SIGN}"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace("1234.5", "1.2345E+03"),
        "sep=;\n" + GERMAN,
        GERMAN.replace("1234", "1.234"),
        GERMAN.replace("1234", "1\N{NO-BREAK SPACE}234"),
        '"0,5","-1,25",3\n"1234,5",0,"-0,75"\n"2,5",7,"0,125"\n',
        ("Größe, cm;b;c\n" + GERMAN).encode("cp1252"),
        "Samples; run 7\n" + CLEAN,
        "Samples,,\nYear:,2024,\n,,\na,b,c\n" + CLEAN,
        '"first\nname",b,c\nkg,m,s\n' + CLEAN,
        "Title\n,,,\n,a,b,c\n" + labelled("", "", ""),
        "# 3 rows\n# a b c\n" + CLEAN.replace(",", " "),
        "0,1,2\n" + CLEAN.replace(",3", ",3.0").replace(",0,", ",0.0,").replace(",7", ",7.0"),
        ",0,1,2\n" + labelled(0, 1, 2),
        ",a,b,c\n" + labelled(17, 4, 9),
        '"","a","b","c"\n' + labelled('"x"', '"y"', '"z"'),
        "Unnamed: 0,a,b,c\n" + labelled(0, 1, 2),
    ],
)
@pytest.mark.parametrize("features", [3, None])
def test_a_csv_as_people_save_it(read, content, features):
    np.testing.assert_array_equal(read(content, features), X, strict=True)


@pytest.mark.parametrize(
    ("content", "message", "answer"),
    [
        ("0,1,2\n" + CLEAN, "line 1 starts '0, 1, 2'.*--header or --no-header", {"header": True}),
        ("Spectra\n400.5,401,401.5\n" + CLEAN, "line 2 starts.*--header", {"header": True}),
        ("a,1,2\n" + CLEAN, "line 1, column 1 is 'a'", {"header": True}),
        (labelled(1, 2, 3), "column 1 may be a row index.*--index", {"index": True}),
        ("ID,a,b,c\n" + labelled(7, 3, 9), "'ID' may be a row index", {"skip_columns": ["ID"]}),
        ("y,a,b,c\n" + labelled(1, 0, 1), "4 columns.*takes 3", {"skip_columns": ["y"]}),
        ("y,a,b,c\n" + labelled(*"pqr"), "line 2, column 'y' is 'p'", {"skip_columns": ["y"]}),
    ],
)
def test_what_is_ambiguous_is_asked(read, content, message, answer):
    with pytest.raises(Sparse8Error, match=message):
        read(content)
    np.testing.assert_array_equal(read(content, **answer), X)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [("1.234;5;2", 1.234, 1234), ('"1,234",5,2', 1234, 1.234), ("1,234\t5\t2", 1234, 1.234)],
)
def test_a_mark_before_three_digits_proves_nothing(read, content, point, comma):
    with pytest.raises(Sparse8Error, match=f"line 1 has .* may be {point} or {comma}; .*--decimal"):
        read(content)
    assert read(content, decimal="point").tolist() == [[point, 5, 2]]
    assert read(content, decimal="comma").tolist() == [[comma, 5, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b,c\n", "no row of plain numbers"),
        ("5%,6%,7%\n", "line 1 is .'5%'"),
        (b"\0\1\2\0" * 8 + b"\0\0\0\0", "not text"),
        (CLEAN + "1,2\n", "line 4 ends at column 2"),
        (CLEAN + "1,2,3,4\n", "line 4 ends at column 4"),
        ("1\n" + CLEAN, "line 1 ends at column 1"),
        (CLEAN + "1,,2\n", "line 4, column 2 is empty"),
        (",5,2\n" + CLEAN, "line 1, column 1 is empty"),
        ("NA,NA,NA\n" + CLEAN, "line 1, column 1 is 'NA'"),
        ("#N/A,#DIV/0!,#REF!\n" + CLEAN, "line 1, column 1 is '#N/A'"),
        ("$1,$5,$2\n" + CLEAN, "line 1, column 1 is '.1'"),
        (CLEAN + "1,nan,2\n", "line 4, column 2 is 'nan'"),
        (CLEAN + "1,1_0,2\n", "'1_0'"),
        (CLEAN + "1,1-2,2\n", "'1-2'"),
        (CLEAN + "a,b,c\n" + CLEAN, "line 4, column 1 is 'a'"),
        (GERMAN + "1.5;2;3\n", "line 4, column 1 is '1.5', but the decimal separator is ','"),
        ("1.234;2.345;1,5\n", "may be 1.234 or 1234"),
        ("a,b,c\n0,5,1,25,3,5\n", "6 columns"),
        (CLEAN + "1237.5,5.75,2.38\n", "line 4 is the sum"),
        (CLEAN + "412.5,1.92,0.79\n", "line 4 is the mean"),
        (",a,b,c\n" + labelled(*"pqr") + "Total,1,1,1\n", "line 5 is headed 'Total'"),
        ("1\n5\n2\n", "a row, not a column"),
    ],
)
def test_a_refusal_names_the_cause(read, content, message):
    with pytest.raises(Sparse8Error, match=f"x.csv': .*{message}"):
        read(content)


def test_a_column_of_row_numbers_is_neither_used_nor_dropped_unasked(read):
    content = "ID,a,b,c\n" + labelled(1, 2, 3)
    for features in 3, 4, None:
        with pytest.raises(Sparse8Error, match=r"'ID' may be a row index.*--index.*--no-index"):
            read(content, features)
    np.testing.assert_array_equal(read(content, index=True), X)
    assert read(content, 4, index=False)[:, 0].tolist() == [1, 2, 3]


def reordered(order, delimiter=","):
    lines = (line.split(",") for line in ["a,b,c", *CLEAN.split()])
    return "".join(delimiter.join(cells[at] for at in order) + "\n" for cells in lines)


@pytest.mark.parametrize(
    "content",
    [
        *(reordered(order) for order in permutations(range(3))),
        reordered([2, 0, 1], ";").replace(".", ","),
        reordered([2, 0, 1]).upper(),
        "# " + reordered([2, 0, 1], " "),
        "Export, March\nRows:,3\n\n" + reordered([1, 2, 0]),
        "size,size,weight\n" + reordered([1, 2, 0]),
        reordered([1, 2, 0]).replace("\n", "\nmetres,metres,kilograms\n", 1),
        labelled("id", 1, 2, 3, text=reordered([2, 1, 0])),
        labelled("note", "All good", '"one, two"', "", text=reordered([2, 1, 0])),
        CLEAN,
    ],
)
def test_columns_are_matched_by_name(read, content):
    np.testing.assert_array_equal(read(content, columns=("a", "b", "c")), X, strict=True)


def test_columns_that_pandas_numbered_are_matched_too(read):
    content = reordered([2, 0, 1]).replace("c,a,b", "2,0,1")
    np.testing.assert_array_equal(read(content, columns=("0", "1", "2")), X)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (reordered([0, 2]), "lacks the model's column 'b'; it has 'a', 'c'"),
        ("x,y,z\n" + CLEAN, "lacks the model's columns 'a', 'b', 'c'"),
        (reordered([0, 1, 2, 1]), "several columns named 'b'"),
        ("name,a,b,c\nAda,,,\nBo,1,2,3\n", "line 2 ends at column 1"),
        ("b,a,c\n1,2,3,4\n", "line 2 ends at column 4"),
        ("id,a,b,c,y\n1,2,3,4,5\n2,3,4,5\n", "line 3 ends at column 4"),
    ],
)
def test_a_header_that_is_not_the_models_is_refused(read, content, message):
    with pytest.raises(Sparse8Error, match=message):
        read(content, columns=("a", "b", "c"))


@pytest.mark.parametrize(
    ("top", "names"),
    [
        ("age,pay,score", ("age", "pay", "score")),
        ("Title\n\nage,pay,score\ny,$,-", ("age", "pay", "score")),
        ("person,person,test\nage,pay,score", ("age", "pay", "score")),
        ("a,a,b", ()),
        ("", ()),
    ],
)
def test_the_header_is_returned_to_be_stored(tmp_path, top, names):
    (tmp_path / "x.csv").write_text(f"{top}\n{CLEAN}")
    assert read_array(tmp_path / "x.csv", 3)[1] == names


def test_a_graph_with_one_input_for_each_column(tmp_path):
    size = SimpleNamespace(name="size__cm_", dtype=np.dtype("float32"), shape=(None, 1))
    rooms = SimpleNamespace(name="rooms", dtype=np.dtype("int64"), shape=(None,))
    path = tmp_path / "x.csv"
    path.write_text("town,rooms,Size (cm)\nUlm,3,0.5\nGraz,7,1.5\n")
    arrays, names = read_inputs(path, [size, rooms])
    assert names == ("size__cm_", "rooms")
    np.testing.assert_array_equal(arrays["size__cm_"], np.float32([[0.5], [1.5]]), strict=True)
    np.testing.assert_array_equal(arrays["rooms"], np.int64([3, 7]), strict=True)
    for content, message in [
        ("3,0.5\n7,1.5\n", "no header"),
        ("rooms,y\n3,0.5\n", "lacks the model's column 'size__cm_'"),
        (f"rooms,size__cm_\n{2**53 + 1},0.5\n", "exact in a CSV"),
    ]:
        path.write_text(content)
        with pytest.raises(Sparse8Error, match=message):
            read_inputs(path, [size, rooms])


def test_ordinary_samples_are_not_taken_for_headers_or_totals(read):
    rng = np.random.default_rng(0)
    for rows, columns in [(1, 1), (1, 4), (2, 3), (5, 1), (4, 2), (300, 16)] * 5:
        normal = rng.normal(size=(rows, columns))
        centred = normal - normal.mean(axis=0)
        for x in normal, centred, normal + 1000, normal.clip(0), np.ones_like(normal):
            text = io.StringIO()
            np.savetxt(text, x, delimiter=",")
            np.testing.assert_array_equal(read(text.getvalue(), columns), x)
    assert read("1,2,3\n4,5,6\n").tolist() == [[1, 2, 3], [4, 5, 6]]
    assert read("0,1,2\n4,5,6\n", header=False).tolist() == [[0, 1, 2], [4, 5, 6]]


def test_a_mutated_file_is_read_or_refused(read):
    rng = random.Random(0)
    archive = io.BytesIO()
    np.savez_compressed(archive, x=X)
    samples = [(",a,b,c\n" + labelled(0, 1, 2)).encode(), GERMAN.encode(), archive.getvalue()]
    for _ in range(1500):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 9])] = rng.choices(b',;.\n\t "-e09a#', k=1)
        with suppress(Sparse8Error, Sparse8Warning):
            assert read(bytes(data), header=rng.choice([None, True, False])).shape[1] == 3


def test_an_npz_gives_the_array_that_is_named(tmp_path):
    path = tmp_path / "x.npz"
    np.savez_compressed(path, X)
    np.testing.assert_array_equal(read_array(path)[0], X)
    np.savez(path, labels=np.arange(5), x=X)
    with pytest.raises(Sparse8Error, match=r"holds 'labels', 'x'.*--array"):
        read_array(path, 3)
    np.testing.assert_array_equal(read_array(path, 3, DataOptions(array="x"))[0], X)
    with pytest.raises(Sparse8Error, match="--array is 'y'"):
        read_array(path, 3, DataOptions(array="y"))
    np.savez(path, labels=np.arange(5), input=X)
    np.testing.assert_array_equal(read_array(path, 3)[0], X)
    with zipfile.ZipFile(path, "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    with pytest.raises(Sparse8Error, match="save a workbook as CSV"):
        read_array(path)


def test_a_graphs_inputs_are_cast_where_nothing_is_lost(tmp_path):
    ids = SimpleNamespace(name="ids", dtype=np.dtype("int32"), shape=(None, None))
    x = SimpleNamespace(name="x", dtype=np.dtype("float32"), shape=(None, 3))
    path, table = tmp_path / "x.npz", tmp_path / "x.csv"
    np.savez(path, x=X, ids=[[7, 2]], labels=[1])
    with pytest.warns(Sparse8Warning, match="no input for 'labels'"):
        inputs, _ = read_inputs(path, [ids, x])
    np.testing.assert_array_equal(inputs["ids"], np.int32([[7, 2]]), strict=True)
    np.testing.assert_array_equal(inputs["x"], np.float32(X), strict=True)
    table.write_text("101,7,102\n")
    assert read_inputs(table, [ids])[0]["ids"].dtype == np.int32

    with pytest.raises(Sparse8Error, match="the model takes 'ids', 'x'"):
        read_inputs(table, [ids, x])
    for arrays, message in [
        ({"x": X}, "lacks the input 'ids'"),
        ({"x": X, "ids": [[1, 2**40]]}, r"ids\[0, 1\] is 1099511627776"),
        ({"x": X, "ids": [[1.5]]}, "is 1.5; it must be a value of int32"),
        ({"x": X * 1e300, "ids": [[1]]}, "a value of float32"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(Sparse8Error, match=message):
            read_inputs(path, [ids, x])


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int32"])
def test_each_extension_is_written_as_numpy_reads_it(tmp_path, dtype):
    y = (np.random.default_rng(0).random((4, 5)) * 200).astype(dtype)
    for name, load in {
        "y.npy": np.load,
        "y.npz": lambda path: np.load(path)["file"],
        "y.CSV": lambda path: np.loadtxt(path, dtype, delimiter=","),
        "y.tsv": lambda path: np.loadtxt(path, dtype, delimiter="\t"),
    }.items():
        write_outputs({"file": y}, tmp_path / name)
        np.testing.assert_array_equal(load(tmp_path / name), y, strict=True)
        np.testing.assert_array_equal(read_array(tmp_path / name)[0].astype(dtype), y)


def test_what_a_file_cannot_hold_is_refused(tmp_path):
    with pytest.raises(Sparse8Error, match=r"write a \.npz"):
        write_outputs({"a": X, "b": X}, tmp_path / "y.npy")
    with pytest.raises(Sparse8Error, match=r"shape \[1, 3, 3\]"):
        write_outputs({"a": X[None]}, tmp_path / "y.csv")
    assert not list(tmp_path.iterdir())


def test_class_names_are_the_header_and_stay_text(tmp_path):
    path, scores = tmp_path / "y.csv", np.float32([[0.25, 0.75], [1, 0]])
    write_outputs({"scores": scores}, path, ["-1", "=a,b"])
    assert path.read_text() == """-1,"'=a,b"\n0.25,0.75\n1.0,0.0\n"""
    write_outputs({"label": np.int64([1, 0]), "scores": scores}, path, ["no", "yes"])
    assert path.read_text() == "label,no,yes\n1,0.25,0.75\n0,1.0,0.0\n"
