import tracemalloc

import numpy as np
import pytest
from scipy.special import erf

import sparse8
from sparse8.compression import Options
from sparse8.compression.pipeline import AgreementError
from sparse8.compression.prune.blocks import largest_blocks
from sparse8.errors import ParameterError, TensorError
from sparse8.spec.float_layer import FloatLayer
from tests.compression.models import (
    encoder,
    features,
    matrix,
    mlp,
    model_of,
    normal,
    relative,
    run,
    tokens,
)
from tests.compression.pipelines import Clock, answer, compressed, fresh_error, pipeline_of
from tests.compression.samples import activations, float_layer

ROWS = {"x": features(600)}


@pytest.mark.parametrize("sparsity", [0.1, 0.5, 0.8, 0.95])
def test_the_sparsity_is_of_all_large_layers_together(sparsity):
    pipeline = pipeline_of(mlp(), ROWS, sparsity)
    states = pipeline.run().state
    kept = sum(np.prod(x.to_dense().shape) * (1 - x.sparsity) for x in states)
    assert 1 - kept / (32 * 96 + 96 * 64 + 64 * 20) == pytest.approx(sparsity, abs=0.01)


def test_it_has_far_less_error_than_pruning_a_layer_at_a_time():
    model, x, new = mlp(), ROWS["x"], {"x": features(300, seed=1)}
    pipeline = pipeline_of(model, ROWS, 0.8, block=(1, 4))
    layers = []
    for layer, activation in zip(
        pipeline.model.graph.layers.values(), ("relu", "relu", "none"), strict=True
    ):
        layers.append(
            sparse8.compress(layer.weight, layer.bias, 0.8, calibration=x, activation=activation)
        )
        x = layers[-1](x)
    apart = relative(sparse8.Model(layers)(new["x"]), run(model, new)[0])
    result = pipeline.run()
    assert fresh_error(model, result, new) < 0.75 * apart
    assert result.agreement.error == pytest.approx(fresh_error(model, result, new), rel=0.25)


def test_sparsity_goes_where_the_output_does_not_feel_it():
    text = """two (float[n, 32] x) => (float[n, 32] y) {
        a = MatMul(x, loud) b = MatMul(x, quiet) c = Tanh(b) d = Mul(c, little) y = Add(a, d)
    }"""
    model = model_of(text, loud=matrix(32, 32), quiet=matrix(32, 32, 1), little=0.001)
    layers = pipeline_of(model, {"x": normal(300, 32)}, 0.45).run().state.layers
    assert layers["loud"].sparsity < 0.01 < 0.85 < layers["quiet"].sparsity


def test_neurons_that_repeat_others_are_removed():
    model = mlp(first=np.tile(matrix(32, 16), 6), bias=np.tile(normal(16), 6))
    result = pipeline_of(model, {"x": normal(2000, 32)}, 0.7).run()
    assert result.state[0].out_features <= 32
    assert result.agreement.error < 0.1


@pytest.mark.parametrize("samples", [ROWS, None])
def test_sparsity_0_only_quantizes(samples):
    pipeline = pipeline_of(mlp(), samples, 0)
    result = pipeline.run()
    for state, layer in zip(result.state, pipeline.model.graph.layers.values(), strict=True):
        steps = state.weight_scales[:, None]
        assert (abs(state.to_dense() * steps - layer.weight) <= 0.501 * steps).all()
    assert result.agreement.error < 0.03


@pytest.mark.parametrize("sparsity", [None, 0.85])
def test_zeros_stay_zero(sparsity):
    weights = {"first": matrix(32, 96), "second": matrix(96, 64), "third": matrix(64, 20)}
    weights = {name: w * largest_blocks(w.T, (1, 4), 0.7).T for name, w in weights.items()}
    states = pipeline_of(mlp(**weights), ROWS, sparsity).run().state
    for state, weight in zip(states, weights.values(), strict=True):
        assert not state.to_dense()[weight.T == 0].any()
        assert sparsity or state.sparsity == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("ending", ["first", "tokens"])
def test_padding_has_no_say(ending):
    results = [pipeline_of(encoder(ending), tokens(300, padding=it), 0.6).run() for it in (0, 7)]
    for name, layer in results[0].layers.items():
        np.testing.assert_array_equal(
            layer.state.to_dense(), results[1].layers[name].state.to_dense()
        )
    assert results[0].agreement == results[1].agreement


def test_max_error_finds_a_sparsity_near_the_limit():
    strict, loose = (pipeline_of(mlp(), ROWS, max_error=limit).run() for limit in (0.1, 0.25))
    assert 0.07 < strict.agreement.error <= 0.1 < 0.18 < loose.agreement.error <= 0.25
    assert 0 < strict.sparsity < loose.sparsity
    with pytest.raises(ParameterError, match="the error of quantizing with no pruning"):
        pipeline_of(mlp(), ROWS, max_error=1e-4).run()


@pytest.mark.parametrize("stop", [None, 200])
def test_recovery_lowers_the_error_and_keeps_the_zeros(monkeypatch, stop):
    monkeypatch.setattr("sparse8.compression.pipeline.time", Clock(stop))
    model, new = encoder("tokens"), tokens(100, seed=1)
    new["attention_mask"][:] = 1
    new["input_ids"] += new["input_ids"] == 0
    pipeline = pipeline_of(model, tokens(400), 0.85)
    before = pipeline.run()
    after = pipeline.distilled(before, 5)
    assert after.distilled.interrupted == bool(stop)
    assert fresh_error(model, after, new) < 0.95 * fresh_error(model, before, new)
    assert after.sparsity >= before.sparsity - 0.002


def test_recovery_that_goes_astray_keeps_the_best_state(monkeypatch):
    monkeypatch.setattr("sparse8.compression.pipeline.time", Clock())
    monkeypatch.setattr("sparse8.compression.distill.distillation._MOST_OF_THE_ERROR", 1e4)
    monkeypatch.setattr("sparse8.compression.distill.distillation._LEARNING_RATE", 1e4)
    monkeypatch.setattr("sparse8.compression.distill.preconditioned_sgd._LARGEST_STEP", 10)
    pipeline = pipeline_of(mlp(), ROWS, 0.7)
    before = pipeline.run()
    assert pipeline.distilled(before, 1).agreement.error == before.agreement.error


def test_features_of_very_different_sizes_are_smoothed():
    sizes = np.logspace(-2, 4, 32, dtype=np.float32)
    model, rows = mlp(first=matrix(32, 96) / sizes[:, None]), {"x": (ROWS["x"] + 3) * sizes}
    assert pipeline_of(model, rows, 0, needs_chain=True).run().agreement.error > 0.3
    result = pipeline_of(model, rows, 0).run()
    assert [name for name, layer in result.layers.items() if layer.smoothing] == ["first"]
    assert result.agreement.error < 0.03


@pytest.mark.parametrize("outlier", [0, 300])
def test_a_large_table_is_stored_in_8_bits_unless_that_hurts(outlier):
    text = """lookup (int64[n] ids) => (float[n, 32] y) {
        a = Gather(table, ids) b = Mul(a, gains) y = MatMul(b, w)
    }"""
    table, gains = normal(8192, 32), np.ones(32)
    table[:, 0], gains[0] = outlier, 0
    model = model_of(text, table=table, gains=gains, w=matrix(32, 32))
    result = pipeline_of(model, {"ids": np.arange(500)}, 0).run()
    stored = sum(tensor.ByteSize() for tensor in result.state.model.graph.initializer)
    assert (stored < table.nbytes / 3) == (not outlier)
    assert result.agreement.error < 0.02


def test_a_fixed_batch_size():
    pipeline = pipeline_of(mlp(batch=1), ROWS, 0.5)
    assert pipeline.run().agreement.error < 0.1


def test_repeated_samples_are_not_both_fitted_and_held_out():
    samples = pipeline_of(mlp(), {"x": np.tile(features(100), (3, 1))}).split
    fit, held = (
        {x.tobytes() for b in part for x in b["x"]} for part in (samples.fit, samples.held_out)
    )
    assert (len(fit), len(held), len(fit | held)) == (80, 20, 100)


def test_memory_does_not_grow_with_the_samples():
    pipeline_of(mlp(), ROWS, 0.5).run()  # what is loaded once
    peaks = []
    for count in (12_000, 48_000):
        pipeline = pipeline_of(mlp(), {"x": features(count)}, 0.5)
        tracemalloc.start()
        pipeline.run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {name: x[:15] for name, x in s.items()}, "15 distinct samples; at least 16"),
        (lambda s: s | {"input_ids": s["input_ids"][:50]}, "same number of samples"),
        (lambda s: s | {"input_ids": s["input_ids"][:, :5]}, "'length' must be 5"),
        (lambda s: s | {"input_ids": s["input_ids"][..., None]}, r"must be \[any, any\]"),
        (lambda s: s | {"input_ids": s["input_ids"] + 0.5}, "must be int64"),
        (lambda s: s | {"input_ids": s["input_ids"] + 50}, "an id from 0 to 59"),
        (lambda s: s | {"input_ids": s["input_ids"].astype(str)}, "input_ids"),
    ],
)
def test_bad_samples_are_refused_before_the_work(change, message):
    with pytest.raises(TensorError, match=message):
        pipeline_of(encoder(), change(tokens(100)))


def test_too_few_rows_for_the_widest_layer():
    with pytest.raises(TensorError, match=r"give 20 distinct rows.* at least 24"):
        pipeline_of(mlp(), {"x": features(20)}, 0.5).run()


@pytest.mark.parametrize(
    "fields",
    [
        {"sparsity": 1},
        {"max_error": 0},
        {"min_agreement": 97},
        {"task": "sing"},
        {"recover": -1},
        {"recover": float("nan")},
    ],
)
def test_bad_requests(fields):
    with pytest.raises(ParameterError):
        Options.parse(**fields)


@pytest.mark.parametrize("samples", [ROWS, None])
def test_with_no_target_nothing_is_pruned(samples):
    result = compressed(mlp(), samples)
    assert not result.is_pruned
    assert [state.sparsity for state in result.state] == [0, 0, 0]
    assert fresh_error(mlp(), result, {"x": features(300, seed=1)}) < 0.03


@pytest.mark.parametrize("floor", [0.9, 0.97])
def test_min_agreement_prunes_until_it_is_just_kept(floor):
    model, new = encoder(), tokens(4000, seed=1)
    result = compressed(model, tokens(3000), min_agreement=floor)
    same = np.mean(answer(result, new).argmax(1) == run(model, new)[0].argmax(1))
    assert result.sparsity > 0.1
    assert floor <= result.agreement.agreement < floor + (1 - floor) * 0.6
    assert same == pytest.approx(result.agreement.agreement, abs=result.agreement.uncertainty)


def test_min_agreement_prunes_nothing_on_samples_too_few_to_show_it():
    assert not compressed(encoder(), tokens(60), min_agreement=0.97).is_pruned


def test_a_sparsity_that_misses_the_floor_is_refused():
    with pytest.raises(AgreementError, match=r"below the floor of 0\.97"):
        compressed(mlp(), ROWS, 0.95, min_agreement=0.97)
    assert compressed(mlp(), ROWS, 0.95).agreement.agreement < 0.9


def cancelling():
    """Its first layer takes the small differences of large features, which 8 bits can't hold."""
    weight = np.repeat(matrix(16, 96), 2, axis=0) * np.tile([[1], [-1]], (16, 1))
    x = np.repeat(300 * normal(600, 16), 2, axis=1) + ROWS["x"]
    return mlp(first=weight.astype(np.float32)), {"x": x}


def test_the_layer_that_8_bits_harm_stays_in_float():
    model, rows = cancelling()
    assert compressed(model, rows, 0).agreement.agreement < 0.7
    result = compressed(model, rows)
    assert result.precision.float_layers == ("first",)
    assert list(result.state.layers) == ["second", "third"]
    assert fresh_error(model, result, rows) < 0.03


def test_a_layer_in_float_is_not_pruned_and_the_others_are():
    model, rows = cancelling()
    result = compressed(model, rows, min_agreement=0.9)
    assert result.precision.float_layers == ("first",)
    assert result.sparsity > 0.2
    assert fresh_error(model, result, rows) < 0.11


def test_where_no_layer_may_stay_in_float_there_is_no_result():
    with pytest.raises(AgreementError, match="only a network can keep layers in float"):
        compressed(*cancelling(), needs_chain=True)


def test_excluded_layers_stay_dense():
    layers = compressed(encoder(), tokens(300), 0.6, exclude=["up", "d*"]).state.layers
    assert layers["up"].sparsity == layers["down"].sparsity == 0
    assert layers["up"].out_features == 128
    assert layers["query"].sparsity > 0.3
    with pytest.raises(ParameterError, match="matches no layer"):
        compressed(encoder(), tokens(300), 0.6, exclude=["u"])


def test_a_graph_takes_a_sparsity_for_each_layer():
    states = compressed(mlp(), ROWS, [0.25, 0.75, 0]).state
    assert [state.sparsity for state in states] == [0.25, 0.75, 0]


def test_a_network_can_be_static():
    model, new = encoder(), tokens(200, seed=1)
    result = compressed(model, tokens(300), static=True)
    assert all(x.input_scale and not x.dynamic for x in result.state.layers.values())
    assert fresh_error(model, result, new) < 0.05


FIRST = FloatLayer.parse(*float_layer(96, 64), "gelu", "first")
SECOND = FloatLayer.parse(*float_layer(32, 96, seed=5), "none", "second")
ACTIVATIONS = {"input": activations()}


def hidden(x):
    y = x @ FIRST.weight.T + FIRST.bias
    return np.float32(y * (1 + erf(y / 2**0.5)) / 2)


def float_chain(x):
    return hidden(x) @ SECOND.weight.T + SECOND.bias


def test_static_errors_count_the_rounding_of_the_output():
    pipeline = pipeline_of([FIRST, SECOND], ACTIVATIONS, 0, static=True)
    result = pipeline.run()
    x = np.concatenate([batch["input"] for batch in pipeline.split.held_out])
    last = result.state[1]
    y = sparse8.Model.from_state(result.state)(x, output_datatype="UINT8").astype(float)
    expected = relative((y - last.output_zero_point) * last.output_scale, float_chain(x))
    assert result.agreement.error == pytest.approx(expected, rel=1e-3)
    assert expected < 0.08


def test_later_layers_make_up_for_earlier_ones():
    samples, x = activations(), activations(seed=2)
    apart = sparse8.Model(
        [
            sparse8.compress(FIRST.weight, FIRST.bias, 0.8, (1, 4), samples, activation="gelu"),
            sparse8.compress(SECOND.weight, SECOND.bias, 0.3, (1, 4), hidden(samples)),
        ]
    )
    together = answer(compressed([FIRST, SECOND], ACTIVATIONS, [0.8, 0.3]), {"input": x})
    assert relative(together, float_chain(x)) < 0.95 * relative(apart(x), float_chain(x))


def test_a_chain_survives_a_layer_that_never_fires():
    dead = FloatLayer.parse(FIRST.weight, np.full(96, -1e4), "relu", "dead")
    result = compressed([dead, SECOND], ACTIVATIONS, 0.8, static=True)
    np.testing.assert_allclose(answer(result, {"input": activations(1)})[0], SECOND.bias, atol=1e-6)


@pytest.mark.parametrize("max_error", [0.1, 0.3])
def test_for_picked_layers_the_search_stops_one_percent_short_of_too_much(max_error):
    pipeline = pipeline_of([FIRST, SECOND], ACTIVATIONS, max_error=max_error)
    found = pipeline.run()
    next_one = pipeline.at([round(found.sparsity + 0.01, 2)])
    assert found.state[0].sparsity == pytest.approx(found.state[1].sparsity, abs=0.002)
    assert found.agreement.error <= max_error < next_one.agreement.error


def test_outliers_after_a_layer_norm_are_smoothed_once_for_the_layers_that_read_it():
    text = """m (float[n, 32] x) => (float[n, 32] y) {
        h = LayerNormalization(x, gains) a = MatMul(h, one) b = MatMul(h, two) y = Mul(a, b)
    }"""
    gains = np.where(np.arange(32) < 2, 12.0, 1.0)
    weights = {name: matrix(32, 32, at) / gains[:, None] for at, name in enumerate(("one", "two"))}
    model, rows = model_of(text, gains=gains, **weights), {"x": normal(600, 32)}
    smoothed, plain = compressed(model, rows), compressed(model, None)
    assert [node.op_type for node in smoothed.state.model.graph.node].count("Sub") == 1
    assert fresh_error(model, smoothed, rows) < 0.7 * fresh_error(model, plain, rows)


def test_with_no_samples_features_of_very_different_sizes_keep_their_layer_in_float():
    sizes = np.logspace(-1, 4, 32, dtype=np.float32)
    model = mlp(first=matrix(32, 96) / sizes[:, None])
    result = compressed(model, None)
    assert result.precision.float_layers == ("first",)
    assert fresh_error(model, result, {"x": ROWS["x"] * sizes}) < 0.03


def test_with_no_samples_a_fixed_batch_is_judged_on_many():
    assert pipeline_of(encoder(), None).split.held_out.sample_count == 256
    model = encoder()
    for each in *model.graph.input, *model.graph.output:
        each.type.tensor_type.shape.dim[0].dim_value = 3
    assert compressed(model, None).agreement.uncertainty < 0.1


def test_excluded_layers_count_in_the_sparsity_that_is_reported():
    result = compressed(mlp(), ROWS, 0.8, exclude=["second"])
    assert result.sparsity == pytest.approx(0.8 * (32 * 96 + 64 * 20) / (128 * 80 + 256), abs=0.01)


def test_an_exporters_stack_traces_are_not_stored():
    model = encoder()
    for node in model.graph.node:
        node.doc_string = "/home/someone/model.py"
    assert b"/home" not in compressed(model, None).state.model.SerializeToString()
