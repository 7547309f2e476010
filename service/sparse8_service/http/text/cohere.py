"""Cohere's rerank, which is also Jina's."""

import uuid
from typing import Any

import numpy as np

from sparse8.text import activated
from sparse8_service.errors import RequestError
from sparse8_service.http.text import bodies
from sparse8_service.http.text.exchange import JsonList, TextExchange


async def rerank(body: bodies.RerankRequest, exchange: TextExchange) -> JsonList:
    if body.top_n is not None and body.top_n < 1:
        raise RequestError(f"top_n is {body.top_n}; it must be at least 1")
    texts: list[Any] = body.documents or []
    logits = await exchange.run(
        texts,
        lambda tasks: tasks.rerank(
            body.query, texts, True, body.truncate, body.truncation_direction
        ),
        body.query,
    )
    # Cohere's scores are from 0 to 1, and its clients set thresholds by that.
    scores = logits if body.raw_scores else activated(logits, "sigmoid")
    results = (
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist()
    )
    others = {
        "id": str(uuid.uuid4()),
        "model": exchange.resident.name,
        "usage": {"total_tokens": exchange.token_count},
    }
    return JsonList(results, "results", others)
