"""JSON and safetensors, and what every format that we write must keep."""

import json

import numpy as np
import pytest
import safetensors.numpy

import sparse8
from sparse8 import Sparse8Error, formats
from tests import reference
from tests.formats.samples import CHAIN, FIXTURES, same_layers
from tests.layers import PAIRS, assert_same, random_input, random_state

STORED = (FIXTURES / "version_1.safetensors").read_bytes()
OUTPUT_PAIR = {"output_scale": 0.9, "output_zero_point": 131}
INPUT_PAIR = {"input_scale": 0.02, "input_zero_point": 120}
DEFAULTS = {"float": {}, "input": INPUT_PAIR, "output": OUTPUT_PAIR, "both": PAIRS}


@pytest.mark.parametrize("format", formats.WRITABLE)
def test_a_chain_survives(format):
    assert same_layers(formats.read(formats.write(CHAIN, format), format), CHAIN)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("pairs", DEFAULTS.values(), ids=DEFAULTS)
@pytest.mark.parametrize("format", formats.WRITABLE)
def test_a_saved_layer_keeps_its_weights_and_defaults(tmp_path, format, pairs, activation):
    state = random_state(9, 14, (2, 3), zero_points=True, activation=activation, **pairs)
    layer, path = sparse8.SparseLinear.from_state(state), tmp_path / f"layer.{format}"
    sparse8.save(layer, path)
    (loaded,) = sparse8.load(path).layers
    assert loaded.defaults == layer.defaults
    assert_same(loaded.to_dense(), reference.dense(state).astype(np.int8))
    x = random_input(5, 14, dtype=np.float32)
    assert_same(loaded(x), layer(x))


def test_layers_are_picked_in_order_and_their_widths_are_checked(tmp_path):
    layers = [sparse8.SparseLinear.from_state(random_state(*s)) for s in ((8, 4), (4, 8), (2, 4))]
    sparse8.save(sparse8.Model(layers), path := tmp_path / "chain.json")
    assert [each.out_features for each in sparse8.load(path, ["1", "0"]).layers] == [4, 8]
    with pytest.raises(Sparse8Error, match="in_features is 4; it must be 8"):
        sparse8.load(path, ["0", "2"])
    with pytest.raises(Sparse8Error, match=r"'0' \[8, 4\], '1' \[4, 8\], '2' \[2, 4\]"):
        sparse8.load(path, ["fc"])


def test_a_pick_may_state_its_activation():
    picked = formats.read(STORED, "safetensors", ["0:none", "1:gelu"])
    assert [state.activation for state in picked] == ["none", "gelu"]


@pytest.mark.parametrize("layers", [[], 1, [0], ["0:tanh"]])
def test_a_bad_pick_is_refused(layers):
    with pytest.raises(Sparse8Error, match=r"^layers? is"):
        formats.read(STORED, "safetensors", layers)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    text = formats.write(CHAIN, "json").decode().replace(":16,", ":16.0,\r\n")
    assert same_layers(formats.read(text.encode(encoding), "json"), CHAIN)


def test_deep_json_names_its_limit():
    with pytest.raises(Sparse8Error, match="max_json_depth"):
        formats.read(b"[" * 10**5, "json")


def test_the_released_safetensors_form_opens_here_and_in_the_reference_reader():
    assert same_layers(formats.read(STORED, "safetensors"), CHAIN)
    assert_same(safetensors.numpy.load(STORED)["layers.0.bias"], CHAIN[0].bias)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (STORED[:-1] + bytes([STORED[-1] ^ 1]), "checksum"),
        (STORED.replace(b'"sparse8.version":"1"', b'"sparse8.version":"4"'), "reads versions 1"),
        (safetensors.numpy.save({"w": CHAIN[0].bias}), "sparse8 compress"),
    ],
    ids=["damaged", "newer", "float"],
)
def test_another_safetensors_file_is_explained(data, message):
    with pytest.raises(Sparse8Error, match=message):
        formats.read(data, "safetensors")


def test_tensors_that_overlap_are_refused_though_their_sizes_add_up():
    spans = {"a": [0, 8], "b": [4, 12]}
    entries = {
        name: {"dtype": "U8", "shape": [8], "data_offsets": at} for name, at in spans.items()
    }
    header = json.dumps(entries).encode()
    with pytest.raises(Sparse8Error, match="'a' and 'b' overlap"):
        formats.read(len(header).to_bytes(8, "little") + header + bytes(16), "safetensors")
