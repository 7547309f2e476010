"""Texts as samples: their tokens, a reranker's queries and documents, and stand-in prose."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

from sparse8.compression.calibration.dataset import Dataset, separated
from sparse8.compression.calibration.padding import Arrays, Padding
from sparse8.errors import TensorError
from sparse8.spec.network import TensorSpec

#: One text, or the two of a pair.
Text = tuple[str, ...]
#: From texts to a model's inputs, padded on the right.
Tokenize = Callable[[Sequence[Text]], Arrays]

_TOKENIZED_AT_ONCE = 256
#: A reranker is judged on this many documents for each query.
_DOCUMENTS = 100
_FEWEST_QUERIES, _MOST_QUERIES, _RANKED_CHARACTERS = 12, 50, 800_000
#: No model reads more of a text than about this.
_LONGEST_READ = 2000
_STAND_INS = 300


def dataset_of(
    texts: Sequence[Text], tokenize: Tokenize, specs: Sequence[TensorSpec], pads: bool
) -> Dataset:
    """A sample for each text, in their order. `pads` says that the model ignores padding."""
    padding = Padding("attention_mask", 0, tuple(spec.name for spec in specs), pads)
    starts = range(0, len(texts), _TOKENIZED_AT_ONCE)
    groups = (tokenize(texts[start : start + _TOKENIZED_AT_ONCE]) for start in starts)
    return Dataset(list(separated(groups, padding)), specs, padding)


def distinct(texts: Sequence[Text], most: int) -> list[Text]:
    """At most that many, in a random order."""
    found = list(dict.fromkeys(texts))
    return random.Random(0).sample(found, min(len(found), most))


def rankings(pairs: Sequence[Text], share: float) -> tuple[list[Text], int, list[Text]]:
    """Sets up to that share of the queries against many documents each, their own among them.

    Returns those pairs query by query, the documents for each, and pairs of the other queries.
    """
    own: dict[str, dict[str, None]] = defaultdict(dict)
    for query, document in pairs:
        own[query][document] = None
    documents = list(dict.fromkeys(document for _, document in pairs))
    if len(documents) < 2 or (len(own) < 2 and share < 1):
        raise TensorError(
            f"the pairs have {len(own)} distinct queries and {len(documents)} distinct documents; "
            "a reranker needs at least two of each, and a hundred are better"
        )
    each = min(_DOCUMENTS, len(documents))
    usual = sum(min(len(q) + len(d), _LONGEST_READ) for q, d in pairs) / len(pairs)
    affordable = max(_FEWEST_QUERIES, int(_RANKED_CHARACTERS / (each * usual + 1)))
    count = max(1, min(int(share * len(own)), affordable, _MOST_QUERIES))
    queries = list(own)[:count]
    chosen = set(queries)
    unseen = documents[-max(each, int(share * len(documents))) :]
    rest = [pair for pair in pairs if pair[0] not in chosen]
    judged = {*unseen, *(document for query in queries for document in own[query])}
    # With few documents, or the same ones for every query, only the queries can be held out.
    if 2 * len(apart := [pair for pair in rest if pair[1] not in judged]) >= len(rest):
        rest = apart
    draws = random.Random(0)
    ranked: list[Text] = []
    for query in queries:
        candidates = list(own[query] | dict.fromkeys(draws.sample(unseen, each)))
        ranked += [(query, document) for document in candidates[:each]]
    return ranked, each, _with_mismatches(rest)


def _with_mismatches(pairs: Sequence[Text]) -> list[Text]:
    """Each query also with the next pair's document. Fitted on matches alone, all would match."""
    following = (*pairs[1:], *pairs[:1])
    both = ((pair, (pair[0], other[1])) for pair, other in zip(pairs, following, strict=True))
    return list(dict.fromkeys(pair for two in both for pair in two))


def stand_ins(pairs: bool) -> list[Text]:
    """English prose for a text model that is given no samples: Python's language reference."""
    from pydoc_data.topics import topics

    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if re.match(r"[A-Z][a-z]* ", block))
    paragraphs = [text for text in dict.fromkeys(prose) if 60 < len(text) < 400][:_STAND_INS]
    if not pairs:
        return [(text,) for text in paragraphs]
    return [(" ".join(one.split()[:8]), other) for one, other in pairwise(paragraphs)]
