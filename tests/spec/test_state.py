import base64

import numpy as np
import pytest

from sparse8 import Sparse8Error, SparseLinear
from sparse8.spec.state import PYTORCH_FIELDS, LayerState
from tests import reference
from tests.layers import assert_same, random_state

GOOD = {
    "serialization_version": 2,
    "bias": [0.5, -1, 2],
    "out_features_block_size": 1,
    "in_features_block_size": 2,
    "weight_scales": [0.1],
    "weight_zero_points": [0],
    "per_tensor": True,
    "row_block_indices": [0, 2, 2, 3],
    "col_block_indices": [2, 0, 1],
    "weight_values": [129, 130, 131, 132, 0, 255],
    "out_features": 3,
    "in_features": 5,
}
MATRIX = [[3, 4, 0, 0, 1], [0] * 5, [0, 0, -128, 127, 0]]


def encoded(array):
    return {"dtype": array.dtype.name, "base64": base64.b64encode(array.tobytes()).decode()}


@pytest.mark.parametrize(
    "state",
    [
        GOOD,
        tuple(GOOD[name] for name in PYTORCH_FIELDS),
        (tuple(GOOD.values()), "LinearPackedParamsBase"),
        GOOD | {"serialization_version": 1, "out_features": 3.0, "col_block_indices": [2.0, 0, 1]},
        GOOD | {"weight_values": encoded(np.array(GOOD["weight_values"], "<i2"))},
        GOOD | {"col_block_indices": np.array([2, 9, 0, 9, 1], ">u8")[::2]},
        {name: value for name, value in GOOD.items() if name != "bias"},
    ],
)
def test_every_spelling_is_the_same_matrix(state):
    assert SparseLinear.from_state(state).to_dense().tolist() == MATRIX


@pytest.mark.parametrize(("dtype", "columns"), [("int8", 250), ("int16", 40_000)])
@pytest.mark.parametrize("spell", [encoded, np.asarray])
def test_narrow_indices_are_unsigned(dtype, columns, spell):
    state = random_state(1, columns, (1, 1), 0.1)
    narrow = {name: spell(state[name].astype(dtype)) for name in PYTORCH_FIELDS[7:9]}
    assert_same(SparseLinear.from_state(state | narrow).to_dense(), reference.dense(state))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("serialization_version", 3, "is 3; this release reads versions 1 and 2"),
        ("row_block_indices", [0, 2, 1, 3], r"\[2\] is 1; it must be at least"),
        ("row_block_indices", [1, 2, 2, 3], r"\[0\] is 1; it must be 0"),
        ("row_block_indices", [0, 2, 2, 4], "ends at 4; it must end at 3"),
        ("row_block_indices", [0, 3], "has 2 values; it must have 4"),
        ("col_block_indices", [3, 0, 1], r"\[0\] is 3; it must be a block column from 0 to 2"),
        ("col_block_indices", [2, 2, 1], "is 2; it must be unique"),
        ("col_block_indices", [2, 0, 2**32 + 24], "is 4294967320; it must be an integer"),
        ("col_block_indices", [2, 0, 2**70], "it must be an integer"),
        ("col_block_indices", [2, 0, -56], "is -56; .*base64"),
        ("weight_values", [1] * 5, "has 5 values; it must have 6"),
        ("weight_values", [1] * 5 + [256], r"\[5\] is 256; it must be an integer from 0 to 255"),
        ("weight_values", [1] * 5 + [1.5], "is 1.5"),
        ("weight_values", [1] * 5 + [True], "bool"),
        ("weight_values", [1] * 5 + [None], "only integers or floats"),
        ("weight_values", [["x" * 100_000] + [1] * 100_000], "str"),
        ("weight_values", [[1, 2]] * 3, r"shape \[3, 2\]; it must be a flat list"),
        ("weight_values", [[1, 2], 3], "mixes"),
        ("weight_values", {"dtype": "int16", "base64": "AAAA"}, "whole int16"),
        ("weight_values", {"dtype": "uint8", "base64": "??"}, "base64"),
        ("weight_values", {"dtype": "object", "base64": ""}, "dtype is 'object'"),
        ("weight_scales", [0.1] * 3, "has 3 values; it must have 1"),
        *[("weight_scales", [bad], "positive normal") for bad in (0, -1, np.nan, 1e60, 1e-39)],
        ("weight_zero_points", [128], "-128 to 127"),
        ("bias", [1.0], "has 1 values; it must have 3"),
        ("bias", [1, 2, np.inf], "finite"),
        ("per_tensor", 1, "true or false"),
        ("in_features_block_size", 65, "from 1 to 64"),
        ("out_features", 0, "from 1 to"),
        ("input_scale", 0.5, "input_zero_point is absent"),
        ("output_zero_point", 256, "0 to 255"),
        ("activation", "tanh", "none, relu, gelu"),
        ("weights", 1, "is unknown"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_named(field, value, message):
    with pytest.raises(Sparse8Error, match=f"{field}.*{message}"):
        LayerState.parse(GOOD | {field: value})


def test_a_missing_field_and_a_wrong_container_are_named():
    with pytest.raises(Sparse8Error, match="in_features is required"):
        LayerState.parse(dict(list(GOOD.items())[:-1]))
    with pytest.raises(Sparse8Error, match="12-tuple"):
        LayerState.parse((1, 2, 3))


def test_a_row_that_could_overflow_is_refused():
    with pytest.raises(Sparse8Error, match="channel 0 could overflow"):
        SparseLinear.from_dense(np.full((1, 33026), -128), 1.0, zero_points=127)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[200]], 1.0), r"weight\[0, 0\] is 200"),
        (([1, 2], 1.0), r"weight has shape \[2\]"),
        (([[1]] * 3, [1.0, 2.0]), "scales has 2 values; it must have 1 or 3"),
        (([[1]], 1.0, 0, None, (4,)), "block is"),
    ],
)
def test_bad_dense_arguments_are_named(arguments, message):
    with pytest.raises(Sparse8Error, match=message):
        SparseLinear.from_dense(*arguments)


def test_from_dense_is_per_tensor_only_with_one_scale_and_one_zero_point():
    assert SparseLinear.from_dense(MATRIX, 0.5, 3).to_state()["per_tensor"] is True
    assert SparseLinear.from_dense(MATRIX, 0.5, [1, 2, 3]).to_state()["per_tensor"] is False
