"""For each kind of file: sound ones to start from, ways to damage them, and a use of the result."""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse
from safetensors.numpy import save

import sparse8
from sparse8 import formats
from sparse8.formats import safetensors, tensorfile
from sparse8_cli.data import read_array
from tests.formats.graphs import FORMS, residual_mlp
from tests.formats.samples import CHAIN, FIXTURES, unzipped, zipped
from tests.formats.test_mutations import check_it_runs, mutated
from tests.runtime.network.graphs import encoder, floats, tokens

#: As a server sets them.
LIMITS = formats.Limits(2**30, 2**20, 256, 32, untrusted=True)
NUMBER = re.compile(rb"-?[0-9][0-9.e+-]*")
EDGES = [*range(-1, 18), 255, 256, 2**31, 2**63, 2**64, 0.5, 1e-45, 1e38, 1e308, "null", "[]"]
CALL_BYTES, CALL_SECONDS = 2**28, 10


class Sample(NamedTuple):
    data: bytes
    #: `use(data, folder)` returns, or raises a `Sparse8Error`.
    use: Callable
    mutations: Sequence[Callable] = (mutated,)


def inside_the_zip(data, rng):
    """Reaches past the zip's checksums."""
    members = unzipped(data)
    read = [name for name, member in members.items() if member and "debug" not in name]
    name = rng.choice([name for name in read if name.endswith("data.pkl")] * 10 + read)
    return zipped(members | {name: mutated(members[name], rng)})


def with_other_numbers(data, rng):
    """Keeps JSON valid."""
    for _ in range(rng.randint(1, 2)):
        start, end = rng.choice(list(NUMBER.finditer(data))).span()
        data = data[:start] + str(rng.choice(EDGES)).encode() + data[end:]
    return data


def with_a_fresh_checksum(data, rng):
    data = mutated(data, rng)
    with suppress(sparse8.Sparse8Error):
        tensors, metadata = tensorfile.read(memoryview(data))
        old, new = metadata.get("sparse8.sha256"), safetensors._checksum(metadata, tensors)
        return data.replace(str(old).encode(), new.encode())
    return data


def run_model(format, feed, data, _folder):
    contents = formats.scan(data, format, LIMITS)
    is_module = format == "pytorch" and contents.entries
    model = contents.read(list(contents.entries)[:1] if is_module else None, LIMITS)
    if model.kind == "chain":
        check_it_runs(model[0])
    else:
        network = sparse8.Network(model, CALL_BYTES)
        network.execute(network.plan(feed), CALL_SECONDS)


def read_data(name, data, folder):
    (folder / name).write_bytes(data)
    read_array(folder / name)


def read_checkpoint(name, data, folder):
    (folder / name).write_bytes(data)
    checkpoint = formats.read_checkpoint(folder / name)
    for layer in checkpoint.layers:
        checkpoint.matrix(layer).read()


def model(data, format, feed=None):
    extra = {
        "json": [with_other_numbers],
        "safetensors": [with_a_fresh_checksum] * 9,
        "pytorch": [inside_the_zip] * 3,
    }
    return Sample(data, partial(run_model, format, feed or {}), [mutated, *extra.get(format, [])])


def fixtures(pattern, format):
    return [model(path.read_bytes(), format) for path in sorted(FIXTURES.glob(pattern))]


def chains(format):
    return [model(formats.write(CHAIN, format), format)]


def networks(format):
    found = [model(formats.write(encoder(), format), format, tokens(2, 5))]
    for graph, feed in map(residual_mlp, FORMS):
        data = graph.SerializeToString()
        if format != "onnx":
            data = formats.write(formats.read(data, "onnx"), format)
        found.append(model(data, format, feed))
    return found


def saved(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


def data_files():
    x = floats(3, 4)
    table = saved(np.savetxt, x, "%.3f", ",", header="a,b,c,d", comments="")
    return [
        Sample(saved(np.save, x), partial(read_data, "x.npy")),
        Sample(saved(np.savez, x=x), partial(read_data, "x.npz"), [mutated, inside_the_zip]),
        Sample(table, partial(read_data, "x.csv")),
    ]


def checkpoints():
    tensors = {"0.weight": floats(2, 4), "0.bias": floats(2), "2.weight": floats(1, 2)}
    sparse = [
        saved(scipy.sparse.save_npz, layout(floats(4, 4).clip(0)))
        for layout in (scipy.sparse.csr_array, scipy.sparse.coo_array)
    ]
    return [
        Sample(save(tensors), partial(read_checkpoint, "w.safetensors")),
        *(Sample(data, partial(read_checkpoint, "w.npz"), [inside_the_zip]) for data in sparse),
    ]


#: How many damaged files of each kind, and its samples.
KINDS = {
    "JSON": (30_000, lambda: chains("json")),
    "safetensors chains": (30_000, lambda: chains("safetensors")),
    "safetensors networks": (15_000, lambda: networks("safetensors")),
    "ONNX chains": (15_000, lambda: chains("onnx") + fixtures("onnx/*.onnx", "onnx")),
    "ONNX networks": (15_000, lambda: networks("onnx")),
    "QCIR": (25_000, lambda: chains("qcir") + fixtures("samples/qcir/*int8*.qcir", "qcir")),
    "PyTorch": (20_000, lambda: fixtures("samples/pytorch/[ft]*.pt", "pytorch")),
    "float checkpoints": (20_000, checkpoints),
    "NumPy and CSV data": (30_000, data_files),
}
