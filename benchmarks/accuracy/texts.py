"""The texts that are scored. No model is calibrated on any of them."""

import re
from pydoc_data.topics import topics

from benchmarks.reviews import labelled_reviews, sentences

_WHOLE_REVIEWS = 1000
#: In the proportions of the calibration texts, and as many as `compress` holds out of those.
_SENTENCES, _REVIEWS = 500, 125


def labelled_whole_reviews():
    return dict(list(labelled_reviews().items())[:_WHOLE_REVIEWS])


def like_the_samples():
    reviews = list(labelled_reviews())[_WHOLE_REVIEWS : 2 * _WHOLE_REVIEWS]
    middles = [each[len(each) // 2] for each in map(sentences, reviews) if each]
    return middles[:_SENTENCES] + reviews[-_REVIEWS:]


def manual(shortest=80):
    """Each paragraph of prose in Python's language reference once, without code or tables."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if re.match(r"[A-Z][a-z]* ", block))
    return list(dict.fromkeys(text for text in prose if len(text) > shortest))
