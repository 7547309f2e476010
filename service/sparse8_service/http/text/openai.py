"""OpenAI's embeddings and its list of models."""

import base64
from typing import Any

from sparse8.spec import Array
from sparse8_service.http.text import bodies
from sparse8_service.http.text.exchange import JsonList, TextExchange
from sparse8_service.registry.summaries import StoredVersion


async def embeddings(body: bodies.OpenAIEmbeddingRequest, exchange: TextExchange) -> JsonList:
    """Vectors of length 1, as OpenAI's are."""
    texts = bodies.as_list(body.input)
    vectors = await exchange.run(
        texts,
        lambda tasks: tasks.embed(
            texts, body.prompt_name, body.dimensions, True, body.truncate, body.truncation_direction
        ),
    )

    def encoded(vector: Array) -> Array | str:
        if body.encoding_format == "float":
            return vector
        return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()

    data = (
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(vectors)
    )
    usage = {"prompt_tokens": exchange.token_count, "total_tokens": exchange.token_count}
    return JsonList(
        data, "data", {"object": "list", "model": exchange.resident.name, "usage": usage}
    )


def model_list(models: list[tuple[StoredVersion, str]]) -> dict[str, Any]:
    data = [
        {
            "id": entry.name,
            "object": "model",
            "created": int(entry.created.timestamp()),
            "owned_by": "sparse8",
            "task": task,
        }
        for entry, task in models
    ]
    return {"object": "list", "data": data}
