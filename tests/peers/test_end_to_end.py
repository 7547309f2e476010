"""A real weight, packed and serialized by PyTorch, answers over HTTP exactly as PyTorch does."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from sparse8.spec.state import PYTORCH_FIELDS
from tests.layers import assert_same
from tests.servers import running_server
from tests.service.calls import connect, infer

MODULE = "encoder.layer.0.intermediate.dense"
INPUT_SCALE, INPUT_ZERO_POINT, OUTPUT_SCALE, OUTPUT_ZERO_POINT = 0.02, 64, 0.03, 110
PAIRS = {
    "input_scale": INPUT_SCALE,
    "input_zero_point": INPUT_ZERO_POINT,
    "output_scale": OUTPUT_SCALE,
    "output_zero_point": OUTPUT_ZERO_POINT,
}
uploaded_both_ways = pytest.mark.parametrize("name", ["from-json", "from-file"])
in_both_forms = pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])


@pytest.fixture(scope="module")
def layer():
    """MiniLM's first feed-forward weight, 80% pruned in 1x4 blocks and quantized, and its bias."""
    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    with safe_open(path, "pt") as checkpoint:
        weight, bias = (checkpoint.get_tensor(f"{MODULE}.{part}") for part in ("weight", "bias"))
    scales = weight.abs().amax(1) / 127
    blocks = weight.view(-1, 4)
    norms = blocks.norm(dim=1)
    blocks[norms <= norms.quantile(0.8)] = 0
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    return torch.quantize_per_channel(weight, scales, zero_points, 0, torch.qint8), bias


@pytest.fixture(scope="module")
def packed(layer):
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, "fbgemm"
    yield torch.ops.sparse.qlinear_prepack(*layer, 1, 4)
    torch.backends.quantized.engine = before


@pytest.fixture(scope="module")
def http(packed):
    twelve = packed.__getstate__()[0]
    fields = [value.tolist() if torch.is_tensor(value) else value for value in twelve]
    saved = io.BytesIO()
    torch.save(twelve, saved)
    with running_server(env={"SPARSE8_ISA": ""}) as server, connect(server) as client:
        for response in (
            client.put("/v2/models/from-json", json=dict(zip(PYTORCH_FIELDS, fields, strict=True))),
            client.put("/v2/models/from-file?format=pytorch", content=saved.getvalue()),
        ):
            assert response.status_code == 201, response.text
            assert response.json()["layers"][0]["sparsity"] == pytest.approx(0.8, abs=0.001)
        yield client


def test_the_server_runs_the_best_path_that_this_cpu_has(http):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    paths = {
        "avx512_vnni": "avx512vnni",
        "avx_vnni": "avxvnni",
        "avx512bw": "avx512",
        "avx2": "avx2",
        "asimddp": "neon",
    }
    best = next((path for flag, path in paths.items() if flag in flags), "portable")
    assert http.get("/v2").json()["isa"] == best


@uploaded_both_ways
@in_both_forms
@pytest.mark.parametrize("rows", [1, 5, 64])
@pytest.mark.parametrize(
    ("operator", "activation"), [("qlinear", "none"), ("qlinear_relu", "relu")]
)
def test_equals_pytorch_for_inputs_to_127(http, packed, name, binary, rows, operator, activation):
    x = np.random.default_rng(rows).integers(0, 128, (rows, 384), np.uint8)
    q = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x), INPUT_SCALE, INPUT_ZERO_POINT)
    expected = getattr(torch.ops.sparse, operator)(q, packed, OUTPUT_SCALE, OUTPUT_ZERO_POINT)
    y = infer(http, name, x, binary, activation=activation, **PAIRS)
    assert len(np.unique(y)) > 20
    assert_same(y, expected.int_repr().numpy())


@uploaded_both_ways
@in_both_forms
def test_equals_exact_arithmetic_for_inputs_to_255(http, layer, name, binary):
    weight, bias = layer
    x = np.random.default_rng(0).integers(0, 256, (64, 384), np.uint8)
    x[0] = 255
    sums = (x.astype(np.int64) - INPUT_ZERO_POINT) @ weight.int_repr().numpy().astype(np.int64).T
    given = {"input_scale": INPUT_SCALE, "input_zero_point": INPUT_ZERO_POINT}
    assert_same(infer(http, name, x, binary, output_datatype="INT32", **given), sums.astype("i4"))

    s = np.float32(INPUT_SCALE) * weight.q_per_channel_scales().float().numpy()
    scaled = (sums.astype(np.float32) + bias.numpy() / s) * (s / np.float32(OUTPUT_SCALE))
    expected = np.clip(np.rint(scaled) + OUTPUT_ZERO_POINT, 0, 255).astype(np.uint8)
    assert_same(infer(http, name, x, binary, **PAIRS), expected)
