"""Graphs as exporters really write them, compressed whole."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import sparse8
from sparse8 import formats
from sparse8.compression.float_graph import FloatExecutor, of_onnx, read_float_model
from sparse8.errors import FormatError
from sparse8.graph.analysis.batching import Batching
from tests.compression.models import encoder, features, matrix, model_of, normal, run, tokens
from tests.compression.pipelines import compressed, fresh_error
from tests.formats.samples import FIXTURES


def test_an_identity_before_the_pooled_token():
    model = read_float_model(FIXTURES / "onnx/identity_before_pooling.onnx").model
    result = compressed(model, {"x": normal(64, 5, 32)})
    assert fresh_error(model, result, {"x": normal(9, 5, 32, seed=1)}) < 0.02


@pytest.mark.parametrize("no_op", ["Identity", "Cast<to=1>"])
@pytest.mark.parametrize("place", range(3))
def test_a_no_op_anywhere_does_not_stop_the_narrowing(no_op, place):
    steps = ["MatMul({}, w)", "Tanh({})", "Gather<axis=1>({}, zero)"]
    steps.insert(place, no_op + "({})")
    body = " ".join(f"t{at + 1} = {step.format(f't{at}')}" for at, step in enumerate(steps))
    text = f"g (float[n, 5, 8] t0) => (float[n, 8] t4) {{ {body} }}"
    model, inputs = model_of(text, w=matrix(8, 8), zero=0), {"t0": normal(3, 5, 8)}
    graph = of_onnx(model)
    tape = FloatExecutor(graph).record(graph.layers, inputs, ["t4"])
    assert tape[graph.linears[0].inputs[0]].shape == (3, 8)
    np.testing.assert_allclose(tape["t4"], run(model, inputs)[0], atol=1e-5)


def test_a_layer_on_a_computed_constant():
    """DeBERTa projects its table of relative positions, after a layer norm."""
    text = """g (float[n, 32] x) => (float[n, 6] y) {
        normed = LayerNormalization(positions, gains)
        keys = MatMul(normed, w)
        queries = MatMul(x, w)
        t = Transpose(keys)
        y = MatMul(queries, t)
    }"""
    model = model_of(text, positions=normal(6, 32), gains=1 + normal(32) / 9, w=matrix(32, 32))
    result = compressed(model, {"x": features(200)})
    assert fresh_error(model, result, {"x": features(20, seed=1)}) < 0.03


def test_a_block_that_runs_several_times_is_stored_once():
    block = "a{0} = MatMul(x{0}, up) b{0} = Add(a{0}, bias) c{0} = Relu(b{0}) "
    block += "d{0} = MatMul(c{0}, down) x{1} = Add(d{0}, x{0}) "
    body = "".join(block.format(at, at + 1) for at in range(4))
    weights = {"up": matrix(32, 64), "bias": normal(64) / 4, "down": matrix(64, 32) / 3}
    model = model_of(f"g (float[n, 32] x0) => (float[n, 32] x4) {{ {body} }}", **weights)
    result = compressed(model, {"x0": features(300)})
    assert fresh_error(model, result, {"x0": features(20, seed=1)}) < 0.03
    for format in "safetensors", "onnx":
        state = formats.read(formats.write(result.state, format), format)
        assert (list(state.layers), len(state.uses)) == (["up", "down"], 8)


def test_outputs_declare_the_sizes_that_are_known():
    model = encoder("tokens")
    for axis, dimension in enumerate(model.graph.output[0].type.tensor_type.shape.dim):
        dimension.dim_param = f"Identityhidden_dim_{axis}"
    (output,) = compressed(model, tokens(60)).state.outputs
    assert (output.shape, output.dimensions) == ((None, None, 32), ("n", "length", None))


def column_classifier(path, labels, zipmap, colour_type=Int64TensorType):
    x = np.c_[normal(300, 2) * [10, 0.1], np.arange(300) % 3]
    y = np.array(labels)[(x[:, 0] > 0).astype(int) + (x[:, 2] == 1)]
    columns = ColumnTransformer(
        [("numbers", StandardScaler(), [0, 1]), ("one", OneHotEncoder(), [2])]
    )
    pipeline = make_pipeline(columns, MLPClassifier([32], solver="lbfgs", random_state=0)).fit(x, y)
    types = {"age": FloatTensorType, "height": FloatTensorType, "colour": Int64TensorType}
    declared = [(name, each([None, 1])) for name, each in types.items()]
    model = to_onnx(pipeline, initial_types=declared, options={"zipmap": zipmap})
    model.graph.input[2].type.CopyFrom(colour_type([None, 1]).to_onnx_type())
    onnx.save(model, path)
    arrays = {
        "age": np.float32(x[:, :1]),
        "height": np.float32(x[:, 1:2]),
        "colour": np.int64(x[:, 2:]),
    }
    return arrays, pipeline.predict_proba(x)


@pytest.mark.filterwarnings("ignore:the output '.*label' is left out")
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", [["low", "größer", "top"], [30, 10, 20]])
def test_a_classifier_with_an_input_for_each_column(labels, zipmap, tmp_path):
    arrays, expected = column_classifier(tmp_path / "model.onnx", labels, zipmap)
    model, found = read_float_model(tmp_path / "model.onnx")
    assert found == tuple(map(str, sorted(labels)))
    network = sparse8.Network(compressed(model, arrays).state)
    *_, scores = network(arrays).values()
    np.testing.assert_array_equal(scores.argmax(1), expected.argmax(1))
    graph = of_onnx(model)
    assert [node.activation for node in graph.linears] == ["relu", "none"]
    assert Batching(graph.graph).is_independent(graph.outputs)


def test_a_column_of_text_is_refused_by_name(tmp_path):
    column_classifier(tmp_path / "model.onnx", [0, 1, 2], False, StringTensorType)
    with pytest.raises(FormatError, match="the input 'colour' is text"):
        read_float_model(tmp_path / "model.onnx")
