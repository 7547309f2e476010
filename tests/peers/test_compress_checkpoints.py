"""Checkpoints as PyTorch and Transformers write them, against those tools' own answers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from sparse8 import Sparse8Error
from tests.peers.checkpoints import ROUTES, Residual, gap, read, trained

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta", "ignore::FutureWarning")
EXACT = 1e-5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def saved(tmp_path):
    def save(net, route="module.pt"):
        ROUTES[route](trained(net), tmp_path / route)
        return tmp_path / route

    return save


def around(*between):
    return nn.Sequential(nn.Linear(8, 12), *between, nn.Linear(12, 4))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_norm_is_folded(saved, route, affine, order):
    net = around(*[nn.BatchNorm1d(12, affine=affine), nn.ReLU()][::order])
    path, eps = saved(net, route), None if route == "module.pt" else 1e-5
    if eps:
        with pytest.raises(Sparse8Error, match="give it with norm_eps"):
            read(path, "0", "3", activations=["relu"])
    layers, warnings = read(path, "0", "3", activations=["relu"], norm_eps=eps)
    assert gap(layers, net) < EXACT
    assert not warnings


@pytest.mark.parametrize(("route", "eps"), [("module.pt", None), ("state.pt", 0.8)])
def test_another_eps(saved, route, eps):
    net = around(nn.BatchNorm1d(12, 0.8), nn.ReLU())
    layers, warnings = read(saved(net, route), "0:relu", "3", norm_eps=eps)
    assert gap(layers, net) < EXACT
    assert not warnings


@pytest.mark.parametrize("picks", [(), ("0", "3")])
@pytest.mark.parametrize("script", [False, True])
def test_a_saved_module_keeps_its_relu(tmp_path, picks, script):
    net = around(nn.ReLU(), nn.Dropout()).eval()
    torch.jit.script(net).save(tmp_path / "m.pt") if script else torch.save(net, tmp_path / "m.pt")
    layers, warnings = read(tmp_path / "m.pt", *picks)
    assert gap(layers, net) < EXACT
    assert not warnings


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "between",
    [nn.Tanh(), nn.LeakyReLU(), nn.LayerNorm(12), Residual(nn.ReLU()), Residual(nn.Dropout())],
    ids=lambda module: type(module).__name__,
)
def test_what_a_chain_cannot_run_is_refused(saved, route, between):
    with pytest.raises(Sparse8Error, match=r"the module '.*1.*between it and '.*2'"):
        read(saved(around(between), route), "0", "2")


@pytest.mark.parametrize("between", [nn.Tanh(), nn.GELU(), Residual(nn.BatchNorm1d(12))])
def test_a_statement_against_the_file_is_refused(saved, between):
    with pytest.raises(Sparse8Error, match=r"can't run|gelu, not relu"):
        read(saved(around(between)), "0:relu", "2")


def test_the_advice_for_a_norm_between_unknown_modules_works(saved):
    net = around(nn.ReLU(), nn.BatchNorm1d(12), nn.Dropout())
    path = saved(net, "state.pt")
    with pytest.raises(Sparse8Error, match=r'Pick that too, with layers=\["2"'):
        read(path, "0:relu", "4")
    assert gap(read(path, "0:relu", "2:none", "4", norm_eps=1e-5)[0], net) < EXACT


class Named(nn.Module):
    def __init__(self, out_features=4):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 12), nn.Linear(12, out_features)
        self.bn = nn.BatchNorm1d(12)

    def forward(self, x):
        return self.fc2(self.bn(self.fc1(x)).relu())


@pytest.mark.parametrize("route", ROUTES)
def test_a_norm_that_code_calls_must_be_picked(saved, route):
    path = saved(net := Named(), route)
    with pytest.raises(Sparse8Error, match=r"pick it too, in its turn, with layers=\S*bn"):
        read(path, "fc1:relu", "fc2")
    assert gap(read(path, "fc1:none", "bn:relu", "fc2", norm_eps=1e-5)[0], net) < EXACT
    assert read(path, "fc1:relu", "fc2", ignored=["bn"])[1] == []
    with pytest.raises(Sparse8Error, match=r"would not run.*ignore='\S*bn'"):
        read(path, "fc1:relu")


def test_a_norm_that_could_follow_the_chain_is_not_left_out_unasked(saved):
    with pytest.raises(Sparse8Error, match="'bn' beside 'fc2', which the result would not run"):
        read(saved(Named(12), "state.pt"), "fc1:relu", "fc2")


def test_another_activation_that_code_may_call_is_not_left_out_unasked(saved):
    net = nn.ModuleDict({"fc1": nn.Linear(8, 12), "fc2": nn.Linear(12, 4), "act": nn.Tanh()})
    with pytest.raises(Sparse8Error, match=r"'Tanh'.*ignore='act'"):
        read(saved(net), "fc1:relu", "fc2")
    assert read(saved(net), "fc1:relu", "fc2", ignored=["act"])[1] == []


@pytest.mark.parametrize("picks", [(), ("1", "3")])
def test_modules_around_the_layers_are_left_out_only_by_name(saved, picks):
    net = nn.Sequential(nn.LayerNorm(8), *around(nn.ReLU()), nn.Softmax(-1))
    path = saved(net)
    for ignored, missing in ([], "0"), (["0"], "4"):
        with pytest.raises(Sparse8Error, match=f"ignore='{missing}'"):
            read(path, *picks, ignored=ignored)
    assert gap(read(path, *picks, ignored=["0", "4"])[0], net[1:4]) < EXACT


@pytest.mark.parametrize("route", ROUTES)
def test_a_layer_inside_a_residual_block_is_warned_of(saved, route):
    path = saved(around(Residual(nn.Linear(12, 12))), route)
    (warning,) = read(path, "0:none", "inner:none", "2")[1]
    assert "such as a residual sum" in warning


def pruned(layer):
    prune.l1_unstructured(layer, "bias", 0.5)
    return prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize(
    ("change", "route"),
    [
        *(
            (change, route)
            for change in (pruned, nn.utils.weight_norm, nn.utils.spectral_norm)
            for route in ("module.pt", "state.pt")
        ),
        (lambda layer: nn.utils.weight_norm(layer, dim=None), "state.pt"),
        (lambda layer: parametrizations.weight_norm(layer, dim=1), "state.pt"),
        (parametrizations.weight_norm, "state.safetensors"),
        (parametrizations.spectral_norm, "state.pt"),
    ],
)
def test_a_weight_is_computed_as_the_module_computes_it(saved, change, route):
    net, other = (nn.Sequential(change(nn.Linear(8, 12))) for _ in range(2))
    net.load_state_dict(other.state_dict())  # which leaves `weight` stale
    path = saved(net, route)
    for picks in (), ("0",):
        assert gap(read(path, *picks)[0], net) < EXACT


def test_a_pruned_attention_projection(saved):
    attention = nn.MultiheadAttention(8, 2)
    nn.init.normal_(attention.in_proj_bias)
    prune.l1_unstructured(attention, "in_proj_weight", 0.5)
    for name in "in_proj_weight", "in_proj_weight_orig":
        (layer,), _ = read(saved(attention, "state.pt"), name)
        np.testing.assert_array_equal(layer.weight, attention.in_proj_weight.detach())
        np.testing.assert_array_equal(layer.bias, attention.in_proj_bias.detach())


def test_an_unknown_parametrization_is_refused_with_advice_that_works(saved):
    net = nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 12)))
    parametrize.register_parametrization(net[0], "weight", nn.Tanh())
    with pytest.raises(Sparse8Error, match=r"parametrizations\.weight\.1"):
        read(saved(net, "state.pt"))
    net = nn.Sequential(parametrizations.orthogonal(nn.Linear(8, 12)))
    with pytest.raises(Sparse8Error, match="remove_parametrizations"):
        read(saved(net, "state.pt"))
    parametrize.remove_parametrizations(net[0], "weight")
    assert gap(read(saved(net, "state.pt"))[0], net) < EXACT


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "layout",
    [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc],
)
def test_sparse_tensors(tmp_path, layout, dtype):
    weight = (torch.randn(8, 12) * (torch.rand(8, 12) < 0.3)).to(dtype)
    blocks = (2, 4) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    sparse = weight.to_sparse(layout=layout, blocksize=blocks)
    for value in sparse, {"fc.weight": nn.Parameter(sparse), "fc.bias": torch.ones(8)}:
        torch.save(value, tmp_path / "m.pt")
        np.testing.assert_array_equal(read(tmp_path / "m.pt")[0][0].weight, weight.float())


def test_a_file_without_checksums(saved):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(net := around(nn.ReLU()))
    finally:
        torch.serialization.set_crc32_options(True)
    assert gap(read(path)[0], net) < EXACT


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gpt2_from_a_folder_an_index_or_a_shard(tmp_path, dtype):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=40, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    layer = model.transformer.h[0].attn.c_proj
    nn.init.normal_(layer.bias)
    model.save_pretrained(folder := tmp_path / "gpt2", max_shard_size=600)
    model.float()
    name, key = "attn.c_proj", b"attn.c_proj.weight"
    (shard,) = (path for path in folder.glob("*.safetensors") if key in path.read_bytes())
    for path in folder, folder / "model.safetensors.index.json", shard:
        layers, warnings = read(path, name)
        assert gap(layers, layer) < EXACT
        assert not warnings

    alone = shutil.copy(shard, tmp_path)
    with pytest.raises(Sparse8Error, match="transposed=False if it computes"):
        read(alone, name)
    with pytest.raises(Sparse8Error, match=r"tied .* 'transformer\.wte'"):
        read(folder, "lm_head")
    assert gap(read(folder, "wte")[0], model.lm_head) < EXACT


def test_tied_weights_that_safetensors_saves_once(tmp_path):
    from safetensors.torch import save_model

    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    net[2].weight = net[0].weight
    save_model(net, tmp_path / "m.safetensors")
    assert gap(read(tmp_path / "m.safetensors", "0:relu", "2")[0], net) < EXACT
