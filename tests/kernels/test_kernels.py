"""Every layout and every kernel, at the edges of tiles, strips and chunks."""

import ctypes
import mmap
from itertools import product

import numpy as np
import pytest

from sparse8.kernels import constants, packed_layer, structs
from sparse8.kernels.constants import FP32, INT32, UINT8
from sparse8.kernels.layouts import LAYOUTS
from sparse8.kernels.layouts.packing import weight_groups
from sparse8.spec.dense import state_from_dense
from sparse8.spec.state import LayerState
from tests import reference
from tests.layers import assert_same, random_input, random_state

ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 40, 63, 64, 65, 130]
SHAPES = {
    "one_weight": (1, 1),
    "under_a_group": (3, 3),
    "one_band": (16, 64),
    "past_a_band": (17, 65),
    "under_a_strip": (255, 127),
    "past_a_strip": (257, 129),
    "4000_features": (20, 4000),
    "4001_features": (20, 4001),
    "5000_features": (270, 5000),
}
INPUT_PAIR = {"input_scale": 1.0, "input_zero_point": 77}
OUTPUT_PAIR = {"output_scale": 20.0, "output_zero_point": 101}
QUANTIZATION = np.array([(1.0, 77, 20.0, 101, 0)], structs.RowQuantization.dtype)


def fenced(array):
    """A copy that ends where readable memory does, so that a stray access crashes the test."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def check(state, layer, x, row_counts):
    """As sums, and as bytes and floats, for which a panel has output stages of its own."""
    sums = reference.call(state, x, **INPUT_PAIR, output_datatype="INT32")
    steps = reference.call(state, x, **INPUT_PAIR, **OUTPUT_PAIR)
    reals = reference.call(state, x, **INPUT_PAIR, output_datatype="FP32")
    outputs = (INT32, sums), (UINT8, steps), (FP32, reals)
    for rows, (datatype, expected) in product(row_counts, outputs):
        out = fenced(np.full_like(expected[:rows], 0x5A))
        call = fenced(x[:rows]), packed_layer.FLIP_UINT8, QUANTIZATION, datatype, out, rows
        assert layer.multiply(*call) == constants.OK
        assert_same(out, expected[:rows])


@pytest.fixture(params=LAYOUTS)
def each_kernel(request, monkeypatch):
    """Packs a state in one layout, once for each kernel that the layout has."""

    def pack(fields):
        state, candidate = LayerState.parse(fields), LAYOUTS[request.param]
        layout = candidate.pack(weight_groups.from_state(state))
        with monkeypatch.context() as patched:
            patched.setitem(LAYOUTS, request.param, candidate._replace(pack=lambda _: layout))
            for option in list(layout.kernel_options()):
                layout.kernel_options = lambda option=option: [option]
                yield packed_layer.PackedLayer(state, [request.param])

    return pack


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_kernel_is_exact_at_every_edge(each_kernel, shape):
    state = random_state(*shape, block=(2, 3), sparsity=0.6 * (shape[0] > 1), zero_points=True)
    for layer in each_kernel(state):
        check(state, layer, random_input(max(ROWS), shape[1]), ROWS)


@pytest.mark.parametrize("sparsity", [0.0, 0.999, 1.0])
def test_full_nearly_empty_and_all_zero_layers(each_kernel, sparsity):
    state = random_state(300, 2500, sparsity=sparsity)
    for layer in each_kernel(state):
        check(state, layer, random_input(67, 2500), [1, 67])


def test_extreme_products_do_not_saturate(each_kernel):
    corners = np.array(np.meshgrid(*[[0, 255]] * 4), np.uint8).reshape(4, 16).T
    state = random_state(16, 4, sparsity=0) | {"weight_values": corners.ravel()}
    for layer in each_kernel(state):
        check(state, layer, corners, [16])


@pytest.mark.parametrize("block", [(1, 4), (4, 1), (1, 1), (4, 4)])
@pytest.mark.parametrize("spread", [8, 35])
def test_small_weights_are_exact_on_the_inputs_that_strain_int16_accumulation(
    each_kernel, block, spread
):
    state = random_state(70, 1700, block, 0.5, spread=spread)
    weights = reference.dense(state)
    x = (255 * np.concatenate([weights[:33] > 0, weights[33:66] < 0])).astype(np.uint8)
    for layer in each_kernel(state):
        check(state, layer, x, [1, 66])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("total", [127, 128, 129])
def test_acc16_steps_at_the_edge_of_sixteen_bits(each_kernel, sign, total):
    """The pairs that share a 16-bit lane in two neighbouring steps add up to `total`."""
    weight = np.tile([32, 32, 32, 32, 32, total - 96, 32, total - 96], (40, 4)) * sign
    state = state_from_dense(weight, 0.01, 0, None, (1, 4)).to_fields()
    for layer in each_kernel(state):
        check(state, layer, np.full((33, 32), 255, np.uint8), [1, 33])


def test_every_layout_gives_its_weights_back(each_kernel):
    state = random_state(530, 1700, block=(3, 2), sparsity=0.9, zero_points=True)
    matrix = np.zeros((530, 1700), np.int64) + state["weight_zero_points"][:, None]
    for channels, features, weights in next(each_kernel(state)).entries(1):
        np.add.at(matrix, (channels, features), weights)
    assert_same(matrix, reference.dense(state).astype(np.int64))
