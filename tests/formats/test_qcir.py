import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from sparse8 import Sparse8Error, formats
from sparse8.formats import qcir
from sparse8.formats.qcir import Encoding, Tensor, codec
from sparse8.formats.qcir.tensors import DTYPES, KINDS, ROLES
from sparse8.spec.state import LayerState
from tests import reference
from tests.formats.samples import CHAIN
from tests.layers import random_state

PAIR = Encoding("scale_offset", (0.5,), (-3,))
TENSORS = {
    "x": Tensor("x", (1, 4), "ufixed8", "write", PAIR),
    "w": Tensor("w", (2, 4), "sfixed8", "static", PAIR, bytes(range(8))),
    "b": Tensor("b", (2,), "sfixed32", "static", PAIR, np.array([5, -7], "<i4").tobytes()),
    "y": Tensor("y", (1, 2), "ufixed8", "read", PAIR),
}


def graph(operator="FullyConnected", **changes):
    tensors = [replace(tensor, **changes.get(name, {})) for name, tensor in TENSORS.items()]
    node = codec.Node("fc", "qti.aisw", operator, [0, 1, 2], [3])
    return codec.Document("g", [node], tensors)


def read(document, root="context"):
    return formats.read(codec.encode(document, root), "qcir")


@pytest.mark.parametrize("root", codec.ROOTS)
def test_any_tensor_survives(root):
    encodings = [None, *(Encoding(kind, (0.1, 2), (-3, 4), 1, 4) for kind in KINDS)]
    tensors = [
        Tensor("é", (1, 2), dtype, role, encoding, b"\x0d\xfd")
        for dtype in DTYPES
        for role in ROLES
        for encoding in encodings
    ]
    assert qcir.read_tensors(qcir.write_tensors(tensors, root)) == tensors


def test_packed_nibbles_come_low_first():
    assert Tensor("w", (3,), "sfixed4", data=b"\x7d\x01").to_array().tolist() == [-3, 7, 1]


def test_a_bit_width_ignores_the_upper_bits():
    encoding = Encoding("bw_scale_offset", (1,), (0,), bitwidth=4)
    tensor = Tensor("w", (2,), "sfixed8", encoding=encoding, data=b"\x0d\xfd")
    assert tensor.to_array().tolist() == [-3, -3]


@pytest.mark.parametrize("root", codec.ROOTS)
def test_offsets_are_negated_and_the_bias_has_its_own_scale(root):
    (state,) = read(graph(), root)
    assert reference.dense(state.to_fields()).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert state.weight_zero_points.tolist() == [3]
    assert state.bias.tolist() == [1, -5]
    assert (state.input_zero_point, state.output_zero_point) == (3, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": {"dtype": "ufixed16"}}, "'x' is ufixed16; it must be 8-bit"),
        ({"y": {"encoding": None}}, "'y' is ufixed8 but has no encoding"),
        ({"w": {"encoding": Encoding("axis_scale_offset", (1,) * 4, (0,) * 4, 1)}}, "input axis"),
        ({"w": {"data": bytes(7)}}, "'w' has 7 bytes"),
        ({"w": {"dtype": "float32", "data": bytes(32)}}, "sparse8 compress"),
        # No memory may be taken for the rows that an empty weight claims.
        (
            {"w": {"shape": (2**32 - 1, 0), "data": b""}, "b": {"shape": (1,), "data": bytes(4)}},
            "weight has shape",
        ),
    ],
)
def test_what_cannot_run_is_named(changes, message):
    with pytest.raises(Sparse8Error, match=message):
        read(graph(**changes))


def test_an_operator_is_never_skipped():
    document = graph(y={"role": "native"})
    last = codec.Node("squash", "qti.aisw", "Sigmoid", [3], [4])
    document = codec.Document("g", [*document.nodes, last], [*document.tensors, TENSORS["y"]])
    with pytest.raises(Sparse8Error, match=r"'Sigmoid'.*'fc' \[2, 4\]"):
        read(document)


def test_several_graphs_are_picked_by_name(monkeypatch):
    monkeypatch.setattr(codec, "decode", lambda _: [graph(), replace(graph(), name="h")])
    with pytest.raises(Sparse8Error, match=r"2 graphs.*'g/fc' \[2, 4\], 'h/fc'"):
        formats.read(b"two graphs", "qcir")
    assert len(formats.read(b"two graphs", "qcir", ["h/fc"])) == 1


def test_a_later_release_is_named():
    with pytest.raises(Sparse8Error, match=r"after ExecuTorch 0\.5"):
        formats.read((0x1234ABCD).to_bytes(4, "little") + bytes(60), "qcir")


def test_export_names_what_it_cannot_hold():
    with pytest.raises(Sparse8Error, match=r"can't hold layers\[1\]\.input_scale"):
        formats.write([CHAIN[0], CHAIN[1].replace(input_scale=7.0)], "qcir")


def test_reading_takes_a_few_times_the_files_size():
    data = formats.write([LayerState.parse(random_state(1024, 1024, sparsity=0))], "qcir")
    tracemalloc.start()
    formats.read(data, "qcir")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(data)
