"""A small network with inputs and outputs of several types."""

import numpy as np
from onnx import TensorProto

from tests.formats.graphs import WIDTH, Builder

FEED = {
    "ids": np.array([[3, 0, 9], [1, 1, 7]], np.int64),
    "mask": np.array([[True, True, False], [True, False, True]]),
}


def lookup(seed=0, layer="head"):
    """As ONNX. Its outputs are `scores` and `best`."""
    g = Builder(seed)
    ids = g.input("ids", ("batch", "length"), TensorProto.INT64)
    mask = g.input("mask", ("batch", "length"), TensorProto.BOOL)
    weights = g.Unsqueeze(g.Cast(mask, to=TensorProto.FLOAT), [2])
    pooled = g.ReduceSum(g.Mul(g.Gather(g.weight((10, WIDTH)), ids), weights), [1], keepdims=0)
    product = g.qdq_product(g.paired(pooled, 0.02, 128), layer)
    g.Identity(product)
    g.nodes[-1].output[0] = "scores"
    g.ArgMax(product, axis=1, keepdims=0)
    g.nodes[-1].output[0] = "best"
    model = g.model("scores", "best")
    model.graph.output[1].type.tensor_type.elem_type = TensorProto.INT64
    return model.SerializeToString()


def upload_lookup(http, name, **options):
    return http.put(f"/v2/models/{name}?format=onnx", content=lookup(**options))
