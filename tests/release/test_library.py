"""The names of library.md, formats.md and compress.md."""

import base64
import copy
import pickle

import numpy as np
import pytest

import sparse8
from sparse8 import CsrMatrix, Model, Sparse8Error, SparseLinear
from sparse8.formats import qcir
from tests.release.harness import (
    ARRAYS,
    DEFAULTS,
    FIXTURES,
    ONNX_LAYERS,
    PYTORCH_PAIRS,
    assert_answers_as,
    assert_same,
    recorded,
)

#: The README's layer, with its fields in PyTorch's order.
STATE = {
    "serialization_version": 2,
    "bias": None,
    "out_features_block_size": 1,
    "in_features_block_size": 4,
    "weight_scales": [0.5],
    "weight_zero_points": [0],
    "per_tensor": True,
    "row_block_indices": [0, 1, 2],
    "col_block_indices": [0, 1],
    "weight_values": [129, 130, 131, 132, 127, 126, 125, 124],
    "out_features": 2,
    "in_features": 8,
}
DENSE = np.int8([[1, 2, 3, 4, 0, 0, 0, 0], [0, 0, 0, 0, -1, -2, -3, -4]])
PAIRS = {"input_scale": 1.0, "input_zero_point": 0, "output_scale": 0.5, "output_zero_point": 128}
X = np.arange(1, 9, dtype=np.uint8)
IN_BASE64 = {"dtype": "int16", "base64": base64.b64encode(b"\0\0\1\0").decode()}


@pytest.mark.parametrize(
    "state",
    [
        STATE,
        tuple(STATE.values()),
        {field: value for field, value in STATE.items() if field != "bias"},
        STATE | {"serialization_version": 1, "weight_values": np.uint8(STATE["weight_values"])},
        STATE | {"col_block_indices": IN_BASE64},
    ],
)
def test_from_state(state):
    layer = SparseLinear.from_state(state=state)
    assert_same(layer(X, **PAIRS), np.uint8([158, 58]))
    assert_same(layer.to_dense(), DENSE)


def test_a_layers_attributes_and_state():
    layer = SparseLinear.from_dense(DENSE, 0.5)
    assert (layer.out_features, layer.in_features, layer.block) == (2, 8, (1, 4))
    assert layer.sparsity == 0.5
    assert layer.nbytes > 0
    assert [getattr(layer.defaults, field) for field in DEFAULTS] == [None] * 5
    state = layer.to_state()
    assert {field: np.asarray(state.get(field)).tolist() for field in STATE} == STATE
    assert isinstance(state["weight_values"], np.ndarray)
    assert_same(SparseLinear.from_state(state | PAIRS)(X), np.uint8([158, 58]))


@pytest.mark.parametrize("block", [(1, 4), (1, 1), (8, 1), (3, 5), (64, 64)])
def test_from_dense(block):
    scales, zero_points, bias = ARRAYS["scales"], ARRAYS["zero_points"], ARRAYS["bias"]
    bare = SparseLinear.from_dense(ARRAYS["weight"], scales, zero_points, bias, block)
    layer = SparseLinear.from_dense(
        weight_int8=ARRAYS["weight"],
        scales=scales,
        zero_points=zero_points,
        bias=bias,
        block=block,
        **DEFAULTS,
    )
    assert layer.block == block
    assert_answers_as("bare", bare)
    assert_answers_as("layer", layer)


def test_a_model_and_its_copies():
    model = Model(layers=list(sparse8.load(FIXTURES / "chain.json").layers))
    assert (model.in_features, model.out_features, len(model.layers)) == (22, 8, 2)
    assert model.nbytes > 0
    for duplicate in copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)):
        assert_answers_as("chain", duplicate(model))
        assert_answers_as("layer", duplicate(model.layers[0]))


def test_any_rank_strides_and_float_width():
    model, x = sparse8.load(FIXTURES / "bare.json"), ARRAYS["float32"]
    expected = recorded("bare", "float32")
    assert_same(model(np.asfortranarray(x, np.float64), activation=None), expected)
    assert_same(model(x[None]), expected[None])
    assert_same(model(x[:0]), expected[:0])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda layer: layer(X[:7], **PAIRS),
        lambda layer: layer(X, input_scale=1.0),
        lambda layer: layer(X, **PAIRS, no_such_parameter=1),
        lambda layer: layer(np.full(8, np.nan, np.float32)),
        lambda layer: SparseLinear.from_state(STATE | {"col_block_indices": [0, 2]}),
    ],
)
def test_bad_input_raises_a_value_error(misuse):
    with pytest.raises(Sparse8Error) as caught:
        misuse(SparseLinear.from_state(STATE))
    assert isinstance(caught.value, ValueError)


def test_quantization():
    assert sparse8.min_max(x=np.float32([3, -1, 2])) == (-1, 3)
    assert sparse8.min_max(np.float32([])) == (0, 0)
    x = np.float32([0.5, 1.5, 2.5, 999])
    assert_same(sparse8.quantize(x, 1.0, 1), np.uint8([1, 3, 3, 255]))
    signed = sparse8.quantize(x=x, scale=0.5, zero_point=-3, dtype=np.int8)
    assert_same(signed, np.int8([-2, 0, 2, 127]))
    restored = sparse8.dequantize(q=signed, scale=0.5, zero_point=-3)
    assert_same(restored, np.float32([0.5, 1.5, 2.5, 65]))
    assert_same(sparse8.requantization_scales(0.5, [1.0, 4.0]), np.float32([0.5, 2]))
    scales = sparse8.requantization_scales(input_scale=0.5, weight_scales=[4.0], output_scale=8.0)
    assert_same(scales, np.float32([0.25]))


def test_choose_qparams():
    choose = sparse8.choose_qparams
    assert choose(-55, 200) == (1, 55)
    assert choose(min=-55, max=200, qmin=-128, qmax=127) == (1, -73)
    assert choose(-10, 127, preserve_sparsity=True) == (1, 128)
    assert choose(0, 300, force_scale_power_of_two=True) == (2, 0)
    assert choose(0, 254, reduce_range=True) == (2, 0)


def test_requantize():
    assert_same(sparse8.requantize(np.int32([[10, -10]]), 0.5, 100), np.uint8([[105, 95]]))
    output = sparse8.requantize(
        acc=np.int32([[100, -100]]),
        multipliers=[0.5, 0.25],
        output_zero_point=-5,
        bias=[4, 0],
        relu=True,
        dtype=np.int8,
        input_zero_point=2,
        weight_sums=[10, 20],
        weight_zero_points=[1, 3],
        input_sums=[30],
        in_features=8,
    )
    # (100 - 2 * 10 - 1 * 30 + 8 * 2 * 1 + 4) * 0.5 - 5
    assert_same(output, np.int8([[30, -5]]))


def test_csr_matrix():
    dense, other = np.float32([[1, 0, 2], [0, 0, 3]]), np.float32([[1, 2], [3, 4], [5, 6]])
    matrix = CsrMatrix.from_dense(dense=dense)
    assert (matrix.shape, matrix.nnz) == ((2, 3), 3)
    assert_same(matrix.to_dense(), dense)
    assert_same(matrix @ other, dense @ other)
    out = np.ones((2, 2), np.float32)
    matrix.matmul(other, out)
    matrix.matmul(dense=other, out=out, accumulate=True)
    assert_same(out, 2 * dense @ other)


def test_compress():
    random = np.random.default_rng(0).standard_normal
    weight, bias, x = random((20, 32), "f4"), random(20, "f4"), random((200, 32), "f4")
    assert sparse8.compress(weight.tolist()).sparsity == 0  # the changelog has this break
    default = sparse8.compress(weight.tolist(), sparsity=0.8)
    assert isinstance(default, SparseLinear)
    assert (default.block, default.sparsity) == ((1, 4), pytest.approx(0.8, abs=0.01))
    assert sparse8.compress(weight, bias, 0.5, (4, 1), x).sparsity == pytest.approx(0.5, abs=0.01)

    layer = sparse8.compress(
        weight=weight,
        bias=bias,
        sparsity=0,
        block=(4, 1),
        calibration=x,
        activation="relu",
        static=True,
    )
    assert (layer.block, layer.defaults.activation) == ((4, 1), "relu")
    assert None not in (layer.defaults.input_scale, layer.defaults.output_scale)
    expected = np.maximum(x @ weight.T + bias, 0)
    assert np.linalg.norm(layer(x) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
def test_picking_a_layer(activation):
    (layer,) = sparse8.load(FIXTURES / "chain.json", layers=[f"1:{activation}"]).layers
    assert_same(layer.to_dense(), ARRAYS["second_weight"])
    assert (layer.defaults.activation or "none") == activation


@pytest.mark.parametrize("extension", ["pt", "pth"])
def test_a_pytorch_file(extension, tmp_path):
    path = tmp_path / f"module.{extension}"
    path.write_bytes((FIXTURES / "module.pt").read_bytes())
    output = sparse8.load(path)(ARRAYS["pytorch_input"], **PYTORCH_PAIRS)
    assert_same(output, ARRAYS["pytorch_output"])


@pytest.mark.parametrize("layers", [None, ONNX_LAYERS])
def test_an_onnx_file(layers):
    model = sparse8.load(FIXTURES / "graph.onnx", layers)
    assert isinstance(model, Model)
    last = model.layers[-1].defaults
    expected = np.rint(ARRAYS["onnx_output"] / last.output_scale) + last.output_zero_point
    assert np.abs(model(ARRAYS["onnx_input"], output_datatype="UINT8") - expected).max() <= 2


def test_every_qcir_value():
    dtypes = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    dtypes += [f"{kind}{bits}" for kind in ("sfixed", "ufixed") for bits in (4, 8, 16, 32)]
    dtypes += ["float16", "float32", "float64", "bool", "string", "undefined"]
    roles = "write", "read", "read_write", "native", "static", "optional", "undefined"
    pair = {"scales": (0.5,), "offsets": (-3,)}
    encodings = [
        qcir.Encoding(kind="scale_offset", **pair, definition="defined"),
        qcir.Encoding("axis_scale_offset", **pair, axis=1, definition="generated"),
        qcir.Encoding("bw_scale_offset", **pair, bitwidth=4, definition="undefined"),
        qcir.Encoding("bw_axis_scale_offset", **pair, axis=1, bitwidth=4),
        qcir.Encoding("undefined", **pair),
    ]
    tensors = [qcir.Tensor(dtype, (0,), dtype=dtype) for dtype in dtypes]
    tensors += [qcir.Tensor(role, (0,), "int8", role=role) for role in roles]
    tensors += [qcir.Tensor(each.kind, (0, 1), "ufixed8", encoding=each) for each in encodings]
    assert qcir.read_tensors(qcir.write_tensors(tensors)) == tensors
