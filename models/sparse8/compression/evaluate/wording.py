"""An agreement in words, and as the fields of a report."""

from dataclasses import asdict
from typing import Any

from sparse8.compression.evaluate.agreement import Agreement

_SENTENCES = {
    "same_label": "{share} of samples get the same label",
    "same_label_set": "{share} of samples get the same set of labels",
    "same_tag": "{share} of the tokens that either model marks get the same label",
    "same_span": "{share} of samples get the same span",
    "same_neighbours": "{share} of each sample's {top} nearest neighbours among {among:,} stay so",
    "same_top_documents": (
        "{share} of each query's best {top} documents among {among:,} stay so, "
        "and scores shift by {score_shift:.2g} on average"
    ),
    "one_minus_relative_error": "{share}, which is 1 less the outputs' relative error",
}


def percentage(agreement: float, uncertainty: float) -> str:
    return f"{agreement:.1%} (+/- {100 * uncertainty:.1f})"


def sentence(found: Agreement) -> str:
    share = percentage(found.agreement, found.uncertainty)
    return _SENTENCES[found.measure].format(share=share, **found.details)


def agreement_fields(found: Agreement) -> dict[str, Any]:
    fields = asdict(found)
    del fields["details"]
    return {**fields, **found.details, "summary": sentence(found)}
