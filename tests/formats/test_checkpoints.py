import numpy as np
import pytest
from safetensors.numpy import save_file

from sparse8 import Sparse8Error, formats
from tests.compression.samples import find_layers, float_layer

SHAPES = {
    "net.0.attn.out": (8, 8),
    "net.0.ffn.lin1": (16, 8),
    "net.0.ffn.lin2": (8, 16),
    "net.1.ffn.lin1": (16, 8),
}


def checkpoint(transposed=False, ending="weight"):
    tensors = {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        weight, bias = float_layer(*shape, seed)
        tensors |= {f"{name}.{ending}": weight.T if transposed else weight, f"{name}.bias": bias}
    return tensors


@pytest.mark.parametrize("name", ["net.0.ffn.lin2", "net.0.ffn.lin2.weight", "ffn.lin2", "lin2"])
def test_a_layer_is_found_with_its_bias(name):
    (layer,) = find_layers(checkpoint(), [name])
    assert layer.name == "net.0.ffn.lin2"
    np.testing.assert_array_equal(layer.bias, checkpoint()["net.0.ffn.lin2.bias"])


@pytest.mark.parametrize("ending", ["weight", "kernel"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_biases_tell_the_layout_even_of_a_square_layer(name, transposed, ending):
    (layer,) = find_layers(checkpoint(transposed, ending), [name])
    np.testing.assert_array_equal(layer.weight, checkpoint()[f"{name}.weight"])


def test_a_head_does_not_take_the_layout_of_the_body():
    (layer,) = find_layers(checkpoint(True) | {"score.weight": float_layer(2, 8)[0]}, ["score"])
    assert layer.weight.shape == (2, 8)


def test_masks_of_the_weight_and_the_bias_are_applied():
    weight, bias = float_layer(8, 4)
    masked = {"fc.weight_orig": weight, "fc.weight_mask": np.tri(8, 4, dtype="f4")}
    masked |= {"fc.bias_orig": bias, "fc.bias_mask": np.arange(8, dtype="f4") % 2}
    (layer,) = find_layers(masked, [])
    np.testing.assert_array_equal(layer.weight, np.tril(weight))
    np.testing.assert_array_equal(layer.bias, bias * masked["fc.bias_mask"])


@pytest.mark.parametrize("names", [[], ["fc"]])
def test_a_parametrized_weight_is_refused(names):
    with pytest.raises(Sparse8Error, match="squash_mask"):
        find_layers({"fc.parametrizations.weight.original": float_layer(8, 4)[0]}, names)


def test_a_lone_matrix_needs_no_name_and_takes_the_given_layout_and_bias():
    weight, bias = float_layer(8, 8)
    (layer,) = find_layers({"w": weight, "norm": bias * 2}, [], transposed=True, bias=bias)
    np.testing.assert_array_equal(layer.weight, weight.T)
    np.testing.assert_array_equal(layer.bias, bias)


@pytest.mark.filterwarnings("ignore::sparse8.Sparse8Warning")
@pytest.mark.parametrize(
    ("layers", "given", "expected"),
    [
        (1, [], ["none"]),
        (1, ["relu"], ["relu"]),
        (3, ["none"], ["none", "none", "none"]),
        (3, ["gelu"], ["gelu", "gelu", "none"]),
        (3, ["none", "gelu", "relu"], ["none", "gelu", "relu"]),
    ],
)
def test_activations_are_placed(layers, given, expected):
    found = find_layers(checkpoint(), list(SHAPES)[:layers], given)
    assert [layer.activation for layer in found] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ["ffn.linear2"]}, "near matches are 'net.0.ffn.lin2'"),
        ({"names": ["zzz"]}, "'zzz' is not in the file; it has 'net.0.attn.out', "),
        ({"names": ["ffn.lin1"]}, "could be any of 'net.0.ffn.lin1', 'net.1.ffn.lin1'"),
        ({"names": []}, "no layer is named; the file has 'net.0.attn.out'"),
        ({"names": ["lin2.bias"]}, r"lin2.bias has shape \[8\]"),
        ({"names": ["0.ffn.lin1", "1.ffn.lin1"]}, "takes 8 features; .* it must take 16"),
        ({"names": ["lin2"], "activations": ["relu", "relu"]}, "activation is given 2 times"),
        ({"names": ["lin2"], "transposed": True}, r"bias has shape \[8\]; it must be \[16\]"),
        ({"names": ["lin2"], "ignored": ["0"]}, "'0', which holds a picked layer"),
        ({"names": ["lin2"], "ignored": ["lin1"]}, "'lin1', which could be any of"),
        ({"names": ["lin2"], "ignored": ["norm"]}, "'norm', which is not in the file"),
        ({"names": ["lin2", "out"], "bias": np.ones(8)}, "can go with only one"),
    ],
)
def test_bad_choices_are_explained(arguments, message):
    with pytest.raises(Sparse8Error, match=message):
        find_layers(checkpoint(), **arguments)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("fc.lora_A", "also has 'fc.lora_A'"),
        ("fc.weight_mask", "also has 'fc.weight_mask'"),
        ("fc.weight_scale_inv", "also has 'fc.weight_scale_inv'"),
        ("fc.adapter.down.weight", "also has 'fc.adapter.down.weight'"),
    ],
)
def test_an_unused_tensor_under_the_name_stops_it_until_ignored(extra, message):
    weight, _ = float_layer(8, 4)
    tensors = {"fc.weight": weight, extra: np.ones((8, 4), "f4")}
    with pytest.raises(Sparse8Error, match=message):
        find_layers(tensors, ["fc"])
    np.testing.assert_array_equal(find_layers(tensors, ["fc"], ignored=[extra])[0].weight, weight)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["fc.base_layer.weight", "fc.lora_A.default.weight"], "merge the adapter"),
        (["fc.lora_A.weight", "fc.lora_B.weight"], "only an adapter"),
        (["fc.qweight", "fc.scales"], "unpack it"),
        (["fc.weight_packed", "fc.weight_scale"], "unpack it"),
        (["fc.weight._data", "fc.weight._scale"], "unpack it"),
        (["fc.weight_v"], "lacks 'fc.weight_g'"),
        (["fc", "fc_mask"], "also has 'fc_mask'"),
    ],
)
def test_a_part_of_a_weight_is_never_taken_for_it(keys, message):
    with pytest.raises(Sparse8Error, match=message):
        find_layers(dict.fromkeys(keys, float_layer(8, 4)[0]), ["fc"])


@pytest.mark.parametrize("transposed", [False, True])
def test_without_biases_the_widening_layer_tells_a_gpt_layout(transposed):
    tensors = {"h.0.c_attn.weight": float_layer(24, 8)[0], "h.0.c_proj.weight": np.tri(8)}
    stored = {name: weight.T if transposed else weight for name, weight in tensors.items()}
    np.testing.assert_array_equal(find_layers(stored, ["c_proj"])[0].weight, np.tri(8))


@pytest.mark.parametrize("name", ["w.npy", "weight.npy", "kernel.npy"])
def test_a_square_matrix_of_no_module_needs_its_orientation(tmp_path, name):
    np.save(tmp_path / name, np.tri(8))
    found = formats.read_checkpoint(tmp_path / name)
    with pytest.raises(Sparse8Error, match="how this square weight is stored") as caught:
        formats.find_layers(found, [])
    assert caught.value.field == "transposed"
    for transposed, expected in (False, np.tri(8)), (True, np.tri(8).T):
        (layer,) = formats.find_layers(found, [], transposed=transposed)
        np.testing.assert_array_equal(layer.weight, expected)


@pytest.mark.parametrize(
    ("weight", "bias"), [("arr_0", "arr_1"), ("head.decoder.weight", "head.bias")]
)
def test_a_bias_by_another_name_is_not_dropped_unasked(weight, bias):
    tensors = dict(zip((weight, bias), float_layer(8, 4), strict=True))
    with pytest.raises(Sparse8Error, match=f"'{bias}' would fit.*ignore='{bias}'"):
        find_layers(tensors, [weight])
    assert find_layers(tensors, [weight], ignored=[bias])[0].bias is None
    (layer,) = find_layers(tensors, [weight], bias=tensors[bias])
    np.testing.assert_array_equal(layer.bias, tensors[bias])


def test_a_gate_beside_the_chain_is_not_left_out_unasked():
    shapes = {"mlp.gate.weight": (8, 4), "mlp.up.weight": (8, 4), "mlp.down.weight": (4, 8)}
    tensors = {key: np.ones(shape) for key, shape in shapes.items()}
    with pytest.raises(Sparse8Error, match=r"a gate.*ignore='mlp\.gate'"):
        find_layers(tensors, ["up:none", "down"])
    assert len(find_layers(tensors, ["up:none", "down"], ignored=["mlp.gate"])) == 2


@pytest.mark.parametrize("names", [["0.ffn.lin1", "lin2"], ["out:none", "0.ffn.lin1", "lin2:relu"]])
def test_an_activation_between_layers_must_be_stated(names):
    with pytest.raises(Sparse8Error, match=r"between 'net\.0\.ffn\.lin1' and") as caught:
        find_layers(checkpoint(), names)
    assert caught.value.field == "layers"


def test_a_lone_shard_gives_only_a_layer_that_is_whole(tmp_path):
    weight, bias = float_layer(8, 4)
    path = tmp_path / "model-00001-of-00002.safetensors"
    save_file({"a.weight": weight, "a.bias": bias, "b.weight": weight.T.copy()}, path)
    shard = formats.read_checkpoint(path)
    np.testing.assert_array_equal(formats.find_layers(shard, ["a"])[0].bias, bias)
    with pytest.raises(Sparse8Error, match=r"one shard.*ignore='b\.bias'"):
        formats.find_layers(shard, ["b"])
    assert formats.find_layers(shard, ["b"], ignored=["b.bias"])[0].bias is None
    with pytest.raises(Sparse8Error, match="one shard"):
        formats.find_layers(shard, ["a:relu", "b"], ignored=["b.bias"])
