"""The texts that models are compressed on, and the others that they are scored on."""

import re
from pydoc_data.topics import topics

from benchmarks.models.speed import DOCUMENTS
from benchmarks.reviews import HELD_OUT, labelled_reviews, middle_sentences, sentences

_SCORED_REVIEWS, _SCORED_SENTENCES, _SCORED_QUERIES = 2000, 3000, 40
_SAMPLE_REVIEWS, _SAMPLE_SENTENCES, _SAMPLE_PAIRS = 2000, 5000, 2000
_FEW, _QUERY_WORDS = 300, 8


def _for_samples(count):
    return list(labelled_reviews())[HELD_OUT : HELD_OUT + count]


def sample_reviews():
    return _for_samples(_SAMPLE_REVIEWS)


def sample_sentences():
    return middle_sentences(_for_samples(_SAMPLE_SENTENCES))


def sample_pairs():
    return _pairs(map(_passage, _for_samples(_SAMPLE_PAIRS)))


def few_sentences():
    return sample_sentences()[:_FEW]


def few_pairs():
    return sample_pairs()[: _FEW // 3]


def labelled_whole_reviews():
    return dict(list(labelled_reviews().items())[:_SCORED_REVIEWS])


def scored_sentences():
    return middle_sentences(list(labelled_reviews())[:_SCORED_SENTENCES])


def scored_passages():
    return list(map(_passage, labelled_whole_reviews()))


def manual(shortest=80):
    """Each paragraph of prose in Python's language reference once, without code or tables."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if re.match(r"[A-Z][a-z]* ", block))
    return list(dict.fromkeys(text for text in prose if len(text) > shortest))


def rankings(documents):
    """Pairs, query by query. Each query has its own document first, and those that follow it."""
    step = (len(documents) - DOCUMENTS) // _SCORED_QUERIES
    return [
        (query, document)
        for at, (query, _) in list(enumerate(_pairs(documents)))[: step * _SCORED_QUERIES : step]
        for document in documents[at : at + DOCUMENTS]
    ]


def _passage(review):
    return " ".join(sentences(review)[:2]) or review


def _pairs(documents):
    """A document's last words are its query."""
    return [(" ".join(text.split()[-_QUERY_WORDS:]), text) for text in documents]
