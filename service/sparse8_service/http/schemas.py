"""The bodies of every route but inference, whose own are in `protocol.messages`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from sparse8.spec import LayerState


class Error(BaseModel):
    error: str = Field(description="What was found and what is allowed. The wording may change.")
    code: str = Field(description="The kind of error. It never changes.")


class Live(BaseModel):
    live: bool = True


class Ready(BaseModel):
    ready: bool = True


class ModelReady(Ready):
    name: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]
    isa: str = Field(description="The CPU path in use.")


class Chain(BaseModel):
    """Layers that run one after another."""

    model_config = ConfigDict(extra="forbid")

    layers: list[LayerState] = Field(min_length=1)


class LayerSummary(BaseModel):
    """A layer's shape, and the defaults that it has for a call."""

    out_features: int
    in_features: int
    block: tuple[int, int]
    sparsity: float = Field(description="The share of blocks that are absent.")
    bytes: int = Field(description="The size in memory, packed.")
    input_scale: float | None = None
    input_zero_point: int | None = None
    output_scale: float | None = None
    output_zero_point: int | None = None
    activation: str | None = None

    @classmethod
    def of(cls, state: LayerState, nbytes: int) -> "LayerSummary":
        shared = {name: getattr(state, name) for name in cls.model_fields if name != "bytes"}
        return cls(**shared, bytes=nbytes)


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


class ModelConfig(BaseModel):
    """Triton's model configuration."""

    name: str
    platform: str = "sparse8"
    backend: str = "sparse8"
    max_batch_size: int = Field(0, description="0: the rows are part of `dims`.")
    input: list[TensorConfig]
    output: list[TensorConfig]


class ModelEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"] = Field(
        description="UNAVAILABLE once this replica has found the stored file damaged."
    )


class ModelList(BaseModel):
    models: list[ModelEntry]


class IndexRequest(BaseModel):
    ready: bool = Field(False, strict=True, description="List only the versions that are READY.")
