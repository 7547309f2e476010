import pickle
import random
import tracemalloc
import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import pytest
import safetensors.numpy

from sparse8 import Sparse8Error, formats
from sparse8.formats import qcir
from sparse8.formats.qcir.codec import ROOTS, Document, Node, encode
from sparse8.formats.qcir.tensors import DTYPES, KINDS, ROLES

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = (FIXTURES / "version_1.safetensors").read_bytes()
CHAIN = formats.read((FIXTURES / "onnx/qdq.onnx").read_bytes(), "onnx")
FILES = {f"chain.{format}": formats.write(CHAIN, format) for format in formats.WRITABLE} | {
    path.name: path.read_bytes()
    for pattern in ("onnx/*", "samples/qcir/*io.qcir", "samples/pytorch/fbgemm_[ms]*.pt")
    for path in FIXTURES.glob(pattern)
}


def is_chain(data, format):
    return formats.write(formats.read(data, format), "json") == FILES["chain.json"]


def zipped(members):
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize("format", formats.WRITABLE)
def test_a_chain_survives(format):
    assert is_chain(FILES[f"chain.{format}"], format)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    text = FILES["chain.json"].decode().replace(":16,", ":16.0,\r\n")
    assert is_chain(text.encode(encoding), "json")


def test_the_stored_form_opens_and_is_checked():
    assert is_chain(STORED, "safetensors")
    assert (safetensors.numpy.load(STORED)["layers.0.bias"] == CHAIN[0].bias).all()
    with pytest.raises(Sparse8Error, match="checksum"):
        formats.read(STORED[:-1] + bytes([STORED[-1] ^ 1]), "safetensors")
    with pytest.raises(Sparse8Error, match="sparse8 compress"):
        formats.read(safetensors.numpy.save({"w": CHAIN[0].bias}), "safetensors")


@pytest.mark.parametrize("root", ROOTS)
def test_any_qcir_tensor_survives(root):
    encodings = [None, *(qcir.Encoding(kind, (0.1, 2), (-3, 4), 1, 4) for kind in KINDS)]
    tensors = [
        qcir.Tensor("é", (1, 2), dtype, role, encoding, b"\x0d\xfd")
        for dtype in DTYPES
        for role in ROLES
        for encoding in encodings
    ]
    assert qcir.read_tensors(qcir.write_tensors(tensors, root)) == tensors


def test_packed_nibbles_come_low_first():
    assert qcir.Tensor("w", (3,), "sfixed4", data=b"\x7d\x01").to_array().tolist() == [-3, 7, 1]


def test_an_empty_weight_claims_no_memory():
    pair = qcir.Encoding("scale_offset", (1,), (0,))
    tensors = [
        qcir.Tensor("x", (1, 1), "float32", "write"),
        qcir.Tensor("w", (2**32 - 1, 0), "sfixed8", encoding=pair),
        qcir.Tensor("b", (1,), "float32", data=bytes(4)),
        qcir.Tensor("y", (1, 1), "float32", "read"),
    ]
    node = Node("fc", "qti.aisw", "FullyConnected", [0, 1, 2], [3])
    with pytest.raises(Sparse8Error, match="weight has shape"):
        formats.read(encode(Document("g", [node], tensors), "context"), "qcir")


def test_limits_are_named():
    with pytest.raises(Sparse8Error, match="max_json_depth"):
        formats.read(b"[" * 10**5, "json")
    bomb = zipped({"a/data.pkl": bytes(2000)})
    with pytest.raises(Sparse8Error, match="max_inflated_bytes"):
        formats.read(bomb, "pytorch", limits=formats.Limits(max_inflated_bytes=1000))


def test_nothing_in_a_pickle_is_called(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(Sparse8Error, match="no quantized"):
        formats.read(zipped({"a/data.pkl": pickle.dumps(Touch())}), "pytorch")
    assert not list(tmp_path.iterdir())


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at] = rng.choice([0, 255, rng.randrange(256), (data[at] + 1) % 256])
    return bytes(data)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("name", sorted(FILES))
def test_a_mutated_file_loads_or_is_refused(name):
    rng, format, data = random.Random(name), formats.format_of(name), FILES[name]
    tracemalloc.start()
    try:
        for _ in range(150):
            damaged = mutated(data, rng)
            if format == "pytorch":  # reach past the zip's checksums
                archive = zipfile.ZipFile(BytesIO(data))
                members = {member: archive.read(member) for member in archive.namelist()}
                members["archive/data.pkl"] = mutated(members["archive/data.pkl"], rng)
                damaged = rng.choice([damaged, zipped(members)])
            states = None
            with suppress(Sparse8Error):
                states = formats.read(damaged, format)
            if states:
                stored = formats.write(states, "safetensors")
                assert formats.read(stored, "safetensors")
                assert format != "safetensors" or stored == data
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()
