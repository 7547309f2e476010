"""What the registry tells of its versions and their layers."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from sparse8.spec import LayerState


class LayerSummary(BaseModel):
    """A layer's shape, and the defaults that it has for a call."""

    name: str | None = Field(None, description="Only a network's layers have names.")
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
    dynamic: str | None = None
    dynamic_rule: str | None = None
    output_min: float | None = None
    output_max: float | None = None

    @classmethod
    def of(cls, state: LayerState, nbytes: int, name: str | None = None) -> "LayerSummary":
        shared = {
            each: getattr(state, each) for each in cls.model_fields.keys() - {"name", "bytes"}
        }
        return cls(**shared, name=name, bytes=nbytes)


class ModelEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"] = Field(
        description="UNAVAILABLE once this replica has found the stored file damaged."
    )


class StoredVersion(ModelEntry):
    bytes: int = Field(description="The size of the stored file.")
    created: datetime
    default: bool = Field(description="Whether it answers a request that names no version.")
    loaded: bool = Field(False, description="Whether this replica has it in memory.")
