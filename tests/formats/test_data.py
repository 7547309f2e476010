"""Data files: each gives the clean file's array, or a message that names the cause."""

import io
import random
import zipfile
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from sparse8 import Sparse8Error, Sparse8Warning
from sparse8.formats import CsvOptions, read_data, read_inputs, write_data

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([[0.5, -1.25, 3], [1234.5, 0, -0.75], [2.5, 7, 0.125]])
CLEAN = "0.5,-1.25,3\n1234.5,0,-0.75\n2.5,7,0.125\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def labelled(*labels, text=CLEAN):
    return "".join(f"{a},{b}\n" for a, b in zip(labels, text.splitlines(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, features=3, **options):
        path = tmp_path / "x.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(path, features, CsvOptions(**options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.strip(),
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
        (labelled(1, 2, 3), "Column 1 counts the rows.*--skip-column", {"skip_columns": ["1"]}),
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
        (CLEAN.encode("utf-16"), "not UTF-8"),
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
        (GERMAN + "1.5;2;3\n", "line 4, column 1 is '1.5', but the decimal mark is ','"),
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


def test_a_column_of_row_numbers_is_never_used_or_dropped_in_silence(read):
    content = "ID,a,b,c\n" + labelled(1, 2, 3)
    with pytest.warns(Sparse8Warning, match="'ID' is taken for row labels"):
        np.testing.assert_array_equal(read(content), X)
    with pytest.warns(Sparse8Warning, match="'ID' counts the rows"):
        assert read(content, 4).shape == (3, 4)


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


def test_an_npz_gives_the_array_that_fits(tmp_path):
    path = tmp_path / "x.npz"
    np.savez_compressed(path, X)
    np.testing.assert_array_equal(read_data(path), X)
    np.savez(path, labels=np.arange(5), x=X)
    with pytest.warns(Sparse8Warning, match="'x' is taken"):
        np.testing.assert_array_equal(read_data(path, 3), X)
    np.savez(path, train=X, test=X)
    with pytest.raises(Sparse8Error, match="holds 'train', 'test'"):
        read_data(path, 3)
    with zipfile.ZipFile(path, "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    with pytest.raises(Sparse8Error, match="save a workbook as CSV"):
        read_data(path)


def test_a_graphs_inputs_are_cast_where_nothing_is_lost(tmp_path):
    ids = SimpleNamespace(name="ids", dtype=np.dtype("int32"), shape=(None, None))
    x = SimpleNamespace(name="x", dtype=np.dtype("float32"), shape=(None, 3))
    path, table = tmp_path / "x.npz", tmp_path / "x.csv"
    np.savez(path, x=X, ids=[[7, 2]], labels=[1])
    with pytest.warns(Sparse8Warning, match="no input for 'labels'"):
        inputs = read_inputs(path, [ids, x])
    np.testing.assert_array_equal(inputs["ids"], np.int32([[7, 2]]), strict=True)
    np.testing.assert_array_equal(inputs["x"], np.float32(X), strict=True)
    table.write_text("101,7,102\n")
    assert read_inputs(table, [ids])["ids"].dtype == np.int32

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
        write_data({"file": y}, tmp_path / name)
        np.testing.assert_array_equal(load(tmp_path / name), y, strict=True)
        np.testing.assert_array_equal(read_data(tmp_path / name).astype(dtype), y)


def test_what_a_file_cannot_hold_is_refused(tmp_path):
    with pytest.raises(Sparse8Error, match=r"write a \.npz"):
        write_data({"a": X, "b": X}, tmp_path / "y.npy")
    with pytest.raises(Sparse8Error, match=r"shape \[1, 3, 3\]"):
        write_data({"a": X[None]}, tmp_path / "y.csv")
    assert not list(tmp_path.iterdir())
