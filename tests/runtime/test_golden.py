"""PyTorch's results, recorded by `tests/peers/pytorch_ops.py`."""

import json
from pathlib import Path

import numpy as np
import pytest

import sparse8
from tests.layers import assert_same

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


@pytest.mark.parametrize("case", GOLDEN["calls"])
def test_calls_equal_pytorch(case):
    layer = sparse8.SparseLinear.from_state(case["state"])
    output = layer(np.array(case["input"], case["dtype"]), **case["parameters"])
    assert_same(output, np.array(case["output"], case["dtype"]))


@pytest.mark.parametrize(("low", "high", "reduced", "scale", "zero_point"), GOLDEN["choices"])
def test_choices_equal_pytorch(low, high, reduced, scale, zero_point):
    assert sparse8.choose_qparams(low, high, reduce_range=reduced) == (scale, zero_point)
