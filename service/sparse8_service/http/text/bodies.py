"""The bodies of text requests. No message quotes a text, since messages are logged."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, ValidationError

from sparse8.errors import shown
from sparse8.text import Side
from sparse8_service.core.text import limits
from sparse8_service.errors import RequestError
from sparse8_service.process.settings import Settings

Body = TypeVar("Body", bound="TextBody")
#: `check_texts` checks these, after their number.
Texts = SkipValidation[str | list[str]]
_JSON_TYPES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    type(None): "null",
}


class TextBody(BaseModel):
    # Clients send fields that their own servers don't know either.
    model_config = ConfigDict(strict=True, extra="ignore")

    model: str | None = Field(None, description="By default, the only model of the route's task.")

    @abstractmethod
    def check_texts(self, settings: Settings) -> None: ...


class TruncatingBody(TextBody):
    truncate: bool = Field(True, description="If false, a text that is too long is a 400.")
    truncation_direction: Annotated[
        Side | None, BeforeValidator(lambda side: side.lower() if isinstance(side, str) else side)
    ] = Field(None, description="The end that is cut off. By default, the model's own.")


class OpenAIEmbeddingRequest(TruncatingBody):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Cuts each vector, before it is normalized.")
    prompt_name: str | None = None

    def check_texts(self, settings: Settings) -> None:
        first: Any = self.input
        for _ in range(2):
            first = first[0] if isinstance(first, list) and first else None
            if type(first) is int:
                raise RequestError(
                    "input holds token ids, which are another tokenizer's and would be read as "
                    "other words; send text. In LangChain, set check_embedding_ctx_length=False"
                )
        _check_strings(self.input, "input", settings)


class EmbedRequest(TruncatingBody):
    inputs: Texts
    prompt_name: str | None = None
    normalize: bool = True
    dimensions: int | None = Field(None, description="Cuts each vector, before it is normalized.")

    def check_texts(self, settings: Settings) -> None:
        _check_strings(self.inputs, "inputs", settings)


class RerankRequest(TruncatingBody):
    query: str
    texts: SkipValidation[list[str] | None] = Field(None, description="For TEI's answer.")
    documents: SkipValidation[list[str | dict[str, str]] | None] = Field(
        None, description="For Cohere's answer: strings, or objects with `text`."
    )
    raw_scores: bool = False
    return_text: bool = Field(False, description="With `texts`.")
    return_documents: bool = Field(False, description="With `documents`.")
    top_n: int | None = Field(None, description="With `documents`.")
    rank_fields: SkipValidation[list[str] | None] = Field(None, description='Only ["text"].')

    def check_texts(self, settings: Settings) -> None:
        """Leaves only their texts in `documents`."""
        if (self.texts is None) == (self.documents is None):
            raise RequestError('the body must have either "texts" or "documents"')
        if self.rank_fields not in (None, ["text"]):
            raise RequestError('rank_fields must be ["text"]; join other fields into that one')
        if self.documents is None:
            _check_list(self.texts, "texts", settings)
            _check_strings(self.texts, "texts", settings)
        else:
            _check_list(self.documents, "documents", settings)
            self.documents = [_document_text(it, at) for at, it in enumerate(self.documents)]


class PredictRequest(TruncatingBody):
    inputs: SkipValidation[str | list[str] | list[list[str]]] = Field(
        description="A text, a pair, or a list of lists that each hold a text or a pair."
    )
    raw_scores: bool = False
    sort: bool = Field(True, description="If false, labels come in the model's order.")

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and bool(self.inputs) and type(self.inputs[0]) is list

    @property
    def samples(self) -> list[Any]:
        return list(self.inputs) if self.is_batch else [self.inputs]

    def check_texts(self, settings: Settings) -> None:
        limits.check_count(len(self.samples), settings)
        for index, sample in enumerate(self.samples):
            field = f"inputs[{index}]" if self.is_batch else "inputs"
            if isinstance(sample, list) and len(sample) > 2:
                raise RequestError(
                    f"{field} has {len(sample)} items, and a list of strings is one text or one "
                    'pair; for several texts, send [["a"], ["b"], ["c"]]'
                )
            _check_strings(sample, field, settings)


class TagRequest(TruncatingBody):
    inputs: Texts

    def check_texts(self, settings: Settings) -> None:
        _check_strings(self.inputs, "inputs", settings)


class TokenizeRequest(TextBody):
    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None

    def check_texts(self, settings: Settings) -> None:
        _check_strings(self.inputs, "inputs", settings)


def parse(kind: type[Body], encoded: bytes, settings: Settings) -> Body:
    """Only texts and options are left in the result, so it can come from a child process."""
    try:
        document = orjson.loads(encoded)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"the body is {_json_type(document)}; it must be an object")
    fields = {name: value for name, value in document.items() if value is not None}
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0]
        if first["type"] == "missing":
            raise RequestError(f"the body has no {shown(field)}") from None
        rule = first["msg"].replace("Input should be", "it must be")
        raise RequestError(f"{field} is {_json_type(first['input'])}; {rule}") from None
    body.check_texts(settings)
    return body


def as_list(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def _check_list(given: Any, field: str, settings: Settings) -> None:
    if not isinstance(given, list):
        raise RequestError(f"{field} is {_json_type(given)}; it must be a list of strings")
    if not given:
        raise RequestError(f"{field} is empty; it must hold at least one text")
    limits.check_count(len(given), settings)


def _check_strings(given: Any, field: str, settings: Settings) -> None:
    """One string, or a list of them."""
    if not isinstance(given, str):
        _check_list(given, field, settings)
        for index, text in enumerate(given):
            if not isinstance(text, str):
                raise RequestError(f"{field}[{index}] is {_json_type(text)}; it must be a string")


def _document_text(document: Any, index: int) -> str:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise RequestError(
            f"documents[{index}] is {_json_type(document)}; it must be a string, or an "
            'object whose "text" is one'
        )
    return text
