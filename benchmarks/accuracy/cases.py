"""Each model that is scored: how it is compressed, and the texts that it gets."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.accuracy import texts
from benchmarks.models import workloads
from benchmarks.models.cases import CASES, Case

WHOLE_REVIEWS = "2,000 reviews"


class Study(NamedTuple):
    title: str
    #: Forms of one model, which are timed together.
    cases: list[Case]
    #: By title.
    scored: dict[str, Callable[[], list]]
    #: Where the model itself cuts a text.
    max_tokens: int = 512
    is_plotted: bool = False


def _both_ways(model, samples, agreement, few=texts.few_sentences):
    """Quantizing alone needs few samples."""
    target = f"--min-agreement {agreement}"
    return [Case("not pruned", model, "", few), Case(f"`{target}`", model, target, samples)]


STUDIES = {
    "distilbert": Study(
        "DistilBERT SST-2",
        [
            *_both_ways("distilbert", texts.sample_reviews, 0.97),
            _both_ways("distilbert", texts.sample_reviews, 0.95)[1],
            CASES["distilbert"]._replace(title="`--sparsity 0.75`"),
        ],
        {WHOLE_REVIEWS: lambda: list(texts.labelled_whole_reviews()), "the manual": texts.manual},
        is_plotted=True,
    ),
    "ner": Study(
        "BERT-base NER",
        _both_ways("ner", texts.sample_sentences, 0.95),
        {"3,000 sentences": texts.scored_sentences},
    ),
    "minilm": Study(
        "MiniLM",
        _both_ways("minilm", texts.sample_sentences, 0.9, workloads.calibration),
        {"1,000 sentences": lambda: texts.scored_sentences()[:1000], "the manual": texts.manual},
        max_tokens=256,
    ),
    "reranker": Study(
        "MiniLM reranker",
        _both_ways("reranker", texts.sample_pairs, 0.9, texts.few_pairs),
        {
            "40 queries": lambda: texts.rankings(texts.scored_passages()),
            "the manual": lambda: texts.rankings(texts.manual()),
        },
    ),
}
