"""The box in which a person tries a text model on their own words."""

from dataclasses import dataclass, field

import numpy as np

from sparse8.errors import Sparse8Error
from sparse8_service.core.request_context import RequestContext
from sparse8_service.core.service import Service
from sparse8_service.core.text.runner import tasks_of
from sparse8_service.errors import RequestError

#: By task, the labels of the box's fields. The first is the query, if there are two.
FIELDS = {
    "embed": ("Query", "Texts to compare with it, one on each line"),
    "rerank": ("Query", "Documents, one on each line"),
    "classify": ("Text",),
    "tag": ("Text",),
}
_ROWS_SHOWN, _VALUES_SHOWN = 50, 6
Rows = list[tuple[str, float]]


@dataclass
class Attempt:
    text: str = ""
    others: str = ""
    #: What each row of the answer is, and then the rows: each with its score.
    heading: tuple[str, str] | None = None
    rows: Rows = field(default_factory=list)
    note: str = ""
    error: Sparse8Error | None = None

    async def run(
        self, service: Service, name: str, version: int | None, context: RequestContext
    ) -> None:
        """It counts as a request on the model, as any other does."""
        resident = await service.model_to_call(name, version, context)
        settings, text = tasks_of(resident).settings, self.text
        others = [line for line in self.others.splitlines() if line.strip()]
        run = service.texts.run

        if settings.task == "embed":
            texts = [text, *others]
            embedded = await run(resident, texts, lambda it: it.embed(texts), context)
            vectors, truncated = embedded.value, embedded.truncated_count
            first = ", ".join(f"{value:.3f}" for value in vectors[0, :_VALUES_SHOWN])
            self.note = f"The query's vector has {vectors.shape[1]} values: [{first}, ...]. "
            units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
            self._rank(("Text", "Cosine similarity"), others, (units[1:] @ units[0]).tolist())
        elif settings.task == "rerank":
            ranked = await run(
                resident, others, lambda it: it.rerank(text, others), context, 1, text
            )
            truncated = ranked.truncated_count
            self._rank(("Document", "Score"), others, ranked.value.tolist())
        elif settings.task == "classify":
            scored = await run(resident, [text], lambda it: it.classify([text]), context)
            truncated = scored.truncated_count
            self._rank(("Label", "Score"), list(settings.labels), scored.value[0].tolist())
        elif settings.task == "tag":
            tagged = await run(resident, [text], lambda it: it.tag([text]), context)
            truncated = tagged.truncated_count
            self.heading = "Entity", "Score"
            self.rows = [(f"{it['text']} ({it['label']})", it["score"]) for it in tagged.value[0]]
            self.note = "" if self.rows else "No entities were found. "
        else:
            raise RequestError(f"the model's task is {settings.task}, which gives only tensors")
        if truncated:
            self.note += f"Text past {settings.max_tokens} tokens was cut off."

    def _rank(self, heading: tuple[str, str], names: list[str], scores: list[float]) -> None:
        self.heading = heading
        self.rows = sorted(zip(names, scores, strict=True), key=lambda row: -row[1])[:_ROWS_SHOWN]
