"""The routes of text-embeddings-inference (TEI), and /tag in their style."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sparse8 import __version__
from sparse8.spec import Array
from sparse8.text import TextTasks, Tokens
from sparse8_service.core.text.runner import tasks_of
from sparse8_service.http.text import bodies, cohere
from sparse8_service.http.text.exchange import JsonList, TextExchange
from sparse8_service.process.settings import Settings
from sparse8_service.registry.residency import Resident

_MODEL_TYPES = {"embed": "embedding", "rerank": "reranker", "classify": "classifier"}


async def embed(body: bodies.EmbedRequest, exchange: TextExchange) -> JsonList:
    """A vector for each text."""
    texts, side = bodies.as_list(body.inputs), body.truncation_direction
    vectors = await exchange.run(
        texts,
        lambda tasks: tasks.embed(
            texts, body.prompt_name, body.dimensions, body.normalize, body.truncate, side
        ),
    )
    return JsonList(vectors)


async def rerank(body: bodies.RerankRequest, exchange: TextExchange) -> JsonList:
    """The best first. A body with `texts` gets TEI's answer, and one with `documents` Cohere's."""
    if body.texts is None:
        return await cohere.rerank(body, exchange)
    texts = body.texts
    scores = await exchange.run(
        texts,
        lambda tasks: tasks.rerank(
            body.query, texts, body.raw_scores, body.truncate, body.truncation_direction
        ),
        body.query,
    )
    return JsonList(
        {"index": index, "score": scores[index]}
        | ({"text": texts[index]} if body.return_text else {})
        for index in _best_first(scores)
    )


async def predict(body: bodies.PredictRequest, exchange: TextExchange) -> JsonList:
    """Each label's score, the best first. Two strings in a list are one pair, not two texts."""
    samples = body.samples
    scores = await exchange.run(
        samples,
        lambda tasks: tasks.classify(
            samples, body.raw_scores, body.truncate, body.truncation_direction
        ),
    )
    labels = exchange.tasks.settings.labels

    def labelled(row: Array) -> list[dict[str, Any]]:
        order = _best_first(row) if body.sort else range(len(row))
        return [{"label": labels[index], "score": row[index]} for index in order]

    return JsonList(map(labelled, scores) if body.is_batch else labelled(scores[0]))


def _best_first(scores: Array) -> list[int]:
    return list(np.argsort(-scores, kind="stable").tolist())


async def tag(body: bodies.TagRequest, exchange: TextExchange) -> JsonList:
    """For each text its entities. `start` and `end` count characters."""
    texts = bodies.as_list(body.inputs)
    return JsonList(
        await exchange.run(
            texts, lambda tasks: tasks.tag(texts, body.truncate, body.truncation_direction)
        )
    )


async def tokenize(body: bodies.TokenizeRequest, exchange: TextExchange) -> JsonList:
    """All of each text's tokens, however many. `start` and `stop` count bytes, as TEI's do."""
    texts, tasks, service = bodies.as_list(body.inputs), exchange.tasks, exchange.service
    found = await service.texts.tokenize(
        exchange.resident, texts, body.prompt_name, body.add_special_tokens, exchange.context
    )
    exchange.token_count = sum(len(tokens.ids) for tokens in found)
    prompt = tasks.settings.prompt(body.prompt_name)
    return JsonList(
        JsonList(_described(prompt + text, tokens, tasks))
        for text, tokens in zip(texts, found, strict=True)
    )


def _described(text: str, tokens: Tokens, tasks: TextTasks) -> Iterator[dict[str, Any]]:
    encoded = np.frombuffer(text.encode(), np.uint8)
    is_first_byte = encoded >> 6 != 0b10
    byte_of = np.append(np.flatnonzero(is_first_byte), len(encoded))
    for id, span in zip(tokens.ids, tokens.spans, strict=True):
        piece = tasks.tokenizer.token(id) if span is None else text[span[0] : span[1]]
        start, stop = (None, None) if span is None else (byte_of[span[0]], byte_of[span[1]])
        yield {"id": id, "text": piece, "special": span is None, "start": start, "stop": stop}


def info(resident: Resident, settings: Settings) -> dict[str, Any]:
    text = tasks_of(resident).settings
    labels = {
        "id2label": {str(index): label for index, label in enumerate(text.labels)},
        "label2id": {label: index for index, label in enumerate(text.labels)},
    }
    return {
        "model_id": resident.name,
        "model_sha": resident.model.details["card"].get("revision"),
        "model_dtype": "int8",
        "model_type": {_MODEL_TYPES.get(text.task, text.task): labels if text.labels else {}},
        "max_input_length": text.max_tokens,
        "max_client_batch_size": settings.max_texts,
        "auto_truncate": True,
        "prompts": text.prompts,
        "default_prompt_name": text.default_prompt_name,
        "version": __version__,
    }
