import csv
import io
import json
import unicodedata

import pytest

from sparse8 import Sparse8Error
from sparse8_cli.data import read_texts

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
RECORDS = "\n".join(json.dumps({"label": 1, "text": text}) for text in TEXTS)
FILES = {
    "plain.txt": LINES,
    "windows.txt": "\ufeff" + LINES.replace("\n", " \r\n\r\n"),
    "mac.txt": LINES.replace("\n", "\r"),
    "notepad.txt": LINES.encode("utf-16"),
    "decomposed.txt": unicodedata.normalize("NFD", LINES),
    "copied.txt": LINES.replace(" ", "\N{NO-BREAK SPACE}"),
    "fasttext.txt": "".join(f"__label__pos {text}\n" for text in TEXTS),
    "suffix.csv": table([["id", "review_text", "label_text"], *LABELLED[1:]]),
    "header.txt": f"text\n{LINES}",
    "table.txt": table(LABELLED),
    "records.txt": RECORDS,
    "named.csv": table(LABELLED),
    "title.csv": "Reviews\n\n" + table(LABELLED),
    "padded_title.csv": "Reviews,,\nExported:,today,\n,,\n" + table(LABELLED),
    "groups.csv": "key,Review,\n" + table(LABELLED),
    "bars.csv": table([row[::-1] for row in LABELLED], delimiter="|"),
    "quoted.csv": table(LABELLED, quoting=csv.QUOTE_ALL).replace("\r", " \r\n"),
    "joined.csv": table(LABELLED[:3]) + "\ufeff" + table([LABELLED[0], *LABELLED[3:]]),
    "only.csv": table([["opinion"], *([text] for text in TEXTS)]),
    "only_titled.csv": table([["Export of March"], [], ["opinion"], *([x] for x in TEXTS)]),
    "unquoted.csv": f"text\n{LINES}",
    "ids.csv": table([["document", "text"], *([f"doc-{at}", x] for at, x in enumerate(TEXTS))]),
    "excel.csv": "\ufeffsep=;\r\n" + table(LABELLED, delimiter=";") + ";;\r\n",
    "column.csv": table([["text"], *([text] for text in TEXTS)]),
    "bare.csv": table([text] for text in TEXTS),
    "tabs.tsv": "".join("\t".join(map(str, row)) + "\n" for row in LABELLED),
    "lines.jsonl": RECORDS,
    "nested.jsonl": "\n".join(json.dumps({"id": "doc-1", "data": {"text": x}}) for x in TEXTS),
    "wrapped.json": json.dumps({"version": 1, "texts": TEXTS}),
    "rows.json": json.dumps({"data": [{"id": "a", "text": text} for text in TEXTS]}),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS)), "y": dict(enumerate("pnpn"))}),
    "index.json": json.dumps({at: {"y": 1, "text": text} for at, text in enumerate(TEXTS)}),
    "split.json": json.dumps({"columns": LABELLED[0], "index": [0], "data": LABELLED[1:]}),
    "list.json": json.dumps(TEXTS, indent=2),
}


def read(folder, name, content, pairs=False, columns=(), **more):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(folder / name, columns, pairs, **more)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, FILES[name]) == [(text,) for text in TEXTS]


def test_a_cell_may_have_several_lines(tmp_path):
    rows = [["text", "label"], ["one\ntwo", 1], ["three four", 0]]
    assert read(tmp_path, "a.csv", table(rows)) == [("one\ntwo",), ("three four",)]


def test_pairs(tmp_path):
    pairs = [(f"what is {at}", text) for at, text in enumerate(TEXTS)]
    assert read(tmp_path, "a.txt", "\n".join(map("\t".join, pairs)), pairs=None) == pairs
    rows = [["passage", "score", "query"], *([text, 1, query] for query, text in pairs)]
    assert read(tmp_path, "a.csv", table(rows), pairs=True) == pairs
    rows[0] = ["b", "score", "a"]
    assert read(tmp_path, "a.csv", table(rows), True, ["a", "b"]) == pairs
    for content in LINES, "".join(f"doc-{at}\t{text}\n" for at, text in enumerate(TEXTS)):
        with pytest.raises(Sparse8Error, match=r"takes text pairs.*--text-column twice"):
            read(tmp_path, "a.txt", content, pairs=True)


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("labels.txt", "".join(f"{at % 2}\t{x}\n" for at, x in enumerate(TEXTS)) + "1\t\n", "2"),
        ("stars.txt", "".join(f"{text}\tvery good\n" for text in TEXTS), "1"),
        ("close.csv", table([["All the opinions of March"], ["said"], *zip(TEXTS)]), "said"),
        ("commas.txt", table([text, "pos"] for text in TEXTS), "1"),
        ("unnamed.csv", table(LABELLED[1:]), "2"),
        ("other_names.csv", table([["n", "opinion", "y"], *LABELLED[1:]]), "opinion"),
        ("by_position.csv", table([["n", "opinion", "y"], *LABELLED[1:]]), "2"),
        ("titled.csv", "Reviews\n\n" + table([["n", "opinion", "y"], *LABELLED[1:]]), "Opinion"),
        ("ids.csv", table([["document", "said"], *(["d-1", text] for text in TEXTS)]), "said"),
        ("two.csv", table([["review", "body"], *(["so so", text] for text in TEXTS)]), "body"),
        ("a.jsonl", "\n".join(json.dumps({"id": "d", "a": {"b": x}}) for x in TEXTS), "a.b"),
    ],
)
def test_a_column_that_no_name_marks_is_asked_for(tmp_path, name, content, column):
    for pairs in False, None:
        with pytest.raises(Sparse8Error, match="--text-column"):
            read(tmp_path, name, content, pairs)
    assert read(tmp_path, name, content, columns=[column]) == [(text,) for text in TEXTS]


def test_a_keyword_is_no_header(tmp_path):
    assert read(tmp_path, "a.txt", "review\nred shoes") == [("review",), ("red shoes",)]


def test_sentences_with_commas_are_no_table(tmp_path):
    lines = [
        "Hi, question, how do I pay?",
        "Fine, thanks, and you?",
        "Well, review, then decide it.",
    ]
    assert read(tmp_path, "a.txt", "\n".join(lines)) == [(line,) for line in lines]


def test_short_texts_leave_a_header_in_doubt(tmp_path):
    content = "keyword\nred shoes\nblue hat\n"
    with pytest.raises(Sparse8Error, match="may be a header or a text"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, columns=["keyword"]) == [("red shoes",), ("blue hat",)]
    assert len(read(tmp_path, "a.csv", content, columns=["1"])) == 3


def test_stray_quotes_swallow_no_row(tmp_path):
    content = 'text\tlabel\n"So good\t1\nNot bad\t1\nToo long"\t0\n'
    assert read(tmp_path, "a.tsv", content) == [("So good",), ("Not bad",), ("Too long",)]
    with pytest.raises(Sparse8Error, match="a quote on line 2 runs over 3 lines"):
        read(tmp_path, "a.csv", content.replace("\t", ","))
    unquoted = 'text\tlabel\n"Wow," he said\t1\n"Open\t0\n'
    assert read(tmp_path, "a.tsv", unquoted) == [('"Wow," he said',), ('"Open',)]


def test_repeats_stay_and_a_missing_text_never_shifts_the_results(tmp_path):
    content = "text,label\nso so,1\n,0\nso so,1\n"
    assert read(tmp_path, "a.csv", content) == [("so so",)] * 2
    with pytest.raises(Sparse8Error, match="line 3 has no text"):
        read(tmp_path, "a.csv", content, keep_empty=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "no text"),
        ("a.csv", "\ufeff\r\n", "no text"),
        ("a.csv", "text,label\n", "no text"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", b"PK\3\4\0\0", "not text"),
        ("a.csv", "1,2\n3,4\n", "--text-column"),
        ("a.csv", "text,label\n" + "good one,1\n" * 20 + "bad, very bad,0\n", "has 3 cells"),
        ("a.jsonl", '{"id": "doc-1"}\n{"id": "doc-2"}', "--text-column"),
        ("a.csv", 'text\n"' + "a b\n" * 9 + 'c"\n' + "d e\n" * 9, "runs over 10 lines"),
        ("a.jsonl", '{"text": "one"}\n{"text"', "not valid JSON"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(Sparse8Error, match=message):
        read(tmp_path, name, content)
