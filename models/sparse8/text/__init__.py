"""Texts to a network's inputs, and its outputs to answers. It runs no network itself.

tokenizer    texts to token ids; `truncation` cuts them, and `vetting` checks a file's tokenizer
batching     token ids to padded arrays
tasks        embed, rerank, classify and tag, each as batches to run and a way to read the results
entities     a tagger's scores to spans
"""

from sparse8.spec.text import Side, Task, TextSettings
from sparse8.text.tasks import TextCall, TextTasks, activated
from sparse8.text.tokenizer import Sample, Tokens
from sparse8.text.truncation import MAX_CHARACTERS

__all__ = [
    "MAX_CHARACTERS",
    "Sample",
    "Side",
    "Task",
    "TextCall",
    "TextSettings",
    "TextTasks",
    "Tokens",
    "activated",
]
