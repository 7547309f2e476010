from functools import partial

import numpy as np
import onnx
import pytest

from sparse8.compression.calibration import texts
from sparse8.compression.evaluate import baselines
from sparse8.compression.evaluate.agreement import measure
from sparse8.compression.evaluate.tasks import Task
from sparse8.compression.onnx_file import OnnxFile
from tests.compression.models import (
    encoder,
    features,
    matrix,
    model_of,
    normal,
    relative,
    tokens,
)
from tests.compression.pipelines import pipeline_of


def of(kind, ours, reference, **settings):
    sides = ({"y": list(map(np.asarray, side))} for side in (ours, reference))
    return measure(Task({"y": kind}, **settings), *sides)


def test_a_classifier_is_judged_by_its_label():
    found = of("classify", [[4.0, 3], [0, 1.0]], [[3.0, 4], [0, 1.0]])
    assert (found.measure, found.agreement) == ("same_label", 0.5)
    assert found.error == pytest.approx((2 / 26) ** 0.5)


def test_a_multi_label_classifier_is_judged_by_its_whole_set():
    ours, reference = [[5, 0.1, -2], [5, 1.0, -2]], [[5, -0.1, -2], [4, 2.0, -1]]
    assert of("classify", ours, reference).agreement == 1
    assert of("multi-label", ours, reference).agreement == 0.5
    assert of("multi-label", [[0.6, 0.4]], [[0.6, 0.6]]).agreement == 0


@pytest.mark.parametrize("outside", [0, None])
def test_a_tagger_is_judged_on_the_tokens_that_either_model_marks(outside):
    ours, reference = [0] * 96 + [1, 0, 2, 1], [0] * 96 + [1, 1, 0, 2]
    found = of("tag", [np.eye(3)[ours]], [np.eye(3)[reference]], outside=outside)
    assert found.agreement == 0.25


def test_a_span_ends_no_earlier_than_it_starts():
    def side(starts, ends):
        return {"start_logits": [np.float32(starts)], "end_logits": [np.float32(ends)]}

    task = Task({"start_logits": "answer", "end_logits": "answer"})
    reference = side([0, 5, 0, 6], [0, 0, 9, 0])
    assert measure(task, side([0, 5, 0, 0], [0, 0, 9, 0]), reference).agreement == 1
    assert measure(task, side([9, 5, 0, 6], [0, 0, 9, 0]), reference).agreement == 0


def test_an_embedder_is_judged_by_its_neighbours_where_the_cosine_hides_the_loss():
    reference = 5 + normal(200, 16) / 4
    ours = reference + normal(200, 16, seed=1) / 6

    def neighbours(x):
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
        return map(set, np.argsort(-(x.astype(float) @ x.T))[:, 1:11])

    kept = [len(a & b) / 10 for a, b in zip(neighbours(ours), neighbours(reference), strict=True)]
    found = of("embed", ours, reference)
    assert found.error < 0.04
    assert found.agreement == pytest.approx(np.mean(kept), abs=0.002)
    assert found.agreement < 0.6


def test_a_reranker_is_judged_by_each_querys_best_ten():
    reference = np.tile(np.arange(100.0), 2)
    ours = reference + 3
    ours[[99, 98, 97]] = 0
    found = of("rerank", ours[:, None], reference[:, None], documents=100)
    assert found.agreement == 0.85
    assert found.details["score_shift"] == pytest.approx((197 * 3 + 294) / 200)


def test_a_rerankers_queries_are_set_against_many_documents_and_never_fitted_on():
    pairs = [(f"query {at % 50}", f"document {at}") for at in range(300)]
    ranked, each, rest = texts.rankings(pairs, 0.2)
    queries = {query for query, _ in ranked}
    assert (each, len(queries), len(set(ranked)), len(rest)) == (100, 10, 1000, 320)
    assert queries.isdisjoint(query for query, _ in rest)
    assert {document for _, document in ranked}.isdisjoint(document for _, document in rest)
    assert {pair for pair in pairs if pair[0] in queries} <= set(ranked)


@pytest.mark.parametrize("kind", ["classify", "embed", "other"])
def test_an_output_that_is_not_a_number_does_not_agree(kind):
    reference = normal(100, 4)
    assert of(kind, reference * np.nan, reference).agreement < 0.4


@pytest.mark.parametrize(("kind", "shape"), [("classify", (3,)), ("tag", (9, 3)), ("other", (3,))])
def test_the_uncertainty_covers_the_truth_and_is_no_wider_than_it_must_be(kind, shape):
    random = np.random.default_rng(0)

    def draw(count):
        reference = random.normal(size=(count, *shape))
        noise = random.normal(size=reference.shape).T * random.uniform(0, 0.4, count)
        return of(kind, reference + noise.T, reference, outside=0)

    truth, draws = draw(10_000).agreement, [draw(150) for _ in range(60)]
    assert sum(abs(each.agreement - truth) > each.uncertainty for each in draws) <= 2
    spread = np.std([each.agreement for each in draws])
    assert np.mean([each.uncertainty for each in draws]) < 4 * spread


@pytest.mark.parametrize(
    ("name", "last", "stated", "expected"),
    [
        ("y", "Identity", None, "one_minus_relative_error"),
        ("y", "Identity", "classify", "same_label"),
        ("y", "Softmax", None, "same_label"),
        ("y", "Sigmoid", None, "same_label_set"),
        ("logits", "Identity", None, "same_label"),
        ("logits", "Identity", "multi-label", "same_label_set"),
        ("embedding", "Tanh", None, "same_neighbours"),
    ],
)
def test_the_graph_or_the_user_names_the_task(name, last, stated, expected):
    text = f"m (float[n, 32] x) => (float[n, 6] {name}) {{ a = MatMul(x, w) {name} = {last}(a) }}"
    pipeline = pipeline_of(model_of(text, w=matrix(32, 6)), {"x": features(200)}, 0, task=stated)
    assert pipeline.run().agreement.measure == expected


@pytest.mark.parametrize("stated", [None, "classify"])
def test_one_probability_for_each_sample_is_cut_at_a_half(stated):
    text = """m (float[n, 32] x) => (float[n] y) {
        a = MatMul(x, w) b = Sigmoid(a) y = Squeeze(b, last)
    }"""
    model, rows = model_of(text, w=matrix(32, 1), last=[1]), {"x": normal(1000, 32)}
    assert 0.6 < pipeline_of(model, rows, 0.75, task=stated).run().agreement.agreement < 0.95


def test_a_large_offset_does_not_let_a_search_ruin_a_regressor():
    text = "m (float[n, 32] x) => (float[n, 16] y) { a = MatMul(x, w) y = Add(a, offset) }"
    model = model_of(text, w=matrix(32, 16), offset=np.full(16, 1000.0))
    found = pipeline_of(model, {"x": normal(1000, 32)}, min_agreement=0.97).run().agreement
    assert found.details["centred_error"] <= 0.09


def test_a_classifier_holds_out_what_the_fit_does_not_need():
    split = pipeline_of(encoder(), tokens(3000), 0.5).split
    assert split.held_out.sample_count >= 1400


def test_onnx_runtimes_int8_is_right_where_eight_bit_weights_would_saturate():
    text = "sums (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, weights) }"
    int8 = baselines.Baselines(
        OnnxFile(partial(onnx.save, model_of(text, weights=np.ones((64, 32)))))
    ).int8
    found = int8({"x": np.ones((4, 64), np.float32)})["y"]
    assert relative(found, np.full((4, 32), 64)) < 0.01
