"""Whole networks beside ONNX Runtime. `make bench-models` checks the large ones."""

import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnxruntime import quantization

import sparse8
from benchmarks.models import agreement, zoo
from sparse8 import formats
from sparse8.graph import Graph, passes
from sparse8.graph.analysis.batching import Batching
from sparse8.runtime.network.steps.onnx_runtime import OnnxRuntimeSubgraph


def test_minilm_as_xenova_quantized_it():
    result = agreement.measure(zoo.xenova(), zoo.samples("minilm")[:64])
    assert result.layers == 36
    assert result.holds, result


def test_minilm_agrees_to_float_rounding_until_a_value_takes_another_step():
    short = [{name: x[:, :6] for name, x in call.items()} for call in zoo.samples("minilm")[:16]]
    assert agreement.measure(zoo.xenova(), short).ours.best_call < 1e-5


@pytest.mark.parametrize("form", zoo.FORMS)
def test_a_residual_mlp_with_two_inputs_and_outputs(form, tmp_path, monkeypatch):
    monkeypatch.setattr(zoo, "FOLDER", tmp_path)
    result = agreement.measure(zoo.quantized("mlp", form=form), zoo.samples("mlp"))
    assert result.layers == 6
    assert result.holds, result


#: Weights this large make attention sharp, so that a wrong mask or scale shows.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 4, "hidden_size": 64, "vocab_size": 100}
SMALL |= {"intermediate_size": 128, "initializer_range": 0.15}
OWN_SETTINGS = {
    "vit": {"image_size": 32, "patch_size": 8},
    "llama": {"num_key_value_heads": 2, "use_cache": False},
    "gpt2": {"use_cache": False},
    "t5": {"d_kv": 16, "d_ff": 128},
}


def example(kind, batch, length):
    if kind == "vit":
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    mask = torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask.long()}


def export(kind, attention, dynamo, opset, path):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **OWN_SETTINGS.get(kind, {}))
    family = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
    inputs = example(kind, 2, 9)

    class ByPosition(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = family.from_config(config, attn_implementation=attention)

        def forward(self, *tensors):
            return self.model(**dict(zip(inputs, tensors, strict=True))).last_hidden_state

    free = {0: "batch"} if kind == "vit" else {0: "batch", 1: "sequence"}
    options = {"dynamic_axes": dict.fromkeys([*inputs, "y"], free)}
    if dynamo:
        options = {"dynamic_shapes": ((free,) * len(inputs),), "external_data": False}
    options |= {"input_names": list(inputs), "output_names": ["y"], "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(ByPosition().eval(), (*inputs.values(),), path, dynamo=dynamo, **options)
    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantizer transposes weights, and leaves these stale
    quantization.quantize_dynamic(model, path, ["MatMul", "Gemm"], reduce_range=True)


def check_batching(path, kind):
    graph = Graph.of_network(formats.read_file(path))
    passes.simplify(graph)
    batching = Batching(graph)
    assert batching.is_independent(["y"])
    padding = batching.padding and (batching.padding.mask, batching.padding.value)
    assert padding == (None if kind == "vit" else ("attention_mask", 0))


@pytest.mark.parametrize(
    ("kind", "attention", "dynamo", "opset"),
    [
        ("bert", "sdpa", False, 14),
        ("bert", "sdpa", True, 20),
        ("bert", "sdpa", True, 23),
        ("mpnet", "eager", True, 20),
        ("roberta", "eager", False, 17),
        ("vit", "sdpa", False, 17),
        ("gpt2", "eager", False, 17),
        ("llama", "eager", False, 17),
        ("t5", "eager", False, 17),
    ],
)
def test_attention_and_norms_are_ours(kind, attention, dynamo, opset, tmp_path, monkeypatch):
    torch.manual_seed(0)
    path, theirs, run = tmp_path / "model.onnx", set(), OnnxRuntimeSubgraph.run
    export(kind, attention, dynamo, opset, path)

    def noting(self, *arguments):
        theirs.update(node.operator for node in self.nodes)
        run(self, *arguments)

    monkeypatch.setattr(OnnxRuntimeSubgraph, "run", noting)
    network = sparse8.load(path)
    inputs = {name: x.numpy() for name, x in example(kind, 3, 21).items()}
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    # A few values round to the next 8-bit step, which is about 1% of their size.
    assert np.linalg.norm(network(inputs)["y"] - expected) < 0.01 * np.linalg.norm(expected)
    check_batching(path, kind)
    steps = Counter(step.kind for step in network.profile(inputs))
    assert (steps["attention"], steps["layer norm"]) == (1, 3)
    assert not theirs & {"Softmax", "Attention", "LayerNormalization", "ReduceMean"}
