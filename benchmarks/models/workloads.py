"""The texts that are timed, scored and calibrated on, and the ways to batch them."""

from functools import cache

import numpy as np

from benchmarks.reviews import HELD_OUT, labelled_reviews, middle_sentences

MAX_TOKENS = 256
QUERY = "what is the best science fiction film of the nineties"
#: A peer may sort the texts by length and run them in batches of any of these sizes.
PEER_BATCH_SIZES = 1, 4, 8, 32
_SCORED_SENTENCES, _SCORED_REVIEWS = 200, 8
_CALIBRATION_SENTENCES, _CALIBRATION_REVIEWS = 1000, 250
#: It ends the first text of a pair, in the vocabularies of all the models here.
_SEPARATOR = 102


def timed():
    """Each workload's texts."""
    reviews = list(labelled_reviews())[:100]
    short = middle_sentences(reviews[12:])
    return {
        "One query": [QUERY],
        "32 sentences": short[:32],
        "12 sentences, 4 reviews": short[32:44] + reviews[8:12],
        "8 reviews": reviews[:8],
    }


def scored():
    """The texts on which agreement with the float model is measured."""
    reviews = list(labelled_reviews())[100:HELD_OUT]
    return reviews[:_SCORED_REVIEWS] + middle_sentences(reviews)[-_SCORED_SENTENCES:]


def calibration():
    """Sentences and whole reviews, mixed. None comes from a review that is timed or scored."""
    reviews = list(labelled_reviews())[HELD_OUT : HELD_OUT + 2 * _CALIBRATION_SENTENCES]
    texts = middle_sentences(reviews)[:_CALIBRATION_SENTENCES] + reviews[-_CALIBRATION_REVIEWS:]
    order = np.random.default_rng(0).permutation(len(texts))
    return [" ".join(texts[at].split()) for at in order]


@cache
def _tokenizer(hub_id):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(hub_id)


def tokenize(hub_id, texts, max_tokens=MAX_TOKENS):
    """The token ids of each text, or of each pair."""
    return _tokenizer(hub_id)(texts, truncation=True, max_length=max_tokens)["input_ids"]


def padded(token_ids, input_names):
    """One batch, padded to its longest text, as the named inputs of an encoder."""
    lengths = np.array([len(ids) for ids in token_ids])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(token_ids)
    inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    if "token_type_ids" in input_names:
        ends = ids == _SEPARATOR
        inputs["token_type_ids"] = inputs["attention_mask"] * (ends.cumsum(axis=1) > ends)
    return {name: inputs[name] for name in input_names}


def sorted_batches(token_ids, size):
    by_length = sorted(token_ids, key=len)
    return [by_length[first : first + size] for first in range(0, len(by_length), size)]
