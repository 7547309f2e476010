import tracemalloc

import numpy as np
import pytest

import sparse8
from sparse8.compression.evaluate.agreement import agreement
from sparse8.compression.prune.blocks import largest_blocks
from sparse8.compression.whole import Request
from sparse8.errors import ParameterError, TensorError
from tests.compression.whole.models import (
    encoder,
    features,
    job_of,
    matrix,
    mlp,
    model_of,
    normal,
    relative,
    run,
    tokens,
)

ROWS = {"x": features(600)}


def fresh_error(model, result, inputs):
    return relative(result.runner(inputs)[0], run(model, inputs)[0])


@pytest.mark.parametrize("sparsity", [0.1, 0.5, 0.8, 0.95])
def test_the_sparsity_is_of_all_large_layers_together(sparsity):
    job = job_of(mlp(), ROWS, sparsity)
    states = job.run().definition
    kept = sum(np.prod(x.to_dense().shape) * (1 - x.sparsity) for x in states)
    assert 1 - kept / (32 * 96 + 96 * 64 + 64 * 20) == pytest.approx(sparsity, abs=0.01)


def test_it_has_far_less_error_than_pruning_a_layer_at_a_time():
    model, x, new = mlp(), ROWS["x"], {"x": features(300, seed=1)}
    job = job_of(model, ROWS, 0.8, block=(1, 4))
    layers = []
    for layer, activation in zip(job.graph.layers.values(), ("relu", "relu", "none"), strict=True):
        layers.append(
            sparse8.compress(layer.weight, layer.bias, calibration=x, activation=activation)
        )
        x = layers[-1](x)
    apart = relative(sparse8.Model(layers)(new["x"]), run(model, new)[0])
    result = job.run()
    assert fresh_error(model, result, new) < 0.75 * apart
    assert result.error == pytest.approx(fresh_error(model, result, new), rel=0.25)


def test_sparsity_goes_where_the_output_does_not_feel_it():
    text = """two (float[n, 32] x) => (float[n, 32] y) {
        a = MatMul(x, loud) b = MatMul(x, quiet) c = Tanh(b) d = Mul(c, little) y = Add(a, d)
    }"""
    model = model_of(text, loud=matrix(32, 32), quiet=matrix(32, 32, 1), little=0.001)
    layers = job_of(model, {"x": normal(300, 32)}, 0.45).run().definition.layers
    assert layers["loud"].sparsity < 0.01 < 0.85 < layers["quiet"].sparsity


def test_neurons_that_repeat_others_are_removed():
    model = mlp(first=np.tile(matrix(32, 16), 6), bias=np.tile(normal(16), 6))
    result = job_of(model, {"x": normal(2000, 32)}, 0.7).run()
    assert result.definition[0].out_features <= 32
    assert result.error < 0.1


@pytest.mark.parametrize("samples", [ROWS, None])
def test_sparsity_0_only_quantizes(samples):
    job = job_of(mlp(), samples, 0)
    result = job.run()
    for state, layer in zip(result.definition, job.graph.layers.values(), strict=True):
        steps = state.weight_scales[:, None]
        assert (abs(state.to_dense() * steps - layer.weight) <= 0.501 * steps).all()
    assert result.error < 0.03


@pytest.mark.parametrize("sparsity", [None, 0.85])
def test_zeros_stay_zero(sparsity):
    weights = {"first": matrix(32, 96), "second": matrix(96, 64), "third": matrix(64, 20)}
    weights = {name: w * largest_blocks(w.T, (1, 4), 0.7).T for name, w in weights.items()}
    states = job_of(mlp(**weights), ROWS, sparsity).run().definition
    for state, weight in zip(states, weights.values(), strict=True):
        assert not state.to_dense()[weight.T == 0].any()
        assert sparsity or state.sparsity == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("ending", ["first", "tokens"])
def test_padding_has_no_say(ending):
    results = [job_of(encoder(ending), tokens(300, padding=it), 0.6).run() for it in (0, 7)]
    for name, layer in results[0].layers.items():
        np.testing.assert_array_equal(
            layer.state.to_dense(), results[1].layers[name].state.to_dense()
        )
    assert results[0].outputs == results[1].outputs


def test_max_error_finds_a_sparsity_near_the_limit():
    strict, loose = (job_of(mlp(), ROWS, max_error=limit).run() for limit in (0.1, 0.25))
    assert 0.07 < strict.error <= 0.1 < 0.18 < loose.error <= 0.25
    assert 0 < strict.sparsity < loose.sparsity
    with pytest.raises(ParameterError, match="the error of quantizing with no pruning"):
        job_of(mlp(), ROWS, max_error=1e-4).run()


class Clock:
    """Moves a second each time that it is read, and may press Ctrl-C."""

    def __init__(self, stop=None):
        self.now, self.stop = 0, stop

    def monotonic(self):
        self.now += 1
        if self.now == self.stop:
            raise KeyboardInterrupt
        return self.now


@pytest.mark.parametrize("stop", [None, 200])
def test_recovery_lowers_the_error_and_keeps_the_zeros(monkeypatch, stop):
    monkeypatch.setattr("sparse8.compression.pruner.time", Clock(stop))
    model, new = encoder("tokens"), tokens(100, seed=1)
    new["attention_mask"][:] = 1
    new["input_ids"] += new["input_ids"] == 0
    job = job_of(model, tokens(400), 0.85)
    before = job.run()
    after = job.recovered(before, 5)
    assert after.pruned.recovery.interrupted == bool(stop)
    assert fresh_error(model, after, new) < 0.95 * fresh_error(model, before, new)
    assert job.removed(after) >= job.removed(before) - 0.002


def test_recovery_that_goes_astray_keeps_the_best_state(monkeypatch):
    monkeypatch.setattr("sparse8.compression.pruner.time", Clock())
    monkeypatch.setattr("sparse8.compression.distill.distillation._MOST_OF_THE_ERROR", 1e4)
    monkeypatch.setattr("sparse8.compression.distill.distillation._LEARNING_RATE", 1e4)
    monkeypatch.setattr("sparse8.compression.distill.learner._LARGEST_STEP", 10)
    job = job_of(mlp(), ROWS, 0.7)
    before = job.run()
    assert job.recovered(before, 1).error == before.error


def test_features_of_very_different_sizes_are_levelled():
    sizes = np.logspace(-2, 4, 32, dtype=np.float32)
    model, rows = mlp(first=matrix(32, 96) / sizes[:, None]), {"x": (ROWS["x"] + 3) * sizes}
    assert job_of(model, rows, 0, needs_chain=True).run().error > 0.3
    result = job_of(model, rows, 0).run()
    assert [name for name, layer in result.layers.items() if layer.levelling] == ["first"]
    assert result.error < 0.03


@pytest.mark.parametrize("outlier", [0, 300])
def test_a_large_table_is_stored_in_8_bits_unless_that_hurts(outlier):
    text = """lookup (int64[n] ids) => (float[n, 32] y) {
        a = Gather(table, ids) b = Mul(a, gains) y = MatMul(b, w)
    }"""
    table, gains = normal(8192, 32), np.ones(32)
    table[:, 0], gains[0] = outlier, 0
    model = model_of(text, table=table, gains=gains, w=matrix(32, 32))
    result = job_of(model, {"ids": np.arange(500)}, 0).run()
    stored = sum(tensor.ByteSize() for tensor in result.definition.model.graph.initializer)
    assert (stored < table.nbytes / 3) == (not outlier)
    assert result.error < 0.02


def test_a_fixed_batch_size():
    job = job_of(mlp(batch=1), ROWS, 0.5)
    assert job.run().error < 0.1


def test_repeated_samples_are_not_both_fitted_and_held_out():
    samples = job_of(mlp(), {"x": np.tile(features(100), (3, 1))}).samples
    fit, held = (
        {x.tobytes() for b in part for x in b["x"]} for part in (samples.fit, samples.held_out)
    )
    assert (len(fit), len(held), len(fit | held)) == (80, 20, 100)


def test_memory_does_not_grow_with_the_samples():
    job_of(mlp(), ROWS, 0.5).run()  # what is loaded once
    peaks = []
    for count in (12_000, 48_000):
        job = job_of(mlp(), {"x": features(count)}, 0.5)
        tracemalloc.start()
        job.run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {name: x[:19] for name, x in s.items()}, "19 distinct samples; at least 20"),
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
        job_of(encoder(), change(tokens(100)))


def test_too_few_rows_for_the_widest_layer():
    with pytest.raises(TensorError, match=r"give 20 rows.* at least 24"):
        job_of(mlp(), {"x": features(25)}, 0.5).run()


@pytest.mark.parametrize(
    "fields", [{"sparsity": 1}, {"max_error": 0}, {"minutes": -1}, {"minutes": float("nan")}]
)
def test_bad_requests(fields):
    with pytest.raises(ParameterError):
        Request(**fields)


def test_agreement_is_in_the_tasks_terms():
    exact, found = np.array([[3.0, 4], [0, 1]]), np.array([[4.0, 3], [0, 1]])

    def of(name, ours=found, theirs=exact):
        return agreement(name, [ours], [theirs], [{}])

    assert of("logits").measure == ("same_label", 0.5)
    assert of("logits").error == pytest.approx((2 / 26) ** 0.5)
    assert of("embedding").measure == ("cosine", pytest.approx(0.98))
    assert of("y", np.array([1, 2]), np.array([1, 3])).measure == ("same_label", 0.5)
    ranks = of("y", np.array([1.0, 5, 2]), np.array([1.0, 2, 3]))
    assert ranks.measure == ("rank_correlation", pytest.approx(0.5))
    assert of("logits").is_poor
    assert not of("embedding").is_poor
