"""Fewer and narrower attention heads."""

from itertools import product

import numpy as np
import pytest

import sparse8
from sparse8.compression import FloatModel, Options, Pipeline, Samples
from sparse8.compression.float_graph.attention_blocks import find_attention_blocks
from sparse8.compression.prune.cost_model import CostModel
from sparse8.compression.prune.linear_algebra import Spectrum, inverse_of
from sparse8.errors import ParameterError
from sparse8.kernels.cpu import PATHS
from sparse8.runtime import build
from tests.compression.models import WORDS, matrix, normal, relative, run, tokens
from tests.compression.pipelines import Clock, answer, compressed, pipeline_of
from tests.compression.transformers import HEAD_WIDTH, HEADS, WIDTH, transformer

SAMPLES, NEW = tokens(500), tokens(100, seed=1)
REAL = NEW["attention_mask"] == 1


def error_of(model, result):
    return relative(answer(result, NEW)[REAL], run(model, NEW)[0][REAL])


@pytest.mark.parametrize(
    ("scores", "may_lose_heads"),
    [
        ("plain", [True, True]),
        ("a bias for each head", [False, False]),
        ("a mask in the first block's shape", [False, False]),
    ],
)
def test_what_may_be_resized(scores, may_lose_heads):
    model = FloatModel.of_onnx(transformer(scores=scores))
    blocks = find_attention_blocks(model.graph, model.program, NEW)
    assert [block.may_lose_heads for block in blocks] == may_lose_heads
    assert blocks[1].layers == ("query1", "key1", "value1", "out1")
    assert blocks[1].shape == (HEADS, HEAD_WIDTH, HEAD_WIDTH)


@pytest.mark.parametrize(
    ("scores", "counts"), [("a bias for each head", {HEADS}), ("a scale from the width", set())]
)
def test_a_graph_that_depends_on_its_heads_still_answers_well(scores, counts):
    model = transformer(scores=scores)
    result = compressed(model, SAMPLES, 0.5)
    assert {shape.heads for shape in result.fitted.heads.values()} == counts
    assert error_of(model, result) < 0.25


def test_sorting_the_channels_changes_no_answer():
    pipeline = pipeline_of(transformer(), SAMPLES, 0.5)
    before, after = pipeline.model.graph.layers, pipeline._pruner._survey.layers
    assert relative(after["key0"].weight, before["key0"].weight) > 0.5
    found = pipeline.model.program.run(after, NEW, ["logits"])["logits"]
    assert relative(found, run(transformer(), NEW)[0]) < 1e-4


def test_heads_and_channels_that_do_nothing_go_first():
    is_used = np.repeat([0, 1, 0, 1], HEAD_WIDTH)[:, None] + 1e-4
    low_rank = np.hstack([matrix(WIDTH, 8, n) @ matrix(8, HEAD_WIDTH, n) for n in range(HEADS)])
    model = transformer(out0=matrix(HEADS * HEAD_WIDTH, WIDTH) * is_used, key0=low_rank)
    result = compressed(model, SAMPLES, 0.6)
    first = next(shape for block, shape in result.fitted.heads.items() if "key0" in block.layers)
    assert (first.heads, first.key_width) == (2, 16)
    assert result.state.layers["query0"].out_features == 32
    assert result.sparsity == pytest.approx(0.6, abs=0.01)
    assert error_of(model, result) < 0.15


def test_a_resized_model_compiles_and_survives_each_format(tmp_path):
    model = transformer()
    result = compressed(model, SAMPLES, 0.85)
    network = build(result.state)
    assert result.fitted.heads
    assert "onnxruntime" not in {step.kind for step in network.profile(NEW)}
    for name in "m.safetensors", "m.onnx":
        sparse8.save(network, tmp_path / name)
        found = sparse8.load(tmp_path / name)(NEW)["logits"]
        assert relative(found[REAL], network(NEW)["logits"][REAL]) < 0.02


@pytest.mark.parametrize("key_width", [16, 48, 20])
def test_keys_and_values_of_different_widths_at_each_kernels_length(key_width):
    inner = HEADS * key_width
    names = "query0", "key0", "query1", "key1"
    weights = {name: matrix(WIDTH, inner, seed) for seed, name in enumerate(names)}
    model = transformer(**weights, query_bias=normal(inner), split=[0, 0, HEADS, key_width])
    state = compressed(model, tokens(100), 0).state
    for in_int8, length in product([False, True], [5, 40, 70]):
        ids = np.random.default_rng(length).integers(1, WORDS, (2, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        metadata = state.metadata.model_copy(update={"int8_attention": in_int8})
        network = build(state.replace(metadata=metadata))
        assert "onnxruntime" not in {step.kind for step in network.profile(inputs)}
        assert relative(network(inputs)["logits"], run(model, inputs)[0]) < 0.04


def test_recovery_trains_a_resized_model(monkeypatch):
    monkeypatch.setattr("sparse8.compression.pipeline.time", Clock())
    pipeline = pipeline_of(transformer(), SAMPLES, 0.85)
    before = pipeline.run()
    after = pipeline.distilled(before, 2)
    assert after.fitted.heads == before.fitted.heads != {}
    assert after.distilled.best < after.distilled.before < 2 * before.agreement.error**2


def test_a_modules_attention_keeps_its_sizes():
    model, options = FloatModel.of_onnx(transformer()), Options.parse(0.85)
    result = Pipeline(model, Samples([SAMPLES]), options, layers_only=True).run()
    assert result.state.layers["query0"].out_features == HEADS * HEAD_WIDTH


def test_the_result_does_not_depend_on_the_cores(monkeypatch):
    def weights(cores):
        monkeypatch.setattr("sparse8.compression.parallel.get_num_threads", lambda: cores)
        return compressed(transformer(), SAMPLES, 0.7).fitted.layers["narrow1"].weight

    assert relative(weights(1), weights(3)) < 1e-3


def test_the_target_sets_the_prices_whatever_this_cpu_is(monkeypatch):
    def time(local, **options):
        monkeypatch.setattr("sparse8.compression.pipeline.cpu_path", lambda: local)
        return pipeline_of(transformer(), SAMPLES, 0.7, **options)._pruner.allocation(0.7).time

    assert time("avx512vnni", target="avx2") == time("avx2") > 1.5 * time("avx512vnni")
    with pytest.raises(ParameterError, match=r"target is 'gpu'.*avx512vnni"):
        Options.parse(target="gpu")


def test_every_cpu_path_has_prices():
    for path in PATHS:
        times = CostModel(path).layer((768, 768), "none", (8, 16))
        assert times[0] > 2 * times[90] > 0


def test_a_wide_covariances_inverse_and_spectrum():
    x = normal(3000, 40) @ matrix(40, 1100) + 0.3 * normal(3000, 1100)
    covariance = x.T @ x / len(x) + np.float32(0.01) * np.eye(1100, dtype="f4")
    exact = np.linalg.eigvalsh(covariance)
    assert relative(inverse_of(covariance), np.linalg.inv(covariance)) < 1e-3
    values, vectors, rest = Spectrum.of(covariance)
    np.testing.assert_allclose(values[-40:], exact[-40:], rtol=1e-3)
    assert relative(covariance @ vectors[:, -40:], vectors[:, -40:] * values[-40:]) < 1e-3
    assert rest == pytest.approx(exact[: -len(values)].mean(), rel=0.1)
