"""Every int8 layer is ours in the graphs that PyTorch's exporters and Optimum's steps write."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from huggingface_hub import hf_hub_download
from onnxruntime.transformers import optimizer
from torch import nn
from torch.ao import quantization

import sparse8
from tests.compression.samples import relative_error
from tests.formats import graphs

X = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(0))
both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
both_ranks = pytest.mark.parametrize("x", [X[0], X], ids=["Gemm", "MatMul"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)
        self.head, self.score = nn.Linear(16, 4, bias=False), nn.Linear(16, 2)

    def forward(self, x):
        x = self.norm(x + self.down(nn.functional.gelu(self.up(x))))
        return self.head(x), self.score(x[:, 0])


class FakeQuantized(nn.Linear):
    """As quantization-aware training leaves a layer: its weight is still floats."""

    def forward(self, x):
        scales, zero_points = torch.full((8,), 0.004), torch.zeros(8, dtype=torch.int32)
        x = torch.fake_quantize_per_tensor_affine(x, 0.0517, 64, 0, 127)
        w = torch.fake_quantize_per_channel_affine(self.weight, scales, zero_points, 0, -128, 127)
        return nn.functional.linear(x, w, self.bias).tanh()


class Decomposed(nn.Linear):
    """As `convert_pt2e` leaves a layer."""

    def __init__(self, *features):
        super().__init__(*features)
        self.register_buffer("steps", torch.randint(-63, 64, self.weight.shape, dtype=torch.int8))

    def forward(self, x):
        ops, pair = torch.ops.quantized_decomposed, (0.0317, 3, -128, 127, torch.int8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *pair), *pair)
        w = ops.dequantize_per_tensor(self.steps, 0.01, 0, -127, 127, torch.int8)
        return nn.functional.linear(x, w, self.bias).tanh()


@pytest.fixture
def export(tmp_path):
    torch.manual_seed(0)

    def export(module, x, dynamo):
        path = tmp_path / "model.onnx"
        torch.onnx.export(
            module.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False
        )
        return path

    return export


@both_exporters
def test_a_float_export_in_each_quantized_form(export, dynamo):
    source, feed = onnx.load(export(Block(), X, dynamo)), {"x": X.numpy()}
    for form in graphs.FORMS:
        model = graphs.quantized(source, form, feed, per_channel=True)
        network = graphs.read(model)
        assert (len(network.layers), network.left_out) == (4, {}), form
        found, expected = graphs.by_sparse8(network, feed), graphs.by_onnx_runtime(model, feed)
        for ours, theirs in zip(found, expected, strict=True):
            assert relative_error(ours, theirs) < 1e-3, form


@both_ranks
@pytest.mark.parametrize(
    ("kind", "dynamo"), [(FakeQuantized, False), (FakeQuantized, True), (Decomposed, True)]
)
def test_a_module_that_rounds_by_itself(export, kind, dynamo, x):
    module = kind(16, 8)
    network = sparse8.load(export(module, x, dynamo))
    assert (len(network.layers), dict(network.left_out)) == (1, {})
    np.testing.assert_allclose(network(x.numpy()), module(x).detach(), atol=1e-5)


@both_ranks
@pytest.mark.parametrize("fused", [False, True])
def test_an_int8_module(export, fused, x):
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)
    module = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    if fused:
        module = quantization.fuse_modules(module, [["1", "2"]])
    module.qconfig = quantization.get_default_qconfig("x86")
    observed = quantization.prepare(module)
    observed(x)
    module = quantization.convert(observed)
    model, step = sparse8.load(path := export(module, x, dynamo=False)), module[3].scale
    assert len(model.layers) == 2
    np.testing.assert_allclose(model(x.numpy()), module(x), atol=step)
    # Beyond the calibrated ranges, PyTorch's own sums saturate on CPUs that lack VNNI.
    far = 4 * x.numpy()
    np.testing.assert_allclose(
        model(far), graphs.by_onnx_runtime(path.read_bytes(), far)[0], atol=step
    )


def test_minilm_with_the_fusions_that_optimum_applies(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    fused = optimizer.optimize_model(path, "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(tmp_path / "fused.onnx"))
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    model = graphs.quantized(
        onnx.load(tmp_path / "fused.onnx"), "dynamic", per_channel=True, extra_options=types
    )
    assert [node.op_type for node in model.graph.node].count("QAttention") == 6
    network = graphs.read(model)
    assert (len(network.layers), network.left_out) == (24, {})

    ids = np.random.default_rng(0).integers(1000, 20000, (2, 24))
    mask = (np.arange(24) < [[24], [15]]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    (found,), (expected,) = graphs.by_sparse8(network, feed), graphs.by_onnx_runtime(model, feed)
    (floats,) = onnxruntime.InferenceSession(path).run(None, feed)
    # A last bit can tip a later rounding, so the measure is what quantizing itself costs.
    assert relative_error(found, expected) < relative_error(expected, floats) / 5
    assert relative_error(found, floats) < 1.05 * relative_error(expected, floats)
