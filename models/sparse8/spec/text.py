"""What a text model carries beside its graph, so that it takes text and gives answers."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from sparse8.errors import ParameterError, StateError, shown

#: "answer" is extractive question answering, and "encode" a bare encoder. Both give only tensors.
Task = Literal["embed", "rerank", "classify", "tag", "answer", "encode"]
ScoreActivation = Literal["softmax", "sigmoid", "tanh", "identity"]
Side = Literal["right", "left"]

#: The names that a text model's inputs may have. Each is of shape [batch, sequence].
TOKEN_INPUTS = "input_ids", "attention_mask", "token_type_ids", "pooling_mask"
MAX_TOKENIZER_CHARACTERS = 2**26
_Length = Annotated[int, Field(ge=1, le=2**20)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Name = Annotated[str, Field(max_length=1024)]
_Prompt = Annotated[str, Field(max_length=2**14)]


class TextSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    task: Task
    #: The text of a tokenizer.json. None if the tokenizer runs only in Python, and so is not here.
    tokenizer: Annotated[str | None, Field(max_length=MAX_TOKENIZER_CHARACTERS, repr=False)]
    #: Texts are cut to this many tokens, the special ones included.
    max_tokens: _Length
    #: The longest tensor call, if that is longer: the export was checked up to this length.
    max_positions: _Length | None = None
    truncation_side: Side = "right"
    #: Whether "[SEP]" in a text is read as ordinary characters.
    split_special_tokens: bool = False
    pad_id: _Id = 0
    pad_type_id: _Id = 0
    #: False if padding changes the model's answers. Then only texts of one length share a batch.
    ignores_padding: bool = True
    #: Whether pooling reads position 0, so that padding must be on the right.
    pools_first_position: bool = False
    prompts: dict[_Name, _Prompt] = {}
    default_prompt_name: _Name | None = None
    #: The name of each score of a classifier, a tagger or a reranker.
    labels: Annotated[tuple[_Name, ...], Field(strict=False)] = ()
    #: What turns logits into scores.
    activation: ScoreActivation = "identity"

    @classmethod
    def parse(cls, fields: Any) -> Self:
        """From what `model_dump` gave, or from a file's claim to be that."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = shown(".".join(map(str, first["loc"]))) if first["loc"] else "a value"
            raise StateError(f"in the text settings, {place} is wrong: {first['msg']}") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.default_prompt_name not in (None, *self.prompts):
            raise ValueError(f"no prompt has the default's name, {shown(self.default_prompt_name)}")
        if self.task in ("rerank", "classify", "tag") and not self.labels:
            raise ValueError(f"the task {self.task} needs labels")
        if self.task == "rerank" and len(self.labels) > 1:
            raise ValueError("a reranker has one label")
        return self

    def prompt(self, name: str | None) -> str:
        """The named prompt's text, or else the default's."""
        name = self.default_prompt_name if name is None else name
        if name is None:
            return ""
        if not isinstance(name, str) or name not in self.prompts:
            known = ", ".join(map(shown, self.prompts))
            has = f"this model's prompts are {known}" if known else "this model has no prompts"
            raise ParameterError(f"the prompt {shown(name)} is unknown; {has}")
        return self.prompts[name]

    @property
    def is_multi_label(self) -> bool:
        return self.task == "classify" and self.activation == "sigmoid"

    @property
    def takes_pairs(self) -> bool:
        """Whether a sample is usually two texts. A classifier may take either."""
        return self.task in ("rerank", "answer")
