import csv
import io
import json

import pytest

from sparse8.errors import FormatError
from sparse8.formats import advising, read_texts

TEXTS = [
    'A "fine" film, I thought; long, though.',
    "Très ennuyeux — 退屈 and far too long",
    "Nobody in the room stayed awake",
    "One, two, three: all of them bad",
]
LINES = "\n".join(TEXTS)


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


LABELLED = [["id", "text", "label"], *([at, text, "pos"] for at, text in enumerate(TEXTS))]
FILES = {
    "plain.txt": LINES,
    "windows.txt": "\ufeff" + LINES.replace("\n", " \r\n\r\n"),
    "mac.txt": LINES.replace("\n", "\r"),
    "notepad.txt": LINES.encode("utf-16"),
    "twice.txt": f"\ufeff{LINES}\n\ufeff{LINES}",
    "labels.txt": "".join(f"{at % 2}\t{text}\n" for at, text in enumerate(TEXTS)),
    "named.csv": table(LABELLED),
    "unnamed.csv": table(LABELLED[1:]),
    "other_names.csv": table([["n", "opinion", "y"], *LABELLED[1:]]),
    "excel.csv": "\ufeffsep=;\r\n" + table(LABELLED, delimiter=";") + ";;\r\n",
    "column.csv": table([["text"], *([text] for text in TEXTS)]),
    "bare.csv": LINES,
    "tabs.tsv": "".join("\t".join(map(str, row)) + "\n" for row in LABELLED),
    "lines.jsonl": "\n".join(json.dumps({"label": 1, "text": text}) for text in TEXTS),
    "list.json": json.dumps(TEXTS, indent=2),
}


def read(folder, name, content, pairs=False):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with advising("command"):
        return read_texts(folder / name, pairs)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, FILES[name]) == [(text,) for text in TEXTS]


def test_a_cell_may_have_several_lines(tmp_path):
    rows = [["text", "label"], ["one\ntwo", 1], ["three four", 0]]
    assert read(tmp_path, "a.csv", table(rows)) == [("one\ntwo",), ("three four",)]


def test_pairs(tmp_path):
    pairs = [(f"what is {at}", text) for at, text in enumerate(TEXTS)]
    assert read(tmp_path, "a.txt", "\n".join(map("\t".join, pairs))) == pairs
    rows = [["passage", "score", "query"], *([text, 1, query] for query, text in pairs)]
    assert read(tmp_path, "a.csv", table(rows), pairs=True) == pairs


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "no text"),
        ("a.csv", "\ufeff\r\n", "no text"),
        ("a.csv", "text,label\n", "none of its columns"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", b"PK\3\4\0\0", "not text"),
        ("a.csv", "1,2\n3,4\n", "none of its columns"),
        ("a.csv", "text,label\n" + "good one,1\n" * 20 + "bad, very bad,0\n", "has 3 cells"),
        ("a.jsonl", '{"text": "one"}\n{"text"', "not valid JSON"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(FormatError, match=message):
        read(tmp_path, name, content)
