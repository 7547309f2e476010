"""Reads our own output again, without the checks that a file from anywhere else needs."""

import orjson

from sparse8.formats import tensorfile
from sparse8.spec.state import LayerState


def read_back(data: bytes) -> list[LayerState]:
    """The states that `write(states, "safetensors")` has just returned as `data`, viewing it.

    Nothing is validated, so `data` must never have been on a disk or a network.
    """
    tensors, metadata = tensorfile.read(memoryview(data))
    layers = orjson.loads(metadata["sparse8.layers"])
    for name, tensor in tensors.items():
        _, index, field = name.split(".")
        layers[int(index)][field] = tensor.array()
    return [LayerState.model_construct(**fields) for fields in layers]
