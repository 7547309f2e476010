"""Scores the models of `make bench-models` on texts that they never saw, and rewrites the docs.

It counts for itself, with none of the code that gives `sparse8 compress` its report.
"""

import argparse
import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np

import sparse8
from benchmarks import figures
from benchmarks.accuracy import texts
from benchmarks.models import engines, speed, workloads
from benchmarks.models.cases import CASES, compressed


def rows_of(case):
    report = sparse8.load(compressed(case)).card["report"]
    reported = f"{report['agreement']:.1%} ± {100 * report['uncertainty']:.1f}"
    yield case.title, "The report of `compress`", reported
    kinds = {"Like the samples": texts.like_the_samples(), "Python's manual": texts.manual()}
    reviews = texts.labelled_whole_reviews() if case.is_classifier else {}
    if reviews:
        kinds["Whole reviews"] = list(reviews)
    ours = engines.ours(case)
    for kind, unseen in kinds.items():
        token_ids = workloads.tokenize(case.hub_id, unseen)
        found, exact = speed.singly(ours, token_ids), speed.float_answers(case, token_ids)
        figure = f"{speed.fidelity(case, found, exact).agreement:.1%}"
        if kind == "Whole reviews":
            right = [np.mean(y.argmax(axis=1) == list(reviews.values())) for y in (found, exact)]
            figure += "; accuracy {:.1%}, float {:.1%}".format(*right)
        yield case.title, f"{kind} ({len(unseen):,})", figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    rows = [row for name in parser.parse_args().models for row in rows_of(CASES[name])]
    print(figures.publish_table("reference/compression.md", "accuracy", ["Model", "Texts"], rows))


main()
