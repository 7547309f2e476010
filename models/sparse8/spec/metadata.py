"""What a model's file says about the model, beside its weights."""

from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from sparse8.errors import StateError, shown
from sparse8.spec.text import TextSettings

#: A card is shown in every answer about its model, so it must stay small.
MAX_CARD_BYTES = 2**18


class Metadata(BaseModel):
    """A file that has any of these is of format version 3."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: The model card: what the model was made from, and how close to that it is.
    card: dict[str, Any] = {}
    #: The names of the input features, from the calibration file's header.
    columns: tuple[str, ...] | None = None
    #: The class names, one for each column of the scores.
    labels: tuple[str, ...] | None = None
    #: The share of weights that pruning removed. It counts removed neurons, which no layer shows.
    sparsity: float | None = Field(None, ge=0, le=1)
    #: The rank of a chain's input in the model that it came from, if not 2. ONNX must declare one.
    input_rank: int | None = Field(None, ge=1, le=32)
    #: The input whose zeros mark padding. If set, each sample runs alone, without its padding.
    padding_mask: str | None = None
    #: Whether attention multiplies in 8 bits. It takes effect only with a padding mask.
    int8_attention: bool | None = None
    #: The tokenizer and the other settings of a model that takes text.
    text: TextSettings | None = None

    @field_validator("card")
    @classmethod
    def _check_card(cls, card: dict[str, Any]) -> dict[str, Any]:
        warnings = card.get("warnings", [])
        if not isinstance(warnings, list) or not all(isinstance(x, str) for x in warnings):
            raise ValueError("its warnings must be a list of strings")
        if (size := len(orjson.dumps(card))) > MAX_CARD_BYTES:
            raise ValueError(f"it has {size:,} bytes, and may have at most {MAX_CARD_BYTES:,}")
        return card

    @classmethod
    def parse(cls, fields: Any) -> "Metadata":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(["metadata", *map(str, first["loc"])])
            raise StateError(f"{shown(place)} is not valid: {first['msg']}") from None

    def to_fields(self) -> dict[str, Any]:
        """As JSON values, without the fields that are not set."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def __bool__(self) -> bool:
        return bool(self.card) or any(v is not None for k, v in self if k != "card")

    def __hash__(self) -> int:
        return hash((self.columns, self.labels, self.sparsity))


NO_METADATA = Metadata()
