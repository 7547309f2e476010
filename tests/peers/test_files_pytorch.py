import numpy as np
import pytest
import torch
import torch.ao.quantization as tq
from torch import nn
from torch.ao.nn.sparse import quantized as sparse

import sparse8
from tests.layers import assert_same

X = torch.randn(20, 16, generator=torch.Generator().manual_seed(0))
ROUTES = {
    "module": torch.save,
    "state_dict": lambda module, path: torch.save(module.state_dict(), path),
    "script": lambda module, path: torch.jit.save(torch.jit.script(module), path),
}


@pytest.fixture(autouse=True)
def fbgemm(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")


@pytest.mark.parametrize("route", ROUTES)
def test_a_static_linear_keeps_its_pairs(tmp_path, route):
    net = nn.Sequential(tq.QuantStub(), nn.Linear(16, 8), nn.ReLU(), tq.DeQuantStub()).eval()
    net = tq.fuse_modules(net, [["1", "2"]])
    net.qconfig = tq.get_default_qconfig("fbgemm")
    tq.prepare(net, inplace=True)(X)
    net = tq.convert(net)
    ROUTES[route](net, tmp_path / "m.pt")
    model = sparse8.load(tmp_path / "m.pt", ["1"] if route == "state_dict" else None)
    found = model(net[0](X).int_repr().numpy()).astype(int)
    assert np.abs(found - net[:2](X).int_repr().numpy()).max() <= 1


def test_a_dynamic_sequential_is_picked_with_its_relu(tmp_path):
    net = tq.quantize_dynamic(nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4)))
    torch.save(net, tmp_path / "m.pt")
    with pytest.raises(sparse8.Sparse8Error, match=r"'0' \[8, 16\], '2' \[4, 8\]"):
        sparse8.load(tmp_path / "m.pt")
    found = sparse8.load(tmp_path / "m.pt", ["0", "2"])(X.numpy(), reduce_range=True)
    np.testing.assert_allclose(found, net(X).numpy(), atol=1e-5)


def test_a_sparse_layer_goes_there_and_back(tmp_path):
    weight = torch.randn(8, 16) * (torch.rand(8, 4) < 0.5).repeat_interleave(4, 1)
    weight = torch.quantize_per_tensor(weight, 0.03, 0, torch.qint8)
    packed = torch.ops.sparse.qlinear_prepack(weight, torch.randn(8), 1, 4)
    x = torch.quantize_per_tensor(X.clamp(-3, 3), 0.05, 63, torch.quint8)
    expected = torch.ops.sparse.qlinear(x, packed, 0.1, 128).int_repr()
    torch.save(packed, tmp_path / "m.pt")
    (layer,) = sparse8.load(tmp_path / "m.pt").layers
    pairs = {"input_scale": 0.05, "input_zero_point": 63, "output_scale": 0.1}
    assert (layer(x.int_repr().numpy(), **pairs, output_zero_point=128) == expected.numpy()).all()

    fields = list(layer.to_state().values())[:12]
    state = tuple(torch.tensor(f) if isinstance(f, np.ndarray) else f for f in fields)
    back = torch.ScriptObject.__new__(torch.ScriptObject)
    back.__setstate__((state, packed.__getstate__()[1]))
    assert torch.equal(torch.ops.sparse.qlinear(x, back, 0.1, 128).int_repr(), expected)


def sparse_module(kind, block, zero_point=0):
    kept = torch.rand(8 // block[0], 16 // block[1]) < 0.5
    weight = torch.randn(8, 16) * torch.kron(kept, torch.ones(block, dtype=torch.bool))
    weight = torch.quantize_per_tensor(weight, 0.03, zero_point, torch.qint8)
    module = kind(16, 8, *block)
    module.set_weight_bias(weight, torch.randn(8), *block)
    return module


@pytest.mark.parametrize("route", ROUTES)
def test_a_static_sparse_module_matches_bit_for_bit(tmp_path, route):
    module = sparse_module(sparse.Linear, (1, 4))
    module.scale, module.zero_point = 0.1, 120
    x = torch.quantize_per_tensor(X.clamp(-3, 3), 0.05, 63, torch.quint8)
    ROUTES[route](module, tmp_path / "m.pt")
    found = sparse8.load(tmp_path / "m.pt")(
        x.int_repr().numpy(), input_scale=0.05, input_zero_point=63
    )
    assert_same(found, module(x).int_repr().numpy())


@pytest.mark.parametrize("route", ROUTES)
def test_a_dynamic_sparse_module_matches(tmp_path, monkeypatch, route):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    module = sparse_module(sparse.dynamic.Linear, (1, 4), zero_point=5)
    ROUTES[route](module, tmp_path / "m.pt")
    assert_same(sparse8.load(tmp_path / "m.pt")(X.numpy()), module(X).numpy())
