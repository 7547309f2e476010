import numpy as np
import onnx
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnxruntime import quantization as q

import sparse8
from sparse8 import formats

X = np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32)


class Calibration(q.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


def quantized(folder, product, style, dtype, per_channel, activations):
    rng, nodes, constants, x = np.random.default_rng(1), [], [], "x"
    for i, activation in enumerate(activations):
        for name, shape in (("w", (16, 16)), ("b", 16)):
            constants.append(
                numpy_helper.from_array(rng.normal(size=shape).astype("f"), f"{name}{i}")
            )
        if product == "MatMul":
            nodes.append(helper.make_node("MatMul", [x, f"w{i}"], [f"m{i}"], f"fc{i}"))
            nodes.append(helper.make_node("Add", [f"b{i}", f"m{i}"], [f"y{i}"], f"add{i}"))
        else:
            inputs, turned = [x, f"w{i}", f"b{i}"], int(product == "GemmT")
            nodes.append(helper.make_node("Gemm", inputs, [f"y{i}"], f"fc{i}", transB=turned))
        x = f"y{i}"
        if activation:
            nodes.append(helper.make_node(activation, [x], [x := f"a{i}"], f"act{i}"))
    ends = [[helper.make_tensor_value_info(name, 1, ["n", 16])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "g", *ends, constants)
    source, path = folder / "float.onnx", folder / "model.onnx"
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), source
    )
    # Without reduce_range, ONNX Runtime's own sums saturate on CPUs that lack VNNI.
    options = {"per_channel": per_channel, "weight_type": q.QuantType[dtype], "reduce_range": True}
    if style == "dynamic":
        q.quantize_dynamic(source, path, **options)
    else:
        style, dtype = q.QuantFormat[style], q.QuantType[dtype]
        q.quantize_static(source, path, Calibration(), style, activation_type=dtype, **options)
    return path


def without_the_pair_before_the_bias(model):
    add = next(node for node in model.graph.node if node.op_type == "Add")
    add.input[1] = "m0"
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == "m0_scale")
    return model.SerializeToString(), numpy_helper.to_array(scale).item()


@pytest.mark.parametrize("activation", [None, "Relu"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("style", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("product", ["MatMul", "Gemm", "GemmT"])
def test_a_layer_matches_onnx_runtime(tmp_path, product, style, dtype, per_channel, activation):
    path = quantized(tmp_path, product, style, dtype, per_channel, [activation])
    expected = ort.InferenceSession(path).run(None, {"x": X})[0]
    model = sparse8.load(path)
    if style == "dynamic":
        np.testing.assert_allclose(model(X), expected, atol=1e-4)
        return
    state = model.layers[0].to_state()

    def steps_from(floats):
        theirs = np.rint(floats / state["output_scale"]) + state["output_zero_point"]
        return np.abs(model(X, output_datatype="UINT8") - theirs).max()

    if (product, style, activation) != ("MatMul", "QDQ", "Relu"):
        assert steps_from(expected) <= 1
        return
    # The pair that we drop has coarser steps than the one after the ReLU, so its rounding alone
    # can move ONNX Runtime's answer by a step. Without that pair, the two agree like the rest.
    graph, dropped_scale = without_the_pair_before_the_bias(onnx.load(path))
    assert steps_from(ort.InferenceSession(graph).run(None, {"x": X})[0]) <= 1
    assert steps_from(expected) <= 1 + dropped_scale / 2 / state["output_scale"]


@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
@pytest.mark.parametrize("style", ["QDQ", "QOperator", "dynamic"])
def test_a_chain_imports_whole(tmp_path, style, activation):
    model = sparse8.load(quantized(tmp_path, "GemmT", style, "QUInt8", True, [activation, None]))
    assert [layer.to_state().get("activation") for layer in model.layers] == [
        activation.lower(),
        None,
    ]


def test_a_float_model_points_to_compress(tmp_path):
    quantized(tmp_path, "MatMul", "dynamic", "QInt8", True, [None])
    with pytest.raises(sparse8.Sparse8Error, match="sparse8 compress"):
        sparse8.load(tmp_path / "float.onnx")


def test_minilm_feed_forward_layers_match_on_real_activations():
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    path = hf_hub_download(repository, "onnx/model_quantized.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode("Most of a pruned layer's weights are zero.").ids])
    graph = onnx.load(path)
    listed = formats.scan(graph.SerializeToString(), "onnx").entries
    taps = (
        "attention/output/LayerNorm/Add_1",
        "intermediate/dense/Add",
        "intermediate/intermediate_act_fn/Mul_1",
        "output/dense/Add",
    )
    names = [f"/encoder/layer.{i}/{tap}_output_0" for i in range(6) for tap in taps]
    graph.graph.output.extend(helper.make_tensor_value_info(name, 1, None) for name in names)
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # sums that don't saturate
    found = ort.InferenceSession(graph.SerializeToString(), options).run(names, feed)
    for i in range(6):
        x, hidden, active, y = found[4 * i : 4 * i + 4]
        up, down = (
            f"/encoder/layer.{i}/{n}/dense/MatMul_quant" for n in ("intermediate", "output")
        )
        assert (listed[up].shape, listed[down].shape) == ((1536, 384), (384, 1536))
        for picked, given, wanted in (([up], x, hidden), ([down], active, y), ([up, down], x, y)):
            error = np.abs(sparse8.load(path, picked)(given) - wanted).max()
            assert error <= np.ptp(wanted) / 255
