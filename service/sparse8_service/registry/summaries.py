"""What the registry tells of its versions and their layers."""

from typing import Literal

from pydantic import BaseModel, Field

from sparse8.spec import LayerState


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


class ModelEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"] = Field(
        description="UNAVAILABLE once this replica has found the stored file damaged."
    )
