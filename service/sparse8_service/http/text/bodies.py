"""The bodies of text requests. No message quotes a text, since messages are logged."""

from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, ValidationError

from sparse8.errors import shown
from sparse8.text import Side
from sparse8_service.core.text import limits
from sparse8_service.errors import RequestError
from sparse8_service.process.settings import Settings

Body = TypeVar("Body", bound="TextBody")
#: `strings` and the handlers check these, after their number.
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


class EmbedRequest(TruncatingBody):
    inputs: Texts
    prompt_name: str | None = None
    normalize: bool = True
    dimensions: int | None = Field(None, description="Cuts each vector, before it is normalized.")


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


class PredictRequest(TruncatingBody):
    inputs: SkipValidation[str | list[str] | list[list[str]]] = Field(
        description="A text, a pair, or a list of lists that each hold a text or a pair."
    )
    raw_scores: bool = False
    sort: bool = Field(True, description="If false, labels come in the model's order.")


class TagRequest(TruncatingBody):
    inputs: Texts


class TokenizeRequest(TextBody):
    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None


def parse(kind: type[Body], encoded: bytes, settings: Settings) -> Body:
    """What it returns is small enough to come back from a child process."""
    try:
        document = orjson.loads(encoded)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"the body is {json_type(document)}; it must be an object")
    fields = {name: value for name, value in document.items() if value is not None}
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0]
        if first["type"] == "missing":
            raise RequestError(f"the body has no {shown(field)}") from None
        rule = first["msg"].replace("Input should be", "it must be")
        raise RequestError(f"{field} is {json_type(first['input'])}; {rule}") from None
    if isinstance(body, OpenAIEmbeddingRequest):
        _refuse_token_ids(body.input)
    for name in ("input", "inputs", "texts", "documents"):
        if isinstance(texts := getattr(body, name, None), list):
            limits.check_count(len(texts), settings)
    return body


def _refuse_token_ids(given: Any) -> None:
    for _ in range(2):
        given = given[0] if isinstance(given, list) and given else None
        if type(given) is int:
            raise RequestError(
                "input holds token ids, which are another tokenizer's and would be read as other "
                "words; send text. In LangChain, set check_embedding_ctx_length=False"
            )


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def listed(given: Any, field: str) -> list[Any]:
    if not isinstance(given, list):
        raise RequestError(f"{field} is {json_type(given)}; it must be a list of strings")
    if not given:
        raise RequestError(f"{field} is empty; it must hold at least one text")
    return given


def strings(given: Any, field: str, may_be_one: bool = True) -> list[str]:
    if may_be_one and isinstance(given, str):
        return [given]
    for index, text in enumerate(listed(given, field)):
        if not isinstance(text, str):
            raise RequestError(f"{field}[{index}] is {json_type(text)}; it must be a string")
    return list(given)
