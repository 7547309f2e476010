import numpy as np
import pytest

from sparse8.text.entities import find_entities
from sparse8.text.tokenizer import TextTokenizer
from tests.text.models import settings_of


def entities(text, tags, prompt=""):
    """`tags` are those of the text's tokens, the prompt's included."""
    tokenizer = TextTokenizer(settings_of(prompts={"p": prompt}))
    (tokens,) = tokenizer.encode([text], prompt, with_spans=True)
    labels = sorted({"O", *tags.split()})
    scores = np.eye(len(labels))[[labels.index(tag) for tag in f"O {tags} O".split()]] * 0.75
    found = find_entities(text, prompt, tokens, scores, labels)
    assert all(text[it["start"] : it["end"]] == it["text"] and it["score"] == 0.75 for it in found)
    return [(it["text"], it["label"]) for it in found]


@pytest.mark.parametrize(
    ("text", "tags", "expected"),
    [
        ("the good film", "O B-X I-X", [("good film", "X")]),
        ("good film", "B-X B-X", [("good", "X"), ("film", "X")]),
        ("good film", "I-X I-Y", [("good", "X"), ("film", "Y")]),
        ("films casting", "B-X B-Y O I-X", [("films", "X")]),
        ("🙂 Café, 東京", "O B-X O B-Y I-Y", [("Café", "X"), ("東京", "Y")]),
        ("a good film plot", "B-X E-X S-X I-X", [("a good", "X"), ("film", "X"), ("plot", "X")]),
        ("good film", "ADJ-P NOUN", [("good", "ADJ-P"), ("film", "NOUN")]),
    ],
)
def test_a_word_has_its_first_tokens_tag(text, tags, expected):
    assert entities(text, tags) == expected


def test_a_prompt_is_not_tagged_and_moves_no_span():
    assert entities("a film", "B-X B-X O B-Y", prompt="query: ") == [("film", "Y")]
