"""A damaged file of any format loads and runs, or is refused, in bounded time and memory."""

import random
import tracemalloc
from contextlib import suppress

import pytest

import sparse8
from sparse8 import formats
from tests import reference
from tests.formats.samples import CHAIN, FIXTURES, same_layers, unzipped, zipped
from tests.layers import assert_same, random_input

FILES = {f"chain.{format}": formats.write(CHAIN, format) for format in formats.WRITABLE} | {
    path.name: path.read_bytes()
    for pattern in ("onnx/*", "samples/qcir/*.qcir", "samples/pytorch/[ft]*.pt")
    for path in FIXTURES.glob(pattern)
}
EXTREMES = [bytes(4), b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\x80\x7f"]
SUMS = {"input_scale": 1.0, "input_zero_point": 7, "output_datatype": "INT32"}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        if not data:
            break
        at = rng.randrange(len(data))
        byte = rng.choice([0, 255, rng.randrange(256), (data[at] + 1) % 256])
        replaced, by = rng.choices(
            [(1, [byte]), (4, rng.choice(EXTREMES)), (0, [byte]), (rng.randint(1, 16), [])],
            weights=[12, 4, 1, 1],
        )[0]
        data[at : at + replaced] = by
    return bytes(data)


def with_a_mutated_pickle(data, rng):
    """Reaches past the zip's checksums."""
    members = unzipped(data)
    name = next(name for name in members if name.endswith("/data.pkl"))
    return zipped(members | {name: mutated(members[name], rng)})


def check_it_runs(state):
    x = random_input(2, state.in_features)
    layer = sparse8.SparseLinear.from_state(state)
    expected = reference.call(state.to_fields(), x, **SUMS)
    assert_same(layer(x, **SUMS), expected)


@pytest.mark.timeout(240)
@pytest.mark.parametrize("name", sorted(FILES))
def test_a_mutated_file_loads_or_is_refused(name):
    rng, format, data = random.Random(name), formats.format_of(name), FILES[name]
    mutations = [mutated, with_a_mutated_pickle] if format == "pytorch" else [mutated]
    loaded = []
    tracemalloc.start()
    try:
        for _ in range(150):
            with suppress(sparse8.Sparse8Error):
                loaded.append(formats.read(rng.choice(mutations)(data, rng), format))
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()
    assert len(loaded) < 150
    for model in loaded:
        states = model if model.kind == "chain" else list(model.layers.values())[:1]
        assert format != "safetensors" or same_layers(states, CHAIN)
        assert same_layers(formats.read(formats.write(states, "json"), "json"), states)
        check_it_runs(states[0])
