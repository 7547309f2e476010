"""What the core's operations return. The fields are named as the Open Inference Protocol's are."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from sparse8.spec import Array
from sparse8_service.registry.summaries import LayerSummary


@dataclass(slots=True)
class Answer:
    """An inference's result."""

    name: str
    version: int
    outputs: dict[str, Array]
    #: The scale and zero point of each 8-bit output.
    pairs: dict[str, tuple[float, int]]

    @property
    def nbytes(self) -> int:
        return sum([output.nbytes for output in self.outputs.values()])


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]
    isa: str = Field(description="The CPU path in use.")


class Uploaded(BaseModel):
    name: str
    version: str
    layers: list[LayerSummary]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    version: str = Field(description="The version that this describes.")
    versions: list[str]
    platform: str = "sparse8"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    layers: list[LayerSummary]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]

    @classmethod
    def of(cls, tensor: TensorMetadata) -> "TensorConfig":
        return cls(name=tensor.name, data_type=f"TYPE_{tensor.datatype}", dims=tensor.shape)


class ModelConfig(BaseModel):
    """Triton's model configuration."""

    name: str
    platform: str = "sparse8"
    backend: str = "sparse8"
    max_batch_size: int = Field(0, description="0: the rows are part of `dims`.")
    input: list[TensorConfig]
    output: list[TensorConfig]
