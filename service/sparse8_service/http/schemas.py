"""The bodies that only HTTP has. The core's results and `protocol.messages` are the rest."""

from pydantic import BaseModel, ConfigDict, Field

from sparse8.spec import LayerState
from sparse8_service.registry.summaries import StoredVersion


class Error(BaseModel):
    error: str = Field(description="What was found and what is allowed. The wording may change.")
    code: str = Field(description="The kind of error. It never changes.")
    field: str | None = Field(None, description="The parameter or setting that it is about.")
    parts: list[str | dict[str, str | bool]] | None = Field(
        None, description="The message in pieces, for a client that spells fields in its own way."
    )


class Live(BaseModel):
    live: bool = True


class Ready(BaseModel):
    ready: bool = True


class ModelReady(Ready):
    name: str


class Chain(BaseModel):
    """Layers that run one after another."""

    model_config = ConfigDict(extra="forbid")

    layers: list[LayerState] = Field(min_length=1)


class ModelList(BaseModel):
    models: list[StoredVersion]


class IndexRequest(BaseModel):
    ready: bool = Field(False, strict=True, description="List only the versions that are READY.")
