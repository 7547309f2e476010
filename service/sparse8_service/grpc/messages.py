"""The classes of `inference.proto`, which is compiled on import.

tritonclient and KServe define the same names in protobuf's default pool, where a name may be
defined only once. So ours have a pool of their own.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_tools import protoc


def _compile(source: Path) -> bytes:
    with TemporaryDirectory() as folder:
        compiled = Path(folder, "descriptors")
        # protoc takes a colon in a folder's name for a separator.
        Path(folder, source.name).write_bytes(source.read_bytes())
        protoc.main(["protoc", f"-I{folder}", f"-o{compiled}", source.name])
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    return bytes(file.SerializeToString())


#: Everything that reflection tells of.
POOL = descriptor_pool.DescriptorPool()
POOL.AddSerializedFile(_compile(Path(__file__).with_name("inference.proto")))
POOL.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)
POOL.AddSerializedFile(reflection_pb2.DESCRIPTOR.serialized_pb)
SERVICE = "inference.GRPCInferenceService"


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))
