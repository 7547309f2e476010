"""The graph formats learn an activation from its row in the table, and from no other place."""

import numpy as np
import pytest

from sparse8 import Sparse8Error, formats
from sparse8.graph.fusions.activations import SPELLED_OUT
from sparse8.graph.matcher import Pattern, op
from sparse8.spec.activations import ACTIVATIONS, Activation
from tests.formats import graphs
from tests.formats.samples import CHAIN


def chain_with(monkeypatch, name, operator):
    monkeypatch.setitem(ACTIVATIONS, name, Activation(np.tanh, operator, only_clips=False))
    return [CHAIN[0].replace(activation=name), CHAIN[1]]


def activations_after_saving(chain, format):
    return [state.activation for state in formats.read(formats.write(chain, format), format)]


@pytest.mark.parametrize("format", formats.WRITABLE)
def test_one_that_is_an_operator_needs_only_its_row(monkeypatch, format):
    chain = chain_with(monkeypatch, "tanh", "Tanh")
    assert activations_after_saving(chain, format) == ["tanh", None]


def test_an_operator_with_a_setting_is_another_function(monkeypatch):
    chain_with(monkeypatch, "elu", "Elu")
    g = graphs.Builder()
    y = g.Elu(g.qdq_product(g.paired(g.input(), 0.05, 128)), alpha=2.0)
    assert graphs.operators(graphs.read(g.model(y)))[-1] == "Elu"


def test_one_of_several_operators_is_refused_until_it_has_a_pattern(monkeypatch):
    chain = chain_with(monkeypatch, "silu", None)
    for format in "onnx", "qcir":
        with pytest.raises(Sparse8Error, match="for the activation silu"):
            formats.write(chain, format)
    form = Pattern(op("gate", "Sigmoid", "x"), op("y", "Mul", "x", "gate"))
    monkeypatch.setitem(SPELLED_OUT, "silu", (form,))
    assert activations_after_saving(chain, "onnx") == ["silu", None]
