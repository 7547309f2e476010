"""A pruned model that sends its close calls to the unpruned one."""

import pickle

import numpy as np
import onnx
import pytest

import sparse8
from sparse8 import formats
from sparse8.compression.search import trials
from sparse8.compression.search.cascade import joined
from sparse8.runtime import build
from tests.compression.models import relative, run, tokens
from tests.compression.pipelines import Clock, compressed, pipeline_of
from tests.compression.transformers import transformer
from tests.layers import assert_same

SAMPLES, NEW = tokens(1500), tokens(400, seed=1)
REAL = NEW["attention_mask"] == 1
CLASSIFIER = transformer("classify", gain=0.3)


@pytest.fixture(scope="module", params=["classify", "tag"])
def cascade(request):
    pipeline = pipeline_of(transformer(request.param), SAMPLES, min_agreement=0.95)
    return pipeline._search.cascade(pipeline.at([0.95]), pipeline.at([0]))


def searched(agreement, **options):
    return compressed(CLASSIFIER, SAMPLES, min_agreement=agreement, target="avx2", **options)


def scores(result, inputs=NEW):
    return build(result.state)(inputs)["logits"]


def are_close(cascade, first=None):
    ordered = np.sort(scores(cascade.pruned) if first is None else first)
    gaps = ordered[..., -1] - ordered[..., -2]
    return (gaps if gaps.ndim == 1 else np.where(REAL, gaps, np.inf).min(1)) < cascade.least_margin


def test_close_calls_get_the_unpruned_models_bits_and_the_rest_the_pruned_ones(cascade):
    found, close = scores(joined(cascade)), are_close(cascade)
    assert 0 < close.mean() == pytest.approx(cascade.share, abs=0.1)
    assert_same(found[close], scores(cascade.unpruned)[close])
    assert_same(found[~close], scores(cascade.pruned)[~close])
    assert cascade.pruned.agreement.agreement < 0.95 < joined(cascade).agreement.agreement


def test_the_unpruned_model_runs_only_for_close_calls(cascade):
    network, close = build(joined(cascade).state), are_close(cascade)
    for rows, runs_both in (~close, False), (close, True):
        steps = network.profile({name: x[rows] for name, x in NEW.items()})
        assert any(step.name.startswith("unpruned.") for step in steps) == runs_both
        assert "onnxruntime" not in {step.kind for step in steps}


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 5)])
def test_samples_with_no_tokens(cascade, shape):
    assert not scores(joined(cascade), dict.fromkeys(NEW, np.zeros(shape, np.int64))).any()


def test_the_two_models_share_their_table(cascade):
    constants = joined(cascade).state.model.graph.initializer
    assert sum("table" in each.name for each in constants) == 1


def test_it_survives_each_format(cascade, tmp_path):
    network = build(joined(cascade).state)
    copies = [pickle.loads(pickle.dumps(network))]
    for name in "m.safetensors", "m.onnx":
        sparse8.save(network, tmp_path / name)
        copies.append(sparse8.load(tmp_path / name))
    for copy in copies:
        assert_same(copy(NEW)["logits"], network(NEW)["logits"])
        assert "onnxruntime" not in {step.kind for step in copy.profile(NEW)}


def test_onnx_runtime_makes_the_same_choice(cascade):
    first, second, found = (
        run(onnx.load_from_string(formats.write(each.state, "onnx")), NEW)[0]
        for each in (cascade.pruned, cascade.unpruned, joined(cascade))
    )
    close = are_close(cascade, first)
    assert 0 < close.mean() < 1
    np.testing.assert_allclose(found[close], second[close], atol=1e-4)
    np.testing.assert_allclose(found[~close], first[~close], atol=1e-4)


def test_a_graph_that_only_looks_like_one_is_run_as_it_is_written(cascade):
    state = joined(cascade).state
    model = onnx.ModelProto.FromString(state.model.SerializeToString())
    next(node for node in model.graph.node if node.op_type == "Less").op_type = "Greater"
    few, close = {name: x[:20] for name, x in NEW.items()}, are_close(cascade)[:20]
    found = build(state.replace(model=model))(few)["logits"]
    assert relative(found[close], scores(cascade.pruned, few)[close]) < 0.03
    assert relative(found[~close], scores(cascade.unpruned, few)[~close]) < 0.03


def test_a_second_model_that_is_broadcast_is_run_as_it_is_written(cascade):
    state = joined(cascade).state
    model = onnx.ModelProto.FromString(state.model.SerializeToString())
    best = onnx.helper.make_node("ReduceMax", [model.graph.node[-1].input[1]], ["best"], axes=[-1])
    model.graph.node[-1].input[1] = "best"
    model.graph.node.insert(len(model.graph.node) - 1, best)
    close = {name: x[are_close(cascade)][:5] for name, x in NEW.items()}
    expected = scores(cascade.unpruned, close).max(-1, keepdims=True).repeat(3, -1)
    assert relative(build(state.replace(model=model))(close)["logits"], expected) < 0.05


def test_a_search_keeps_its_target_on_new_samples_with_a_cascade_or_without():
    with_one, without = (searched(0.975, no_cascade=it) for it in (False, True))
    assert (bool(with_one.cascade), without.cascade) == (True, None)
    assert with_one.sparsity > without.sparsity
    for result in with_one, without:
        assert np.mean(scores(result).argmax(1) == run(CLASSIFIER, NEW)[0].argmax(1)) > 0.96


def test_there_is_none_where_pruning_alone_is_as_quick_or_the_scores_count():
    easy = searched(0.5)
    assert (easy.cascade, easy.sparsity > 0.9) == (None, True)
    assert not searched(0.975, max_error=0.05).cascade


def test_recovery_sets_the_margin_again(monkeypatch):
    monkeypatch.setattr("sparse8.compression.pipeline.time", Clock())
    result = searched(0.975, recover=0.5)
    assert result.distilled.steps
    assert result.agreement.agreement > 0.975


@pytest.mark.parametrize("best", [50, 68, 80, 87, 92, 95])
def test_the_descent_finds_the_quickest(best):
    assert trials.by_descent(int, lambda percent: 0.2 + abs(percent - best) / 40) == best
