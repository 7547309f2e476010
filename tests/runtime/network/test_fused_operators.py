"""The table of fused operators, and the settings that keep a node off our kernels."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import sparse8
from sparse8.graph.matcher import Pattern, fuse, op
from sparse8.runtime.network.lowering import FUSED_OPERATORS, FusedOperator
from sparse8.runtime.network.steps.onnx_runtime import StepWithFallback
from tests.formats.graphs import by_onnx_runtime
from tests.formats.samples import FIXTURES
from tests.runtime.network.graphs import WIDTH, checked_steps, floats, state_of


@dataclass(frozen=True)
class Silu:
    inputs: list[str]


def fuse_silu(graph):
    pattern = Pattern(op("gate", "Sigmoid", "x"), op("y", "Mul", "x", "gate"))
    fuse(graph, pattern, lambda graph, match: Silu([match.names["x"]]))


class SiluStep(StepWithFallback):
    kind = "silu"

    def compute(self, tensors, budget):
        x = tensors[self.reads[0]]
        return [x / (1 + np.exp(-x))] if len(x) > 1 else None


def test_a_new_one_takes_a_pass_a_step_and_a_row(monkeypatch, ran):
    monkeypatch.setitem(FUSED_OPERATORS, Silu, FusedOperator([fuse_silu], SiluStep))
    text = """g (float[n, 24] x) => (float[n, 24] y) {
        h = LAYER a (x)
        s = Sigmoid(h)
        y = Mul(s, h)
    }"""
    state = state_of(text)
    assert checked_steps(state, {"x": floats(3, WIDTH)}) == {"layer": 1, "silu": 1}
    assert not ran
    checked_steps(state, {"x": floats(1, WIDTH)})
    assert ran == {"Sigmoid", "Mul"}
    stored = sparse8.Network(state).to_state().model.graph.node
    assert [node.op_type for node in stored] == ["Linear", "Sigmoid", "Mul"]


@pytest.mark.parametrize(
    ("settings", "is_ours"),
    [
        ({"right_window_size": 0}, False),
        ({"left_window_size": 0}, False),
        ({"left_window_size": 2, "right_window_size": 1}, False),
        ({"left_window_size": -1, "right_window_size": -1, "is_causal": 0}, True),
    ],
)
def test_attention_with_a_window(settings, is_ours, tmp_path):
    model = onnx.load(FIXTURES / "onnx/causal_window.onnx")
    attributes = model.graph.node[-1].attribute
    del attributes[:]
    attributes.extend(onnx.helper.make_attribute(*each) for each in settings.items())
    onnx.save(model, tmp_path / "model.onnx")
    network, x = sparse8.load(tmp_path / "model.onnx"), floats(1, 2, 6, 16)
    np.testing.assert_allclose(network(x), by_onnx_runtime(model, x)[0], atol=1e-4)
    assert ("attention" in {step.kind for step in network.profile(x)}) == is_ours
