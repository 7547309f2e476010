import numpy as np
import pytest

from sparse8 import Model, Sparse8Error, SparseLinear
from tests import reference
from tests.layers import PAIRS, assert_same, random_input, random_state

INPUT = {"input_scale": 0.02, "input_zero_point": 120}
OUTPUT = {"output_scale": 2.0, "output_zero_point": 40}
STORED = {"input_scale": 0.4, "input_zero_point": 9}


def chain(first, second):
    states = random_state(40, 30, **first), random_state(20, 40, seed=1, **second)
    return Model(map(SparseLinear.from_state, states)), *states


def test_a_stored_output_pair_travels_with_the_tensor():
    model, first, second = chain(OUTPUT | {"activation": "relu"}, STORED)
    x = random_input(5, 30)
    hidden = reference.call(first, x, **INPUT)
    carried = {"input_scale": 2.0, "input_zero_point": 40}
    expected = reference.call(second, hidden, **PAIRS | carried, activation="relu")
    assert_same(model(x, **PAIRS, activation="relu"), expected)


def test_without_one_the_tensor_is_float():
    model, first, second = chain({}, STORED)
    x = random_input(5, 30)
    hidden = reference.call(first, x, **INPUT)
    assert_same(model(x, **INPUT), reference.call(second, hidden))
    assert_same(model(x, **INPUT, dynamic="row"), reference.call(second, hidden, dynamic="row"))


def test_dynamic_options_reach_every_layer_that_chooses():
    model, first, second = chain({}, {})
    x, options = random_input(5, 30, dtype="f4"), {"dynamic": "row", "reduce_range": True}
    expected = reference.call(second, reference.call(first, x, **options), **options)
    assert_same(model(x, **options), expected)


def test_float_in_is_float_out_by_default():
    model, *_ = chain(INPUT | OUTPUT, OUTPUT)
    assert model(random_input(30, dtype="f4")).dtype == np.float32
    assert model(random_input(30)).dtype == np.uint8
    assert model.plan(np.dtype("u1"), output_datatype="INT8").output_qparams == (2.0, -88)


def test_dynamic_is_refused_where_no_layer_chooses():
    model, *_ = chain(OUTPUT, {})
    with pytest.raises(Sparse8Error, match="no layer quantizes its input dynamically"):
        model(random_input(30), **INPUT, dynamic="tensor")


def test_layers_must_fit():
    layer = SparseLinear.from_state(random_state(3, 5))
    with pytest.raises(Sparse8Error, match=r"layers\[1\].in_features is 5; it must be 3"):
        Model([layer, layer])
    with pytest.raises(Sparse8Error, match="at least one"):
        Model([])


@pytest.mark.parametrize("first", [{"activation": "gelu"}, OUTPUT])
def test_merged_calls_equal_solo_calls_and_keep_their_errors(first):
    model, *_ = chain(first, {})
    calls = [
        (random_input(*shape, 30, dtype=dtype, seed=seed), parameters)
        for seed, shape in enumerate([(), (3,), (0,), (2, 9)])
        for dtype, parameters in [
            ("u1", PAIRS | {"input_scale": 0.01 + seed, "output_zero_point": seed}),
            ("u1", PAIRS | {"activation": "relu"}),
            ("i1", INPUT),
            ("f4", {"dynamic": "row", "activation": "gelu"}),
            ("f8", {}),
            ("f4", INPUT),
        ]
    ]
    solo = [model(x, **parameters) for x, parameters in calls]
    planned = [(x, model.plan(x.dtype, **parameters)) for x, parameters in calls]
    for merged, expected in zip(model.execute_merged(planned), solo, strict=True):
        assert_same(merged, expected)

    poisoned = np.full(30, np.nan, "f4"), model.plan(np.dtype("f4"))
    error, *results = model.execute_merged([poisoned, *planned])
    assert isinstance(error, Sparse8Error)
    for merged, expected in zip(results, solo, strict=True):
        assert_same(merged, expected)


def test_a_layer_and_a_model_cannot_be_changed():
    layer = SparseLinear.from_state(random_state(4, 8))
    for frozen in (layer, Model([layer])):
        with pytest.raises(AttributeError, match="in_features can't be changed"):
            frozen.in_features = 4


def test_a_model_takes_a_list_and_from_dense_only_defaults():
    with pytest.raises(Sparse8Error, match="must be a list"):
        Model(SparseLinear.from_dense([[1]], 1.0))
    with pytest.raises(Sparse8Error, match=r"'per_tensor'.*input_scale"):
        SparseLinear.from_dense([[1]], 1.0, per_tensor=False)
