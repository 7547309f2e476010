"""What the core's operations return. The fields are named as the Open Inference Protocol's are."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from sparse8.spec import Array
from sparse8_service.registry.residency import Resident
from sparse8_service.registry.signature import QParams, TensorMetadata
from sparse8_service.registry.summaries import LayerSummary


@dataclass(slots=True)
class Answer:
    """An inference's result."""

    name: str
    version: int
    outputs: dict[str, Array]
    #: The scale and zero point of each 8-bit output.
    qparams: dict[str, QParams]
    #: Only for a request of texts.
    truncated_texts: int | None = None

    @property
    def nbytes(self) -> int:
        return sum([output.nbytes for output in self.outputs.values()])


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]
    isa: str = Field(description="The CPU path in use.")


class Description(BaseModel):
    name: str
    version: str = Field(description="The version that this describes.")
    kind: Literal["chain", "network"]
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    layers: list[LayerSummary]
    sparsity: float = Field(description="The share of the whole model's weights that is pruned.")
    bytes: int = Field(description="The size of the stored file.")
    card: dict[str, Any] = Field(description="What the model was made from, and how close it is.")
    columns: list[str] | None = Field(None, description="The names of the input features.")
    labels: list[str] | None = Field(None, description="The class name of each score.")
    task: str | None = Field(None, description="What a text model does.")
    dynamic: str | None = Field(None, description="A network's default for the parameter.")
    left_out: dict[str, str] | None = Field(
        None, description="A network's matrix products that stay on ONNX Runtime, and why."
    )

    @classmethod
    def of(cls, resident: Resident, **more: Any) -> Self:
        model, signature = resident.model, resident.model.signature
        return cls(
            name=resident.name,
            version=str(resident.version),
            inputs=signature.inputs,
            outputs=signature.outputs,
            layers=model.layers,
            bytes=resident.file_bytes,
            columns=signature.columns,
            labels=signature.labels,
            task=signature.task,
            **model.details,
            **more,
        )


class Uploaded(Description):
    warnings: list[str] = Field(description="Why the model may not be what was meant.")
    changes: list[str] = Field(
        description="How the inputs and outputs differ from those of the version that it replaces."
    )


class ModelMetadata(Description):
    versions: list[str]
    platform: str = "sparse8"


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
