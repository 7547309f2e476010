"""Times every engine on each workload, in turns, and scores its answers against float."""

from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import sparse8
from benchmarks.models import engines, workloads, zoo
from sparse8.runtime import usable_cores

OURS, TWO_THREADS = "sparse8", "sparse8, two threads"
FEWEST_ROUNDS, SECONDS_A_WORKLOAD = 6, 1.0
#: A peer's way of running that is this much slower than its best leaves after the first round.
#: After the second, so does a peer that is this much slower than the fastest.
HOPELESS = 1.3
#: A batch size that makes a peer compute this many times the real tokens is not tried.
MOST_PADDED = 1.6
#: A quicker call is made twice, because the others have emptied the caches.
WARMED_BELOW_SECONDS = 0.05
NEIGHBOURS = 10
#: A reranker's pairs come query by query, with this many documents for each.
DOCUMENTS = 100


class Fidelity(NamedTuple):
    """How close an engine's answers are to the float model's."""

    agreement: float
    relative_error: float


class Result(NamedTuple):
    #: By workload, and then by engine.
    seconds: dict[str, dict[str, float]]
    fidelity: dict[str, Fidelity]


def measure(case):
    ours, peers = engines.ours(case), engines.peers(case)
    sparse8.set_num_threads(1)
    token_ids = case.tokenize(workloads.scored())
    exact = float_answers(case, token_ids)
    # A peer's forms have the same int8 weights, so its last one stands for all.
    scored = {OURS: ours} | {name: list(forms.values())[-1] for name, forms in peers.items()}
    answers = {name: singly(engine, token_ids) for name, engine in scored.items()}
    # Scoring comes first, because it also lets OpenVINO compile for most lengths.
    seconds = {
        title: time_workload({OURS: ours}, peers, case.tokenize(texts), with_two_threads=True)
        for title, texts in workloads.timed().items()
    }
    return Result(seconds, {name: fidelity(case, y, exact) for name, y in answers.items()})


def singly(engine, token_ids):
    return np.concatenate([engine([ids]) for ids in token_ids])


def float_answers(case, token_ids):
    def build(path):
        np.save(path, singly(engines.float_model(case), token_ids))

    name = f"{case.model}-float-answers-{sum(map(sum, token_ids))}"  # other texts, another file
    return np.load(zoo.cached(name, build, ".npy"))


def fidelity(case, answers, exact):
    if case.task in ("classify", "tag"):
        found, expected = answers.argmax(1), exact.argmax(1)
        # A tagger is judged on the tokens that either model marks. Its label 0 is "O".
        counts = (found != 0) | (expected != 0) | (case.task == "classify")
        agreement = np.mean((found == expected)[counts])
    else:
        best = _neighbours if case.task == "embed" else _best_documents
        kept = map(np.intersect1d, best(answers), best(exact))
        agreement = np.mean([len(each) for each in kept]) / NEIGHBOURS
    error = np.linalg.norm(answers - exact) / np.linalg.norm(exact)
    return Fidelity(float(agreement), float(error))


def _neighbours(embeddings):
    similarity = embeddings @ embeddings.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity)[:, :NEIGHBOURS]


def _best_documents(scores):
    return np.argsort(-scores.reshape(-1, DOCUMENTS))[:, :NEIGHBOURS]


def feedings(token_ids):
    """The ways to batch these texts that a peer is tried with."""
    sizes = sorted({min(size, len(token_ids)) for size in workloads.PEER_BATCH_SIZES})
    for size in sizes:
        batches = workloads.sorted_batches(token_ids, size)
        computed = sum(len(batch) * len(batch[-1]) for batch in batches)
        if computed <= MOST_PADDED * sum(map(len, token_ids)):
            yield size, batches


def _run(engine, batches):
    for batch in batches:
        engine(batch)


def time_workload(ours, peers, token_ids, with_two_threads=False):
    """Median seconds by name: each of `ours` on one padded batch, and each peer at its best."""
    if with_two_threads and usable_cores() > 1:
        ours = ours | {TWO_THREADS: ours[OURS]}
    calls = {(name,): partial(engine, token_ids) for name, engine in ours.items()}
    for name, forms in peers.items():
        for form, engine in forms.items():
            for size, batches in feedings(token_ids):
                calls[name, form, size] = partial(_run, engine, batches)

    times = {key: [] for key in calls}
    rounds, end = 0, perf_counter() + SECONDS_A_WORKLOAD
    while rounds < FEWEST_ROUNDS or perf_counter() < end:
        for key, call in calls.items():
            sparse8.set_num_threads(2 if key == (TWO_THREADS,) else 1)
            if rounds and times[key][-1] < WARMED_BELOW_SECONDS:
                call()
            start = perf_counter()
            call()
            times[key].append(perf_counter() - start)
        rounds += 1
        if rounds <= 2:
            best = {key: min(times[key]) for key in calls if key[0] in peers}
            kept = _near_own_best(best) if rounds == 1 else _finalists(best)
            calls = {key: call for key, call in calls.items() if key in kept or key not in best}
    # The first round only warms up.
    medians = {key: median(each[1:]) for key, each in times.items() if each[1:]}
    return {name: min(_of_engine(medians, name).values()) for name in (*ours, *peers)}


def _of_engine(seconds, name):
    return {key: each for key, each in seconds.items() if key[0] == name}


def _near_own_best(seconds):
    return [
        key
        for key, each in seconds.items()
        if each < HOPELESS * min(_of_engine(seconds, key[0]).values())
    ]


def _finalists(seconds):
    """The best way of each peer that is near the fastest."""
    best = {min(_of_engine(seconds, key[0]), key=seconds.get) for key in seconds}
    return [key for key in best if seconds[key] < HOPELESS * min(seconds.values())]
