import numpy as np
import pytest

from sparse8 import Network
from sparse8.errors import ParameterError, TensorError
from sparse8.runtime import sample_inputs
from tests.layers import assert_same
from tests.runtime.network.graphs import WIDTH, encoder, floats, state_of, tokens

GOOD = tokens(2, 5)


@pytest.fixture(scope="module")
def network():
    return Network(encoder())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": GOOD["ids"]}, "the input 'mask' is missing"),
        (GOOD | {"types": 0}, "the input 'types' is unknown; the inputs are 'ids', 'mask'"),
        (GOOD["ids"], "give them in a dict"),
        (GOOD | {"ids": floats(2, 5)}, "'ids' is of type float32; it must be int64"),
        (GOOD | {"ids": [["a"]]}, "'ids' is .*only numbers"),
        (GOOD | {"ids": GOOD["ids"][0]}, r"'ids' has shape \[5\]; it must be \[any, any\]"),
        (
            GOOD | {"mask": GOOD["mask"][:, :4]},
            "'mask' has shape .*'length' must be 5, as in 'ids'",
        ),
        (
            GOOD | {"ids": np.full((2, 5), 100)},
            r"'ids'\[0, 0\] is 100; it must be an id from 0 to 99",
        ),
        (GOOD | {"ids": np.full((2, 5), -1)}, r"'ids'\[0, 0\] is -1"),
        (GOOD | {"mask": np.full((2, 5), 2**63, np.uint64)}, "'mask'.* must be within int64"),
        (tokens(1, 41), r"'ids' has shape \[1, 41\]; its dimension 'length' must be at most 40"),
    ],
)
def test_a_bad_input_is_named_before_anything_runs(network, inputs, message):
    with pytest.raises(TensorError, match=message):
        network.plan(inputs)


def test_other_forms_of_the_same_values_pass(network):
    expected = network(GOOD)["hidden"]
    for convert in (np.ndarray.tolist, np.asfortranarray, np.int32, lambda x: x.astype(">i8")):
        assert_same(network({name: convert(x) for name, x in GOOD.items()})["hidden"], expected)
    assert_same(network(GOOD | {"mask": GOOD["mask"] == 1})["hidden"], expected)


def test_floats_of_any_width_pass_if_they_fit():
    network = Network(state_of("g (float[n, 24] x) => (float[n, 24] y) {\n y = LAYER a (x)\n }"))
    x = floats(2, WIDTH)
    assert_same(network(x.astype(np.float64)), network(x))
    assert_same(network([[1] * WIDTH]), network(np.ones((1, WIDTH))))
    with pytest.raises(TensorError, match="must be within float32"):
        network(np.full((1, WIDTH), 1e300))
    with pytest.raises(TensorError, match="'x' is of type uint8; it must be float32"):
        network(np.ones((1, WIDTH), np.uint8))


COUNTED = """g (float[n, 24] x) => (float[n, 24] y) {
    shape = Shape(x)
    count = Gather(shape, zero)
    places = Range(START, count, one)
    rows = Gather(table, places)
    y = LAYER a (rows)
}"""


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("zero", "'n' must be at most 6"),
        ("one", r"cannot run on the inputs 'x' \[7, 24\]: .*Gather"),
    ],
)
def test_positions_past_the_table_are_refused(start, message):
    constants = {"zero": 0, "one": 1, "table": floats(6, WIDTH)}
    network = Network(state_of(COUNTED.replace("START", start), constants))
    network(floats(6, WIDTH))
    with pytest.raises(TensorError, match=message):
        network(floats(7, WIDTH))


def test_samples_are_valid_at_the_shapes_asked_for(network):
    def shapes(**arguments):
        inputs = sample_inputs(network, **arguments)
        network(inputs)
        return {array.shape for array in inputs.values()}

    assert shapes() == {(1, 40)}
    assert shapes(sizes={"batch": 3}) == {(3, 40)}
    assert shapes(shapes={"ids": (2, 7)}) == shapes(shapes={"": (2, 7)}) == {(2, 7)}
    with pytest.raises(ParameterError, match="has 3 dimensions, and no input"):
        shapes(shapes={"": (2, 7, 1)})
    with pytest.raises(ParameterError, match="the free dimension 'rows' is unknown"):
        shapes(sizes={"rows": 3})
