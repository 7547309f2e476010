import numpy as np
import pytest

import sparse8
from tests.compression.samples import activations, float_layer, real_weights, relative_error

with_and_without_samples = pytest.mark.parametrize(
    "samples", [None, activations()], ids=["magnitude", "calibrated"]
)


def test_magnitude_keeps_the_largest_blocks_and_scales_each_row():
    weight = [[1, 1, 1, 1, 0, 0, 0, -254], [0.5, 0.25, -1, 63.5, 2, 2, 2, 2]]
    layer = sparse8.compress(weight, [3, 4], sparsity=0.5)
    state = layer.to_state()
    assert layer.to_dense().tolist() == [[0] * 7 + [-127], [1, 0, -2, 127, 0, 0, 0, 0]]
    assert state["weight_scales"].tolist() == [2, 0.5]
    assert state["weight_zero_points"].tolist() == [0, 0]
    assert state["bias"].tolist() == [3, 4]


@with_and_without_samples
@pytest.mark.parametrize("block", [(1, 4), (8, 1), (4, 4), (5, 7), (1, 1)])
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.9])
def test_sparsity_is_the_share_of_blocks_removed(samples, block, sparsity):
    layer = sparse8.compress(*float_layer(), sparsity, block, samples)
    assert layer.block == block
    assert layer.sparsity == pytest.approx(sparsity, abs=0.01)


@with_and_without_samples
def test_by_default_it_only_quantizes(samples):
    weight, bias = float_layer()
    layer = sparse8.compress(weight, bias, calibration=samples)
    assert layer.sparsity == 0
    assert relative_error(real_weights(layer), weight) < 0.01


def test_min_agreement_finds_the_sparsity():
    weight, bias = float_layer()
    layer, x = (
        sparse8.compress(weight, bias, calibration=activations(), min_agreement=0.9),
        activations(seed=2),
    )
    assert layer.sparsity > 0.3
    assert 0.08 < relative_error(layer(x), x @ weight.T + bias) < 0.105


def test_a_layer_that_8_bits_ruin_is_refused():
    weight, _ = float_layer()
    sizes = np.logspace(-3, 3, 64, dtype=np.float32)
    with pytest.raises(sparse8.Sparse8Error, match=r"below the floor of 0\.9"):
        sparse8.compress(weight / sizes, calibration=activations() * sizes)


def test_ties_do_not_change_the_share():
    assert sparse8.compress(np.ones((10, 40)), sparsity=0.8).sparsity == pytest.approx(0.8)


@pytest.mark.parametrize("biased", [True, False])
def test_calibration_beats_magnitude_on_unseen_rows(biased):
    weight, bias = float_layer()
    x = activations(seed=2)
    exact = x @ weight.T + bias * biased
    plain, calibrated = (
        sparse8.compress(weight, bias if biased else None, 0.7, calibration=samples)
        for samples in (None, activations())
    )
    assert relative_error(calibrated(x), exact) < 0.4 * relative_error(plain(x), exact)


def test_calibration_beats_inverse_hessian_scores_with_an_exact_refit():
    weight, _ = float_layer()
    samples, x = activations(), activations(seed=2)
    hessian = samples.T.astype(float) @ samples
    hessian += 0.01 * hessian.diagonal().mean() * np.eye(64)
    scores = (weight**2 / np.linalg.inv(hessian).diagonal()).reshape(48, 16, 4).sum(axis=2)
    refitted = np.zeros_like(weight)
    for row, kept in enumerate((scores > np.quantile(scores, 0.8)).repeat(4, axis=1)):
        refitted[row, kept] = np.linalg.solve(hessian[kept][:, kept], hessian[kept] @ weight[row])

    layer, exact = sparse8.compress(weight, None, 0.8, calibration=samples), x @ weight.T
    assert relative_error(layer(x), exact) < relative_error(x @ refitted.T, exact)


@with_and_without_samples
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.75])
def test_pruned_weights_keep_their_pattern(samples, sparsity):
    weight, bias = float_layer()
    kept = (np.arange(48 * 16).reshape(48, 16) % 4 == 0).repeat(4, axis=1)
    weight = (weight + np.sign(weight)) * kept
    layer = sparse8.compress(weight, bias, sparsity, calibration=samples)
    np.testing.assert_array_equal(layer.to_dense() != 0, kept)
    assert relative_error(real_weights(layer), weight) < 0.005


@with_and_without_samples
def test_pruning_further_revives_no_zero(samples):
    weight, bias = float_layer()
    weight[np.random.default_rng(0).random(weight.shape) < 0.6] = 0
    layer = sparse8.compress(weight, bias, 0.7, calibration=samples)
    assert layer.sparsity == pytest.approx(0.7, abs=0.01)
    assert not layer.to_dense()[weight == 0].any()


@pytest.mark.parametrize(("weight_unit", "input_unit"), [(1e-15, 1), (1e25, 1), (1e-15, 1e25)])
def test_units_do_not_change_the_choice(weight_unit, input_unit):
    weight, _ = float_layer()
    plain = sparse8.compress(weight, None, 0.8, calibration=activations())
    scaled = sparse8.compress(
        weight * weight_unit, None, 0.8, calibration=activations() * input_unit
    )
    assert np.mean((scaled.to_dense() != 0) == (plain.to_dense() != 0)) > 0.99


def test_dead_channels_and_features_are_harmless():
    weight, bias = float_layer()
    weight[0], weight[1] = 0, weight[1] * 1e-38
    samples = activations()
    samples[:, :5], samples[:, 5] = 0, 7
    for sparsity in 0, 0.5:
        y = sparse8.compress(weight, bias, sparsity, calibration=samples)(samples / 1e4)
        np.testing.assert_allclose(y[:, :2], np.broadcast_to(bias[:2], (1000, 2)), atol=1e-6)


def test_static_stores_qparams_that_span_the_samples():
    weight, bias = float_layer()
    x = activations()
    layer = sparse8.compress(weight, bias, 0, calibration=x, activation="relu", static=True)
    state, exact = layer.to_state(), np.maximum(x @ weight.T + bias, 0)
    assert state["input_scale"] == pytest.approx(np.ptp(x) / 255)
    assert state["output_scale"] == pytest.approx(exact.max() / 255)
    assert state["output_zero_point"] == 0

    y = layer(sparse8.quantize(x, state["input_scale"], state["input_zero_point"]))
    assert y.dtype == np.uint8
    assert relative_error(y * state["output_scale"], exact) < 0.05


def test_arguments_are_left_as_they_were():
    arguments = [*float_layer(), activations().reshape(10, 100, 64)]
    for array in arguments:
        array.flags.writeable = False
    layer = sparse8.compress(*arguments[:2], 0.8, calibration=arguments[2])
    flat = sparse8.compress(*float_layer(), 0.8, calibration=activations())
    np.testing.assert_array_equal(layer.to_dense(), flat.to_dense())


def spoiled(array, value):
    array[3, 5] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": np.ones(4)}, r"weight has shape \[4\]"),
        ({"weight": spoiled(float_layer()[0], np.inf)}, r"weight\[3, 5\] is inf"),
        ({"bias": np.ones(64)}, r"bias has shape \[64\]; it must be \[48\]"),
        ({"sparsity": 80}, "sparsity is 80; it must be at least 0 and below 1"),
        ({"sparsity": float("nan")}, "sparsity is nan"),
        ({"sparsity": "high"}, "sparsity is 'high'"),
        ({"block": (0, 4)}, r"block\[0\] is 0"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
        ({"static": True}, "static needs samples: give calibration"),
        ({"calibration": activations(features=60)}, r"\[1000, 60\]; it must be \[rows, 64\]"),
        ({"calibration": activations(features=48)}, "must be read transposed"),
        ({"calibration": spoiled(activations(), np.nan)}, r"calibration\[3, 5\] is nan"),
        ({"calibration": activations(rows=15)}, "15 distinct samples; at least 16"),
        ({"calibration": activations(rows=0)}, "0 distinct samples"),
        ({"calibration": np.ones((500, 64))}, "1 distinct samples"),
        ({"weight": np.full((48, 64), 1e38), "calibration": activations()}, "not finite"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(sparse8.Sparse8Error, match=message):
        sparse8.compress(**{"weight": float_layer()[0]} | arguments)
