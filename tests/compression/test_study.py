import numpy as np
import pytest
from scipy.special import erf

import sparse8
from sparse8.compression.study import Study, hold_out
from sparse8.spec.float_layer import FloatLayer
from tests.compression.samples import activations, float_layer, real_weights, relative_error

FIRST = FloatLayer.parse(*float_layer(96, 64), "gelu")
SECOND = FloatLayer.parse(*float_layer(32, 96, seed=5), "none")


def float_chain(x):
    hidden = x @ FIRST.weight.T + FIRST.bias
    return hidden * (1 + erf(hidden / 2**0.5)) / 2 @ SECOND.weight.T + SECOND.bias


def test_held_out_rows_are_never_fitted_even_when_rows_repeat():
    x = activations(100)
    fit, held_out = hold_out(np.concatenate([x, x[::-1]]), 64)
    assert (len(fit), len(held_out)) == (80, 20)
    assert set(map(bytes, fit)) | set(map(bytes, held_out)) == set(map(bytes, x))


@pytest.mark.parametrize(("features", "needed"), [(8, 20), (100, 40), (768, 240)])
def test_the_stated_number_of_rows_is_enough(features, needed):
    layers = [FloatLayer.parse(*float_layer(4, features), "none")]
    with pytest.raises(sparse8.Sparse8Error, match=f"at least {needed},"):
        Study(layers, (1, 4), activations(needed - 1, features))
    assert len(Study(layers, (1, 4), activations(needed, features)).held_out) == needed // 5


def test_errors_are_those_of_the_finished_layer():
    layer = FloatLayer.parse(*float_layer(), "none")
    study = Study([layer], (1, 4), activations())
    trial, x = study.uniform_trial(0.8), study.held_out
    (errors,), (served,) = trial.errors, trial.model.layers

    exact = x @ layer.weight.T + layer.bias
    pruned = x @ real_weights(served).T + served.to_state()["bias"]
    assert errors.total == pytest.approx(relative_error(served(x), exact), rel=1e-4)
    assert errors.pruning == pytest.approx(relative_error(pruned, exact), rel=0.01)
    assert np.hypot(errors.pruning, errors.quantizing) == pytest.approx(errors.total, rel=0.01)

    (unpruned,) = study.uniform_trial(0).errors
    assert unpruned.pruning < 1e-5 < unpruned.quantizing


def test_static_errors_count_the_rounding_of_the_output():
    study = Study([FIRST, SECOND], (1, 4), activations(), static=True)
    trial, x = study.uniform_trial(0), study.held_out
    state = trial.model.layers[1].to_state()
    y = trial.model(x, output_datatype="UINT8").astype(float) - state["output_zero_point"]
    expected = relative_error(y * state["output_scale"], float_chain(x))
    assert trial.errors[1].total == pytest.approx(expected, rel=1e-3)
    assert expected < 0.08


def test_later_layers_make_up_for_earlier_ones():
    study = Study([FIRST, SECOND], (1, 4), activations())
    samples, x = study.compressor.rows, study.held_out
    apart = sparse8.Model(
        [
            sparse8.compress(FIRST.weight, FIRST.bias, 0.8, (1, 4), samples, activation="gelu"),
            sparse8.compress(SECOND.weight, SECOND.bias, 0.3, (1, 4), FIRST(samples)),
        ]
    )
    together, exact = study.trial([0.8, 0.3]).model, float_chain(x)
    assert relative_error(together(x), exact) < 0.95 * relative_error(apart(x), exact)


def test_a_chain_survives_a_layer_that_never_fires():
    dead = FloatLayer.parse(FIRST.weight, np.full(96, -1e4), "relu")
    trial = Study([dead, SECOND], (1, 4), activations(), static=True).uniform_trial(0.8)
    np.testing.assert_allclose(trial.model(activations(1))[0], SECOND.bias, atol=1e-6)


@pytest.mark.parametrize("max_error", [0.1, 0.3])
def test_the_search_stops_one_percent_short_of_too_much(max_error):
    study = Study([FIRST, SECOND], (1, 4), activations())
    found = study.sparsest_within(max_error)
    next_one = study.uniform_trial(round(found.model.layers[0].sparsity + 0.01, 2))
    assert found.errors[-1].total <= max_error < next_one.errors[-1].total


@pytest.mark.parametrize(
    ("max_error", "message"), [(1e-5, "error of quantizing"), (10, "below 1"), (np.nan, "above 0")]
)
def test_an_impossible_error_is_refused(max_error, message):
    with pytest.raises(sparse8.Sparse8Error, match=message):
        Study([FIRST], (1, 4)).sparsest_within(max_error)
