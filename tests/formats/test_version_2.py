"""Files of format version 2 as they were first written. They must never be written again."""

import numpy as np
import pytest
import safetensors

import sparse8
from sparse8 import formats
from tests.formats.samples import CHAIN, FIXTURES
from tests.layers import assert_same

CALLS = dict(np.load(FIXTURES / "version_2_calls.npz"))


@pytest.mark.parametrize("format", ["safetensors", "json"])
def test_a_layer_with_every_new_field(format):
    path = FIXTURES / f"version_2_layer.{format}"
    (state,) = formats.read_file(path)
    assert (state.dynamic, state.dynamic_rule, state.activation) == ("row", "onnx", "gelu")
    assert_same(state.linear_min, np.linspace(-2, -1, 8).astype(np.float32))
    assert (state.linear_max.tolist(), state.output_min, state.output_max) == ([3], -0.125, 2.5)
    assert_same(sparse8.load(path)(CALLS["x"]), CALLS["layer"])


def test_a_network():
    network = sparse8.load(FIXTURES / "version_2_network.safetensors")
    assert (list(network.layers), list(network.left_out)) == (["up_quant", "down_quant"], ["head"])
    assert network.dynamic == "row"
    assert [(each.name, each.shape) for each in network.inputs] == [
        ("x", (None, 8)),
        ("skip", (None, 8)),
    ]
    found = network({name: CALLS[name] for name in ("x", "skip")})
    assert_same(found["total:0"], CALLS["total:0"])
    # ONNX Runtime's float product may round differently on another CPU.
    np.testing.assert_allclose(found["head:0"], CALLS["head:0"], atol=1e-5)


def test_a_file_has_the_lowest_version_that_holds_it(tmp_path):
    def version(model):
        formats.write_file(model, path := tmp_path / "model.safetensors")
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata()["sparse8.version"]

    assert version(CHAIN) == "1"
    assert version([CHAIN[0], CHAIN[1].replace(output_max=1.0)]) == "2"
    assert version(formats.read_file(FIXTURES / "version_2_network.safetensors")) == "2"
