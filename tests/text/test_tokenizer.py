import json
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from sparse8.errors import StateError, TensorError
from sparse8.text.tokenizer import TextTokenizer
from tests.text.models import WORDS, settings_of, wordpiece

PIECES = [*WORDS, "films", "Café", "東京", "🙂", "[SEP]", "[SE", "x" * 150, ",", " " * 90, "\0\n"]
TEXTS = st.builds(
    lambda pieces, repeats, joint: joint.join(pieces * repeats),
    st.lists(st.sampled_from(PIECES), max_size=12),
    st.sampled_from([1, 2, 9]),
    st.sampled_from([" ", " ", ""]),
)


def byte_level():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        PIECES * 2, 300, show_progress=False, special_tokens=["<s>", "</s>"]
    )
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    return tokenizer.to_str()


DEFINITIONS = [wordpiece().to_str(), byte_level()]


@given(
    st.sampled_from(DEFINITIONS),
    st.lists(TEXTS, min_size=1, max_size=2),
    st.integers(6, 17),
    st.sampled_from(["left", "right"]),
)
def test_tokens_equal_those_of_tokenizing_whole_and_then_cutting(definition, sample, limit, side):
    reference = tokenizers.Tokenizer.from_str(definition)
    uncut = len(reference.encode(*sample))
    reference.enable_truncation(limit, direction=side)
    expected = reference.encode(*sample)
    ours = TextTokenizer(settings_of(tokenizer=definition, max_tokens=limit))
    (found,) = ours.encode([sample], side=side)
    assert (list(found.ids), list(found.type_ids)) == (expected.ids, expected.type_ids)
    assert found.is_truncated == (uncut > limit)


@pytest.mark.parametrize("side", ["left", "right"])
def test_spans_of_a_cut_text_are_places_in_the_whole(side):
    text = "good film " * 500 + "dull"
    (found,) = TextTokenizer(settings_of()).encode([text], side=side, with_spans=True)
    words = [text[slice(*span)] for span in found.spans[1:-1]]
    assert words == (text.split()[:14] if side == "right" else text.split()[-14:])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_huge_line_takes_the_memory_of_the_tokens_that_are_kept():
    script = """
import re
from sparse8.spec.text import TextSettings
from sparse8.text.tokenizer import TextTokenizer
tokenizer = TextTokenizer(TextSettings(task="embed", tokenizer=input(), max_tokens=512))
line = "a good film " * 420_000
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
print(*(len(it.ids) for it in tokenizer.encode([line, (line, line)])), peak() - before)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], input=DEFINITIONS[0].encode())
    one, pair, kilobytes = map(int, printed.split())
    assert one == pair == 512
    assert kilobytes < 40_000


def test_half_a_surrogate_pair_is_refused_without_quoting_the_text():
    with pytest.raises(TensorError, match=r"^text 1 is not valid Unicode") as refusal:
        TextTokenizer(settings_of()).encode(["fine", "secret \ud83d"])
    assert "secret" not in str(refusal.value)


def with_fields(**fields):
    return settings_of(tokenizer=json.dumps(json.loads(wordpiece().to_str()) | fields))


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
LONG_TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [{"Sequence": {"id": "A", "type_id": 0}}] * 9,
    "pair": [],
    "special_tokens": {},
}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 30}}, "times as long"),
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 99}}, "100 steps"),
        ({"normalizer": {"type": "Prepend", "prepend": "a" * 9999}}, "times as long"),
        ({"pre_tokenizer": split("(a+)+b")}, "too long to match"),
        ({"pre_tokenizer": split("(a|aa)*b")}, "too long to match"),
        ({"pre_tokenizer": split("a*a*a*b")}, "too long to match"),
        ({"pre_tokenizer": split("(a|a)" * 30 + "b")}, "too long to match"),
        ({"post_processor": LONG_TEMPLATE}, "repeats a text"),
        ({"model": {"type": "BPE", "dropout": 0.1, "vocab": {}, "merges": []}}, "at random"),
        ({"model": {"type": "BPE", "unk_token": "a" * 99}}, "pieces of over 64"),
        (
            {
                "normalizer": {
                    "type": "Precompiled",
                    "precompiled_charsmap": "AAAAAAAA" + "YWFh" * 99,
                }
            },
            "pieces",
        ),
        ({"model": []}, "not in the format"),
        ({"model": {"type": "Odd"}}, "cannot be read"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}, "cannot be read"),
    ],
)
def test_a_tokenizer_that_could_do_harm_is_refused(fields, message):
    with pytest.raises(StateError, match=message):
        TextTokenizer(with_fields(**fields))


def test_the_patterns_of_usual_tokenizers_are_taken():
    pattern = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)| {2,}"
    (found,) = TextTokenizer(with_fields(pre_tokenizer=split(pattern))).encode(["film"])
    assert len(found.ids) == 3


def test_a_tokenizers_own_padding_and_truncation_are_ignored():
    tokenizer = wordpiece()
    tokenizer.enable_padding(length=10**9)
    tokenizer.enable_truncation(3)
    (found,) = TextTokenizer(settings_of(tokenizer=tokenizer.to_str())).encode(["a good film"])
    assert len(found.ids) == 5
