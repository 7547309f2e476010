"""A graph with random faults is refused, or loads and runs. Nothing else may happen."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sparse8
from sparse8 import Sparse8Error, formats
from tests.formats import graphs
from tests.formats.graphs import MICROSOFT, WIDTH, Builder

MUTANTS_OF_EACH = 400
LIMITS = formats.Limits(max_inflated_bytes=2**24, untrusted=True)
NUMBERS = 0, 1, -1, 2, 3, 7, -9, 2**31, 2**62
OPERATORS = (
    *("Add", "Cast", "Clip", "Concat", "Constant", "ConstantOfShape", "DequantizeLinear", "Expand"),
    *("Gather", "Gemm", "Identity", "Loop", "MatMul", "MatMulInteger", "Mul", "QAttention"),
    *("QuantizeLinear", "Relu", "Reshape", "Softmax", "Split", "Tile", "Transpose", "Unknown"),
)
ATTRIBUTES = "alpha", "axis", "block_size", "num_heads", "output_dtype", "perm", "to", "transB"


def encoder():
    """Ids, an attention that is written out, a fused one, a GELU and a layer norm."""
    g = Builder(opset=17)
    x = g.Gather(g.weight((12, WIDTH)), g.input("ids", ["batch", "length"], onnx.TensorProto.INT64))
    heads = [g.Reshape(g.linear(x), np.array([0, 0, 2, 4])) for _ in range(2)]
    queries, keys = (
        g.Transpose(heads[0], perm=[0, 2, 1, 3]),
        g.Transpose(heads[1], perm=[0, 2, 3, 1]),
    )
    mixed = g.MatMul(g.Softmax(g.Mul(g.MatMul(queries, keys), 0.5), axis=-1), queries)
    merged = g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), g.Shape(x))
    y = g.LayerNormalization(g.Add(g.erf_gelu(g.linear(merged)), x), g.bias(), g.bias())
    y = g.Attention(y, g.weight((WIDTH, 24)), g.bias(24), num_heads=2, **MICROSOFT)
    model = graphs.quantized(g.model(y), "dynamic", extra_options={"MatMulConstBOnly": True})
    return model, {"ids": np.arange(6).reshape(2, 3)}


def our_own():
    model, feed = graphs.residual_mlp()
    data = formats.write(graphs.read(model).replace(dynamic="row"), "onnx")
    return onnx.load_from_string(data), feed


SOURCES = {form: lambda form=form: graphs.residual_mlp(form) for form in graphs.FORMS}
SOURCES |= {"encoder": encoder, "our own": our_own}


def mutate_a_node(model, rng):
    graph = model.graph
    node = rng.choice(graph.node)
    names = [name for each in graph.node for name in (*each.input, *each.output)] + ["", "absent"]
    match rng.randrange(7):
        case 0 | 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 2:
            ends = rng.choice([node.input, node.output])
            ends.pop() if ends and rng.random() < 0.5 else ends.append(rng.choice(names))
        case 3:
            node.op_type = rng.choice(OPERATORS)
        case 4:
            node.domain = rng.choice(["", "com.microsoft", "sparse8"])
        case 5:
            value = rng.choice([rng.choice(NUMBERS), rng.choices(NUMBERS, k=2), 0.5, np.nan, "x"])
            name = node.attribute.pop().name if node.attribute else rng.choice(ATTRIBUTES)
            node.attribute.append(helper.make_attribute(name, value))
        case _:
            graph.node.remove(node)


def mutate_a_constant(model, rng):
    tensor = rng.choice(model.graph.initializer)
    match rng.randrange(4):
        case 0:
            tensor.data_type = rng.randrange(26)
        case 1:
            tensor.dims.insert(0, rng.choice(NUMBERS))
        case kind:
            dtype = (
                helper.tensor_dtype_to_np_dtype(tensor.data_type)
                if 0 < tensor.data_type < 8
                else "f"
            )
            shape = rng.choice([(), (0,), (1, 1), (3,), (WIDTH,), (WIDTH, 1), (2, WIDTH, WIDTH)])
            value = np.array(rng.choice([*NUMBERS, 1e-40, np.inf, np.nan]))
            with np.errstate(all="ignore"):
                same = [min(abs(size), 24) for size in tensor.dims]
                array = np.full(shape if kind == 2 else same, value.astype(dtype))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def mutate_a_declaration(model, rng):
    graph = model.graph
    item = rng.choice([*graph.input, *graph.output, *graph.value_info[:2]])
    tensor = item.type.tensor_type
    match rng.randrange(5):
        case 0:
            tensor.elem_type = rng.randrange(26)
        case 1 if tensor.shape.dim:
            rng.choice(tensor.shape.dim).dim_value = rng.choice(NUMBERS)
        case 2:
            item.name = rng.choice([name for node in graph.node for name in node.output])
        case 3:
            model.opset_import[0].version = rng.choice([0, 1, 7, 10, 13, 19, 99, -1, 2**40])
        case _:
            tensor.ClearField("shape")


def outcome(model, feed):
    stage = "unread"
    try:
        definition = formats.read(model.SerializeToString(), "onnx", limits=LIMITS)
        stage = "unbuilt"
        stored = formats.read(formats.write(definition, "safetensors"), "safetensors")
        if stored.kind == "chain":
            graphs.by_sparse8(stored, graphs.samples())
            return "ran"
        network = sparse8.Network(stored, max_call_bytes=2**24)
        stage = "refused the call"
        network.execute(network.plan(feed), seconds=10)
        stage = "ran"
        formats.write(stored, "onnx")
    except Sparse8Error:
        pass
    return stage


@pytest.mark.parametrize("source", SOURCES)
def test_a_mutated_graph_is_refused_or_runs(source):
    (original, feed), outcomes = SOURCES[source](), Counter()
    assert outcome(original, feed) == "ran"
    for seed in range(MUTANTS_OF_EACH):
        rng, model = random.Random(f"{source} {seed}"), onnx.ModelProto()
        model.CopyFrom(original)
        mutations = [mutate_a_node, mutate_a_constant, mutate_a_declaration]
        for mutate in rng.choices(mutations, [5, 4, 1], k=rng.choice([1, 1, 1, 2, 3])):
            mutate(model, rng)
        try:
            outcomes[outcome(model, feed)] += 1
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert min(outcomes[stage] for stage in ("unread", "unbuilt", "ran")) >= 20, outcomes
