import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.nn import quantized
from torch.ao.nn.sparse import quantized as sparse
from torch.nn.utils import prune

import sparse8
import sparse8.torch
from sparse8.errors import FormatError, ParameterError, TensorError
from sparse8.torch import Linear, compress, convert, export
from sparse8_cli import main
from tests.compression.models import features, relative

X = torch.from_numpy(features(400))
NEW = torch.from_numpy(features(50, seed=1))


@pytest.fixture(autouse=True)
def settled():
    engine = torch.backends.quantized.engine
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.backends.quantized.engine = engine


def mlp():
    return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 48))


def gap(found, exact):
    return relative(np.asarray(found), np.asarray(exact))


def packed(kind, features, channels):
    """Weights within 63, so that no two products saturate PyTorch's 16 bits."""
    kept = (torch.rand(channels, features // 4) > 0.7).repeat_interleave(4, dim=1)
    weight = torch.randint(-63, 64, (channels, features)) * kept * 0.004
    layer = kind(features, channels, 1, 4)
    layer.set_weight_bias(
        torch.quantize_per_tensor(weight, 0.004, 0, torch.qint8), torch.randn(channels), 1, 4
    )
    layer.scale, layer.zero_point = 0.03, 120
    return layer


def static_model():
    torch.backends.quantized.engine = "fbgemm"
    layers = packed(sparse.Linear, 32, 64), nn.ReLU(), packed(sparse.Linear, 64, 24)
    return nn.Sequential(
        quantized.Quantize(0.03, 128, torch.quint8), *layers, quantized.DeQuantize()
    )


def test_a_two_layer_sparse_model_gives_the_same_bits(tmp_path):
    model = static_model()
    fast = convert(model)
    assert [type(fast[at]) for at in (1, 3)] == [Linear] * 2
    assert type(model[1]) is sparse.Linear
    assert len(model(X).unique()) > 100
    assert torch.equal(fast(X), model(X))
    export(fast, NEW, tmp_path / "m.safetensors")
    np.testing.assert_array_equal(sparse8.load(tmp_path / "m.safetensors")(X.numpy()), model(X))


def test_a_dynamic_sparse_model_gives_the_same_bits(tmp_path):
    torch.backends.quantized.engine = "qnnpack"
    kind = sparse.dynamic.Linear
    model = nn.Sequential(packed(kind, 32, 64), nn.Tanh(), packed(kind, 64, 24))
    fast = convert(model)
    assert torch.equal(fast(NEW), model(NEW))
    export(fast, NEW, tmp_path / "m.safetensors")
    assert sparse8.load(tmp_path / "m.safetensors").dynamic == "tensor"


@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
def test_dense_quantized_models(engine):
    torch.backends.quantized.engine, tools = engine, torch.ao.quantization
    dynamic = tools.quantize_dynamic(mlp())
    assert gap(convert(dynamic)(NEW), dynamic(NEW)) < 0.03
    static = nn.Sequential(tools.QuantStub(), *mlp(), tools.DeQuantStub()).eval()
    static = tools.fuse_modules(static, ["1", "2"])
    static.qconfig = tools.get_default_qconfig(engine)
    tools.prepare(static, inplace=True)(X)
    static = tools.convert(static)
    assert convert(static)[1].relu
    assert gap(convert(static)(NEW), static(NEW)) < 0.01


def test_pruning_masks():
    model = nn.Sequential(*mlp(), nn.LayerNorm(48), nn.Linear(48, 4))
    with torch.enable_grad():
        prune.l1_unstructured(model[0], "weight", 0.8)
        prune.l1_unstructured(model[3], "weight", 0.1)
        prune.remove(prune.l1_unstructured(model[2], "weight", 0.5), "weight")
    model[0].weight_orig *= 2  # as a step of training would, after the last call
    fast = convert(model)
    assert [type(fast[at]) for at in (0, 2, 4)] == [Linear, Linear, nn.Linear]
    assert not fast[0].weight[model[0].weight_mask == 0].any()
    assert gap(fast(NEW), model(NEW)) < 0.03


def test_compress_leaves_the_module_alone_and_exports_a_chain(tmp_path):
    model = mlp()
    before = pickle.dumps(model[0].weight.numpy()), model(NEW)
    fast = compress(model, X.split(50), sparsity=0.7, recover=0.005)
    assert pickle.dumps(model[0].weight.numpy()) == before[0]
    assert model.training
    kept = sum(int(fast[at].weight.count_nonzero()) for at in (0, 2))
    assert kept / (80 * 128) == pytest.approx(0.3, abs=0.01)
    assert gap(fast(NEW), before[1]) < 0.15
    export(fast, NEW[:1], tmp_path / "m.safetensors")
    chain = sparse8.load(tmp_path / "m.safetensors")
    assert isinstance(chain, sparse8.Model)
    np.testing.assert_array_equal(chain(NEW.numpy()), fast(NEW))


def test_the_result_can_be_saved():
    fast, other = (compress(mlp(), X, sparsity=share) for share in (0.5, 0))
    torch.save(fast.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for copy in other, pickle.loads(pickle.dumps(fast)):
        assert torch.equal(copy(NEW), fast(NEW))


def test_a_lone_layer_with_features_of_very_different_sizes(tmp_path):
    layer, sizes = nn.Linear(32, 32), torch.logspace(-2, 4, 32)
    layer.weight /= sizes
    fast = compress(layer, X * sizes, sparsity=0)
    assert gap(fast(NEW * sizes), layer(NEW * sizes)) < 0.03
    assert gap(nn.functional.linear(NEW * sizes, fast.weight, fast.bias), fast(NEW * sizes)) < 0.03
    export(fast, NEW * sizes, tmp_path / "m.onnx")
    assert gap(sparse8.load(tmp_path / "m.onnx")((X * sizes).numpy()), fast(X * sizes)) < 1e-3


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.head, self.unused = nn.Linear(32, 40), mlp(), nn.Linear(3, 3)

    def forward(self, left, right, scale=1.0):
        return {"near": self.tower(left) * self.tower(right), "own": self.head(left) * scale}


@pytest.mark.parametrize(
    "form", [lambda *x: x, lambda a, b, c: {"scale": c, "right": b, "left": a}]
)
def test_tuples_and_dicts_and_a_layer_that_runs_twice(tmp_path, form):
    model = Towers()
    fast = compress(model, (form(x, x.flip(0), 2.0) for x in X.split(40)), 0.5)
    assert fast.tower.layer.sparsity == 0
    assert (type(fast.tower), type(fast.unused)) == (Linear, nn.Linear)
    export(fast, form(X[:3], X[3:6], 2.0), tmp_path / "m.safetensors")
    found = sparse8.load(tmp_path / "m.safetensors")({"left": NEW.numpy(), "right": X[:50].numpy()})
    for name, exact in model(NEW, X[:50], 2.0).items():
        assert gap(found[name], exact) < 0.15


def test_pytorchs_own_transformer_runs_our_layers():
    block = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    model, x = nn.TransformerEncoder(block, 1).eval(), NEW.reshape(5, 10, 32)
    fast = compress(model, X.reshape(10, 4, 10, 32).unbind(), 0.3)
    padding = torch.arange(10) >= torch.tensor([[10], [4], [7], [9], [10]])
    for options in {}, {"src_key_padding_mask": padding}:
        assert 1e-4 < gap(fast(x, **options), model(x, **options)) < 0.1


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(x) * (2 if len(x) == 50 else 1)


def test_code_that_branches_on_a_size(tmp_path):
    with pytest.raises(FormatError, match="branches"):
        compress(Branching(), X.split([50, 60, 70, 80, 140]))
    fast = compress(Branching(), X.split(50), 0)
    with pytest.warns(sparse8.Sparse8Warning, match="only the example's batch"):
        export(fast, NEW, tmp_path / "m.safetensors")
    with pytest.raises(TensorError, match="must be"):
        sparse8.load(tmp_path / "m.safetensors")(X.numpy())


def test_by_default_nothing_is_pruned_and_zeros_are_kept():
    model = mlp()
    model[0].weight[:, :16] = 0
    fast = compress(model, X)
    assert [fast[at].layer.sparsity for at in (0, 2)] == [0.5, 0]
    assert gap(fast(NEW), model(NEW)) < 0.02


def test_repeated_samples_are_not_held_out_and_the_card_travels(tmp_path):
    fast = compress(mlp(), [X[:200], X[:200].flip(0), X[:50]], min_agreement=0.9)
    export(fast, NEW, tmp_path / "m.safetensors")
    card = sparse8.load(tmp_path / "m.safetensors").card
    assert (card["report"]["calibration_samples"], card["report"]["held_out_samples"]) == (160, 40)
    assert card["report"]["agreement"] >= 0.9
    assert card["report"]["sparsity"] > 0.3


def test_a_layer_that_8_bits_harm_stays_in_float():
    model = nn.Sequential(*mlp(), nn.ReLU(), nn.Linear(48, 16, bias=False))
    model[0].weight[:, 1::2] = -model[0].weight[:, ::2]
    x = 300 * torch.randn(400, 16).repeat_interleave(2, 1) + X
    fast = compress(model, x)
    assert [type(fast[at]) for at in (0, 2, 4)] == [nn.Linear, Linear, Linear]
    assert gap(fast(x), model(x)) < 0.03


def command(line):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(f"compress {line} --calibration x.npy -o out.safetensors".split())
    return sparse8.load("out.safetensors").layers


def assert_same_weights(one, other):
    for name, value in one.to_state().items():
        np.testing.assert_array_equal(other.to_state()[name], value, name)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--sparsity 0.6", {"sparsity": 0.6}),
        ("--min-agreement 0.9", {"min_agreement": 0.9}),
    ],
)
def test_every_entry_point_gives_the_same_weights(tmp_path, monkeypatch, flags, options):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    layer, model = nn.Linear(32, 48), mlp()
    torch.save(layer.state_dict(), "layer.pt")
    expected = sparse8.compress(layer.weight, layer.bias, calibration=X, **options)
    assert_same_weights(compress(layer, X.split(50), **options).layer, expected)
    assert_same_weights(command(f"layer.pt {flags}")[0], expected)

    free = {"x": {0: "rows"}}
    torch.onnx.export(model, (X,), "m.onnx", input_names=["x"], dynamic_axes=free, dynamo=False)
    fast, chain = compress(model, X, **options), command(f"m.onnx {flags}")
    for module, layer in zip(fast[::2], chain, strict=True):
        np.testing.assert_array_equal(module.layer.to_dense(), layer.to_dense())


def test_a_mask_that_is_true_at_padding():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = mlp(), nn.Linear(48, 3)

        def forward(self, x, mask):
            real = ~mask[..., None]
            return {"logits": self.head((self.layers(x) * real).sum(1) / real.sum(1))}

    def batch(length, seed):
        x = torch.from_numpy(features(40 * length, seed=seed)).reshape(40, length, 32)
        mask = torch.arange(length) >= torch.randint(1, length, (40, 1))
        return x.masked_fill(mask[..., None], 0), mask

    model, new = Pooled(), batch(12, 99)
    fast = compress(model, [batch(8 + at % 3, at) for at in range(10)], 0.6)
    assert gap(fast(*new)["logits"], model(*new)["logits"]) < 0.05


def test_a_poor_result_is_called_poor():
    with pytest.warns(sparse8.Sparse8Warning, match="the result is poor"):
        compress(mlp(), torch.randn(400, 32), 0.97)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: compress(mlp(), []), TensorError, "empty"),
        (lambda: compress(mlp(), ["a text"]), TensorError, "must be a tensor"),
        (lambda: compress(mlp(), {"input": X}), TensorError, "must be a list"),
        (lambda: compress(mlp(), [(X, X)]), TensorError, "does not fit"),
        (lambda: compress(mlp(), [X[:, :8]]), TensorError, "cannot run on a sample"),
        (lambda: compress(mlp(), [X, X.double()]), TensorError, "may differ only"),
        (lambda: compress(mlp(), [X, X[:, :8], X]), TensorError, "cannot run on a sample"),
        (lambda: compress(mlp(), [X / 0]), TensorError, "finite"),
        (lambda: compress(mlp(), [X[:20]], 0.5), TensorError, "needs at least 32"),
        (lambda: compress(mlp(), [X], 80), ParameterError, "sparsity is 80"),
        (lambda: compress(mlp().bfloat16(), [X.bfloat16()]), ParameterError, r"float\(\) first"),
        (lambda: compress(nn.ReLU(), [X]), ParameterError, "no torch.nn.Linear"),
        (lambda: convert(mlp()), ParameterError, "takes float layers"),
        (lambda: convert(mlp().state_dict()), ParameterError, "must be a torch.nn.Module"),
        (lambda: export(mlp(), X, "m.safetensors"), ParameterError, "no layer of sparse8's"),
        (lambda: convert(static_model())[1](X), TensorError, "must be a quantized tensor"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
