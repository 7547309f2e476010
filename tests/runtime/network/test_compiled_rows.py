"""Graphs whose samples are single rows run as one program, or fall back to their steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparse8 import Network
from sparse8.errors import TensorError
from tests.runtime.network.graphs import WIDTH, floats, meaning, state_of

CONSTANTS = {
    **{"gains": floats(WIDTH, seed=1), "shifts": floats(WIDTH, seed=2), "three": 3.0},
    **{"matrix": floats(WIDTH, 37, seed=3), "zeros": [0], "ones": [1], "five": [5]},
    **{"cube": [-1, 4, 6], "flat": [0, WIDTH], "low": -0.5, "high": 0.25, "first": 0},
}


def network_of(lines, shape="rows, width"):
    text = f"""
    mlp (float[rows, {WIDTH}] x) => (float[{shape}] y) {{
        h = LAYER a (x)
        {lines.replace("; ", chr(10))}
    }}"""
    state = state_of(text, CONSTANTS, dynamic="row")
    return state, Network(state)


@pytest.mark.parametrize(
    "lines",
    [
        "s = Add(h, x); y = LayerNormalization(s, gains, shifts)",
        "s = Add(h, x); n = LayerNormalization(s, gains, shifts); y = Sub(n, s)",
        "s = Sigmoid(h); y = Mul(h, s)",
        "t = Mul(h, three); y = Tanh(t)",
        "b = Add(h, shifts); y = Relu(b)",
        "s = Shape(h); n = Gather(s, ones); d = Div(n, five); f = Cast<to=1>(d); y = Mul(h, f)",
        "c = Sub(x, shifts); s = Div(c, gains); y = Add(s, h)",
        "n = LayerNormalization(h, gains, shifts); r = Relu(n); y = Add(r, n)",
        "p, q = Split<axis=1>(h); y = Mul(p, q)",
        "c = Reshape(h, cube); p, q = Split<axis=2>(c); n = Neg(q); r = Concat<axis=2>(n, p); "
        "y = Reshape(r, flat)",
        "y = LeakyRelu<alpha=0.2>(h)",
        "p = Pow(h, three); y = Clip(p, low, high)",
        "m = MatMul(h, matrix); y = Softmax(m)",
        "m = ReduceMean<axes=[1]>(h); y = Div(m, gains)",
        "s = Slice(h, ones, five, ones); y = Concat<axis=1>(s, x, h)",
        "c = Reshape(h, cube); t = Transpose<perm=[0, 2, 1]>(c); y = Reshape(t, flat)",
    ],
)
def test_an_operator_runs_in_the_program(lines, ran):
    (state, network), x = network_of(lines), floats(150, WIDTH)
    y = network(x)
    assert not ran
    assert_allclose(y, meaning(state, {"x": x})["y"], rtol=2e-5, atol=2e-5, strict=True)
    assert_array_equal(network(x[77:78]), y[77:78])
    assert network(x[:0]).shape == (0, y.shape[1])


@pytest.mark.parametrize(
    "lines",
    [
        "m = ReduceMean<axes=[0]>(h); y = Sub(h, m)",
        "y = Softmax<axis=0>(h)",
        "y = CumSum(h, first)",
        "f = Gather(h, zeros); y = Add(h, f)",
        "t = Transpose(h); y = MatMul(h, t)",
        "s = Shape(h); n = Gather(s, zeros); f = Cast<to=1>(n); y = Div(h, f)",
        "s = Shape(h); n = Div(s, five); m = Gather(n, zeros); f = Cast<to=1>(m); y = Add(h, f)",
        "i = Cast<to=6>(h); y = Cast<to=1>(i)",
    ],
)
def test_what_mixes_rows_or_has_no_rule_keeps_its_answer(lines):
    (state, network), x = network_of(lines), floats(9, WIDTH)
    assert_allclose(network(x), meaning(state, {"x": x})["y"], rtol=2e-5, atol=2e-5)


def test_more_rows_than_one_piece_holds():
    (_, network), x = network_of("y = Tanh(h)"), floats(5000, WIDTH)
    assert_array_equal(network(x)[-3:], network(x[-3:]))


def test_values_that_are_not_finite_are_treated_as_by_the_steps():
    (state, network), x = network_of("r = Sqrt(h); y = Max(r, low)"), floats(3, WIDTH)
    assert_allclose(network(x), meaning(state, {"x": x})["y"], rtol=2e-5)
    x[1, 2] = np.nan
    with pytest.raises(TensorError, match="finite"):
        network(x)
