import numpy as np
import pytest

from sparse8 import Sparse8Error, Sparse8Warning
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
        (3, [], ["none", "none", "none"]),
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


def test_a_square_matrix_of_no_module_is_warned_of():
    with pytest.warns(Sparse8Warning, match=r"is read as \[out, in\]"):
        find_layers({"w": np.tri(8)}, [])


@pytest.mark.parametrize(
    ("weight", "bias"), [("arr_0", "arr_1"), ("head.decoder.weight", "head.bias")]
)
def test_a_bias_by_another_name_is_warned_of(weight, bias):
    with pytest.warns(Sparse8Warning, match=f"no bias, though '{bias}' would fit"):
        find_layers(dict(zip((weight, bias), float_layer(8, 4), strict=True)), [weight])


def test_a_gate_beside_the_chain_is_warned_of():
    shapes = {"mlp.gate.weight": (8, 4), "mlp.up.weight": (8, 4), "mlp.down.weight": (4, 8)}
    with pytest.warns(Sparse8Warning, match="a gate"):
        find_layers({key: np.ones(shape) for key, shape in shapes.items()}, ["up:none", "down"])
