"""Quantizing and float output, on the edges of their vectors and their fast paths."""

import numpy as np
import pytest

from sparse8 import Model, Sparse8Error, SparseLinear
from sparse8.spec.activations import ACTIVATIONS
from tests import reference
from tests.layers import assert_same, random_input, random_state


@pytest.fixture(scope="module", params=[(296, 131), (301, 9000)], ids=str)
def pruned(request):
    state = random_state(*request.param, sparsity=0.9, spread=30)
    return state, SparseLinear(state)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_has_its_definition_on_any_number_of_rows(pruned, activation):
    state, layer = pruned
    x = random_input(77, layer.in_features, dtype="f4") / 8
    expected = ACTIVATIONS[activation].function(reference.call(state, x, dynamic="row"))
    for rows in (1, 13, 77):
        assert_same(layer(x[:rows], dynamic="row", activation=activation), expected[:rows])


def test_merged_calls_keep_their_own_activations(pruned):
    model, x = Model([pruned[1]]), random_input(11, pruned[1].in_features, dtype="f4")
    plans = [model.plan(x.dtype, activation=name) for name in ACTIVATIONS]
    for merged, plan in zip(
        model.execute_merged([(x, plan) for plan in plans]), plans, strict=True
    ):
        assert_same(merged, model.execute(x, plan))


@pytest.mark.parametrize("dynamic", ["row", "tensor"])
@pytest.mark.parametrize("bits", [0x7F80_0000, 0xFF80_0000, 0x7FC0_0000, 0xFFC0_0000, 0x7F80_0001])
def test_every_kind_of_nan_and_infinity_is_refused_anywhere(pruned, dynamic, bits):
    for place in (0, 64, -1):
        x = random_input(20, pruned[1].in_features, dtype="f4")
        x.view(np.uint32)[place % 20, place] = bits
        with pytest.raises(Sparse8Error, match="finite"):
            pruned[1](x, dynamic=dynamic)


@pytest.mark.parametrize("rule", [None, "onnx"])
@pytest.mark.parametrize("options", [{}, {"preserve_sparsity": True}, {"reduce_range": True}])
def test_rows_of_one_sign_and_of_zeros(rule, options):
    state = random_state(40, 70, dynamic_rule=rule)
    x = np.abs(random_input(70, dtype="f4"))
    rows = np.stack([x, -x, 0 * x, -0.0 * x, 1e-20 * x, -1e20 * x, np.full_like(x, 3)])
    parameters = {"dynamic": "row", **options}
    assert_same(SparseLinear(state)(rows, **parameters), reference.call(state, rows, **parameters))


def test_one_row_among_many_that_overflows_float32_is_refused():
    state = random_state(296, 131, sparsity=0.9)
    state["weight_scales"][:] = 1
    x = random_input(40, 131, dtype="f4")
    x[29] *= 3e37
    with pytest.raises(Sparse8Error, match="overflow float32"):
        SparseLinear(state)(x, dynamic="row")


def test_layers_that_share_an_input_give_what_each_gives_alone():
    layers = [SparseLinear(random_state(48, 64, seed=seed)) for seed in range(5)]
    x = random_input(19, 64, dtype="f4")
    pair = {"input_scale": 0.1, "input_zero_point": 9}
    row = {"dynamic": "row"}
    calls = [row, row, row | {"activation": "relu"}, pair, pair | {"activation": "relu"}]
    plans = [
        Model([layer]).plan(x.dtype, **call).layers[0]
        for layer, call in zip(layers, calls, strict=True)
    ]
    together = SparseLinear.execute_together(x, layers, plans)
    for layer, call, y in zip(layers, calls, together, strict=True):
        assert_same(y, layer(x, **call))
