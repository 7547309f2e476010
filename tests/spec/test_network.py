import onnx
import pytest

from sparse8.errors import StateError
from sparse8.spec.network import NetworkState, layer_node
from tests.layers import random_state
from tests.runtime.network.graphs import encoder, state_of


def graph(nodes="y = LAYER a (x)", inputs="float[n, 24] x", outputs="float[n, 24] y"):
    return f"g ({inputs}) => ({outputs}) {{\n{nodes}\n}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (graph("y = Neg(x)"), "the network has no layers"),
        (graph("y = LAYER a (h)\nh = Neg(x)"), "reads 'h', which nothing before it makes"),
        (graph("y = LAYER a (x)\ny = Neg(x)"), "'y' has two sources"),
        (graph(outputs="float[n] z"), "nothing makes the output 'z'"),
        (graph(inputs="string[n] x"), "the input 'x' must be a tensor of one of"),
        (graph(inputs="float[n] x, float[n] x"), "two of the graph's inputs have one name"),
        (graph("y = LAYER a (x, x)"), "one input and one output"),
        (graph('y = LAYER a input_datatype="UINT8" (x)'), "makes 'y', uint8 input needs"),
        (graph('y = LAYER a activation="tanh" (x)'), "activation is 'tanh'"),
        (graph("y = LAYER a reduce_range=1 (x)"), "an attribute is 'reduce_range'"),
    ],
)
def test_a_bad_graph_is_refused(text, message):
    with pytest.raises(StateError, match=message):
        state_of(text)


def test_layers_and_nodes_must_match():
    state = state_of(graph())
    with pytest.raises(StateError, match="no node applies the layer 'b'"):
        state.replace(layers={**state.layers, "b": random_state(4, 4)})
    with pytest.raises(StateError, match="layer is 'a'"):
        state.replace(layers={"b": random_state(4, 4)})


def test_external_data_is_refused():
    state = encoder()
    state.model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    with pytest.raises(StateError, match="'first' is external data"):
        NetworkState(state.model, state.layers)


def test_a_node_carries_its_parameters():
    state = state_of(graph())
    pair = {"output_scale": 0.5, "output_zero_point": 3}
    state.model.graph.node[0].CopyFrom(layer_node("a", "x", "y", activation=None, **pair))
    assert state.replace().uses == (("a", "x", "y", "FP32", pair),)
