"""A study's agreement with the float model, and its speed over the best other engine."""

from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

import sparse8
from benchmarks.accuracy import texts
from benchmarks.accuracy.cases import WHOLE_REVIEWS
from benchmarks.models import engines, speed, workloads
from benchmarks.models.cases import compressed
from sparse8.runtime import usable_cores

PLOTTED_PEERS = "ONNX Runtime", "OpenVINO"


class Scores(NamedTuple):
    #: By a case's title or a peer's name: over the best peer, on the four workloads.
    speedups: dict[str, float]
    #: By that, and then by the texts' title.
    agreements: dict[str, dict[str, float]]
    #: On the labelled reviews. "float" is among them.
    accuracies: dict[str, float]


def measure(study):
    first = study.cases[0]
    ours, peers = {case.title: engines.ours(case) for case in study.cases}, engines.peers(first)
    sparse8.set_num_threads(1)
    found = Scores({}, {}, {})
    for at, (title, unseen) in enumerate(study.scored.items()):
        token_ids = first.tokenize(unseen(), study.max_tokens)
        with_peers = PLOTTED_PEERS if study.is_plotted and not at else ()
        scored = {name: list(peers[name].values())[-1] for name in with_peers} | ours
        answers = _answers(scored, token_ids)
        exact = speed.float_answers(first, token_ids)
        for name, y in answers.items():
            found.agreements.setdefault(name, {})[title] = speed.fidelity(first, y, exact).agreement
        if title == WHOLE_REVIEWS:
            labels = list(texts.labelled_whole_reviews().values())
            for name, y in (answers | {"float": exact}).items():
                found.accuracies[name] = float(np.mean(y.argmax(axis=1) == labels))

    timed = [
        speed.time_workload(ours, peers, first.tokenize(x)) for x in workloads.timed().values()
    ]
    for name in *ours, *peers:
        ratios = (min(seconds[peer] for peer in peers) / seconds[name] for seconds in timed)
        found.speedups[name] = geometric_mean(ratios)
    return found


def _answers(scored, token_ids):
    with ThreadPoolExecutor(usable_cores()) as pool:
        answers = pool.map(lambda engine: speed.singly(engine, token_ids), scored.values())
        return dict(zip(scored, answers, strict=True))


def rows(study, found):
    for case in study.cases:
        yield case.title, "Speed", f"**{found.speedups[case.title]:.2f}x**"
        agreements = found.agreements[case.title].items()
        yield case.title, "Agreement", "; ".join(f"{x:.1%} on {title}" for title, x in agreements)
        if right := found.accuracies:
            yield case.title, "Accuracy", f"{right[case.title]:.2%}; float {right['float']:.2%}"
        if case.flags:
            yield case.title, "Result", _description(case)


def _description(case):
    path = compressed(case)
    report = sparse8.load(path).card["report"]
    parts = [f"{report['sparsity']:.0%} sparse" if report["pruned"] else "not pruned"]
    if cascade := report["cascade"]:
        parts.append(f"{cascade['close_calls']:.0%} close calls")
    return ", ".join([*parts, f"{path.stat().st_size / 1e6:.0f} MB"])
