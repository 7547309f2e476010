import copy

import numpy as np
import pytest
import torch
import torch.ao.quantization as tq
from torch import nn
from torch.ao.nn.sparse import quantized as sparse
from torch.ao.quantization import quantize_fx

import sparse8
from sparse8_cli import main
from tests.layers import assert_same
from tests.peers.checkpoints import Residual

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


def test_a_dynamic_sequential_comes_with_its_relu(tmp_path):
    net = tq.quantize_dynamic(nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4)))
    torch.save(net, tmp_path / "m.pt")
    for layers in None, ["0", "2"]:
        found = sparse8.load(tmp_path / "m.pt", layers)(X.numpy(), reduce_range=True)
        np.testing.assert_allclose(found, net(X).numpy(), atol=1e-5)


def calibrated(net):
    net.eval().qconfig = tq.get_default_qconfig("fbgemm")
    for module in net.modules():
        if isinstance(module, nn.GELU):
            module.qconfig = None
    tq.prepare(net, inplace=True)(X)
    return tq.convert(net)


@pytest.mark.parametrize("route", ROUTES)
def test_a_module_between_two_layers_is_never_skipped(tmp_path, route):
    net = tq.quantize_dynamic(nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4)))
    ROUTES[route](net, tmp_path / "m.pt")
    with pytest.raises(sparse8.Sparse8Error, match=r"the module '1'.* between it and '2'"):
        sparse8.load(tmp_path / "m.pt", ["0", "2"])


@pytest.mark.parametrize("route", ROUTES)
def test_a_stated_gelu_between_two_pairs(tmp_path, route):
    stage = [tq.QuantStub(), nn.Linear(16, 16), tq.DeQuantStub()]
    net = calibrated(nn.Sequential(*stage, nn.GELU(), *copy.deepcopy(stage)))
    ROUTES[route](net, tmp_path / "m.pt")
    first, second = sparse8.load(tmp_path / "m.pt", ["1:gelu", "5"]).layers
    assert (first.defaults.activation, first.defaults.output_scale) == ("gelu", None)
    assert second.defaults.input_scale == net[4].scale.item()
    found = sparse8.Model([first, second])(net[0](X).int_repr().numpy()).astype(int)
    assert np.abs(found - net[:6](X).int_repr().numpy()).max() <= 2  # one step a layer


class Declared(nn.Module):
    """Runs `quant` and then its layers, in whatever order they are declared."""

    def __init__(self, *names):
        super().__init__()
        self.layers = sorted(set(names) - {"quant"})
        for name in names:
            self.add_module(name, tq.QuantStub() if name == "quant" else nn.Linear(16, 16))

    def forward(self, x):
        for name in ("quant", *self.layers):
            x = getattr(self, name)(x)
        return x


@pytest.mark.parametrize(
    ("names", "fed"), [(("a", "quant"), "a"), (("quant", "a", "b"), "a"), (("a", "quant", "b"), "")]
)
def test_a_quantize_gives_its_pair_to_no_layer_that_it_does_not_feed(tmp_path, names, fed):
    net = calibrated(Declared(*names))
    torch.save(net.state_dict(), tmp_path / "m.pt")
    for name in net.layers:
        (layer,) = sparse8.load(tmp_path / "m.pt", [name]).layers
        assert layer.defaults.input_scale == (net.quant.scale.item() if name == fed else None)


def test_an_fx_state_dict_in_a_checkpoint_keeps_its_pairs(tmp_path):
    mapping = tq.get_default_qconfig_mapping("fbgemm")
    observed = quantize_fx.prepare_fx(nn.Sequential(nn.Linear(16, 8)).eval(), mapping, (X,))
    observed(X)
    net = quantize_fx.convert_fx(observed)
    torch.save({"epoch": 3, "model": net.state_dict()}, tmp_path / "m.pt")
    model = sparse8.load(tmp_path / "m.pt", ["model.0"])
    scale, zero_point = model.layers[0].defaults.qparams("output")
    found = sparse8.dequantize(model(X.numpy(), output_datatype="UINT8"), scale, zero_point)
    assert model.layers[0].defaults.input_scale == net.state_dict()["0_input_scale_0"].item()
    np.testing.assert_allclose(found, net(X).numpy(), atol=1.01 * scale)


@pytest.mark.filterwarnings("error::sparse8.Sparse8Warning")
@pytest.mark.parametrize("route", ["module", "script"])
@pytest.mark.parametrize("last", [nn.Identity, nn.ReLU])
def test_a_plain_sequential_loads_whole(tmp_path, route, last):
    layers = nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8), last()
    net = calibrated(nn.Sequential(tq.QuantStub(), *layers, tq.DeQuantStub()))
    ROUTES[route](net, tmp_path / "m.pt")
    model = sparse8.load(tmp_path / "m.pt")
    pair = model.layers[-1].defaults.qparams("output")
    found = sparse8.dequantize(model(X.numpy(), output_datatype="UINT8"), *pair)
    np.testing.assert_allclose(found, net(X).numpy(), atol=1.01 * pair[0])


@pytest.mark.parametrize("route", ["state_dict", "script"])
def test_an_fx_layer_keeps_its_relu_and_warns(tmp_path, route):
    mapping = tq.get_default_qconfig_mapping("fbgemm")
    float_net = nn.Sequential(nn.Linear(16, 8), nn.ReLU()).eval()
    observed = quantize_fx.prepare_fx(float_net, mapping, (X,))
    observed(X)
    net = quantize_fx.convert_fx(observed)
    ROUTES[route](net, tmp_path / "m.pt")
    with pytest.warns(sparse8.Sparse8Warning, match="input -> '0' -> relu -> output"):
        model = sparse8.load(tmp_path / "m.pt")
    np.testing.assert_allclose(model(X.numpy()), net(X).numpy(), atol=0.03)


def test_a_relu_inside_a_residual_block_is_not_taken_for_a_relu(tmp_path):
    net = nn.Sequential(nn.Linear(16, 8), Residual(nn.ReLU()), nn.Linear(8, 4))
    torch.save(tq.quantize_dynamic(net), tmp_path / "m.pt")
    with pytest.raises(sparse8.Sparse8Error, match=r"'Residual'.* between it and '2'"):
        sparse8.load(tmp_path / "m.pt", ["0", "2"])


def test_a_statement_against_the_file_is_refused(tmp_path):
    net = tq.quantize_dynamic(nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4)))
    torch.save(net, tmp_path / "m.pt")
    with pytest.raises(sparse8.Sparse8Error, match=r"Tanh.*a chain can't run"):
        sparse8.load(tmp_path / "m.pt", ["0:relu", "2"])


def test_several_layers_of_a_state_dict_need_their_activations(tmp_path):
    net = nn.ModuleDict({"fc1": nn.Linear(16, 8), "fc2": nn.Linear(8, 4)})
    net = tq.quantize_dynamic(net)
    torch.save(net.state_dict(), tmp_path / "m.pt")
    with pytest.raises(sparse8.Sparse8Error, match="between 'fc1' and 'fc2'"):
        sparse8.load(tmp_path / "m.pt", ["fc1", "fc2"])
    found = sparse8.load(tmp_path / "m.pt", ["fc1:relu", "fc2:none"])(X.numpy(), reduce_range=True)
    np.testing.assert_allclose(found, net["fc2"](net["fc1"](X).relu()).numpy(), atol=1e-5)


def test_a_file_without_checksums_loads(tmp_path):
    net = tq.quantize_dynamic(nn.Sequential(nn.Linear(16, 8)))
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(net, tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    found = sparse8.load(tmp_path / "m.pt")(X.numpy(), reduce_range=True)
    np.testing.assert_allclose(found, net(X).numpy(), atol=1e-5)


def test_bfloat16_tensors_serve_as_weights_and_input():
    weight, x = torch.randn(8, 16).bfloat16().requires_grad_(), X.bfloat16()
    assert_same(sparse8.compress(weight)(x), sparse8.compress(weight.float())(x.float()))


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


def test_convert_prints_the_chain_of_a_file_that_cannot_show_it(tmp_path, capsys):
    net = calibrated(nn.Sequential(tq.QuantStub(), nn.Linear(16, 8), tq.DeQuantStub()))
    torch.save(net.state_dict(), tmp_path / "m.pt")
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(tmp_path / "m.pt"), str(tmp_path / "m.json")])
    assert "exactly: input -> '1' -> output" in capsys.readouterr().err
