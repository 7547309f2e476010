"""A network that carries its tokenizer, and so takes text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from sparse8.errors import StateError, TensorError
from sparse8.runtime.network.engine import Network
from sparse8.runtime.network.runners import NetworkPlan
from sparse8.spec.network import NetworkState
from sparse8.spec.values import Array
from sparse8.text.batching import calibration_inputs
from sparse8.text.entities import Entity
from sparse8.text.tasks import TextCall, TextTasks
from sparse8.text.tokenizer import Sample

T = TypeVar("T")
#: A tokenizer in memory, over the text of its definition. BERT takes 24, and XLM-R 38.
_TOKENIZER_GROWTH = 32


class TextModel(Network):
    """Each method cuts long texts as the model's own library would, unless `truncate` is false."""

    __module__ = "sparse8"  # the name that pickles keep

    def __init__(self, state: NetworkState, max_call_bytes: int | None = None) -> None:
        super().__init__(state, max_call_bytes)
        settings = state.metadata.text
        if settings is None:
            raise StateError("the network has no text settings; open it as a Network")
        skips_padding = state.metadata.padding_mask is not None
        self.tasks = TextTasks(settings, self.inputs, self.outputs, skips_padding)
        self.task, self.labels, self.max_tokens = (
            settings.task,
            settings.labels,
            settings.max_tokens,
        )
        self.prompts = dict(settings.prompts)
        vars(self)["nbytes"] += _TOKENIZER_GROWTH * len(settings.tokenizer or "")

    def embed(
        self,
        texts: Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
        normalize: bool | None = None,
    ) -> Array:
        """float32 [texts, width]. With `dimensions`, each vector is cut and then normalized."""
        return self._run(self.tasks.embed(texts, prompt_name, dimensions, normalize, truncate))

    def rerank(
        self, query: str, documents: Iterable[str], raw_scores: bool = False, truncate: bool = True
    ) -> Array:
        """float32 [documents], in their order."""
        return self._run(self.tasks.rerank(query, documents, raw_scores, truncate))

    def classify(
        self, texts: Iterable[Sample], raw_scores: bool = False, truncate: bool = True
    ) -> Array:
        """float32 [texts, labels]. Each of `texts` is a string or a pair of them."""
        return self._run(self.tasks.classify(texts, raw_scores, truncate))

    def tag(self, texts: Iterable[str], truncate: bool = True) -> list[list[Entity]]:
        """For each text its entities, which cover whole words."""
        return self._run(self.tasks.tag(texts, truncate))

    def tokens(self, samples: Sequence[Sample]) -> dict[str, Array]:
        """The inputs that `compress` makes of these texts or pairs, prompts included."""
        return calibration_inputs(self.tasks.tokenizer, samples, self.tasks.input_names)

    def _run(self, call: TextCall[T]) -> T:
        return call.answer(map(self, call.inputs()))

    def plan(
        self, inputs: Any, outputs: Sequence[str] | None = None, dynamic: str | None = None
    ) -> NetworkPlan:
        """Also deals with tensors that the graph would take, but answer wrongly."""
        has_mask = isinstance(inputs, Mapping) and "attention_mask" in inputs
        if has_mask and "pooling_mask" in self.tasks.input_names:
            inputs = {"pooling_mask": inputs["attention_mask"], **inputs}  # as with no prompt
        plan = super().plan(inputs, outputs, dynamic)
        settings, shape = self.tasks.settings, plan.inputs["input_ids"].shape
        longest = max(settings.max_tokens, settings.max_positions or 0)
        if shape and shape[-1] > longest:
            raise TensorError(
                f"the input 'input_ids' has shape {list(shape)}; its dimension 'sequence' must be "
                f"at most {longest}, the longest that the model was checked at"
            )
        mask = plan.inputs.get("attention_mask")
        if settings.pools_first_position and mask is not None and not mask[..., :1].all():
            order = np.argsort(mask == 0, kind="stable")  # moves the padding to the right
            moved = {name: np.take_along_axis(x, order, -1) for name, x in plan.inputs.items()}
            return super().plan(moved, outputs, dynamic)
        return plan

    def __repr__(self) -> str:
        return f"TextModel(task={self.task!r}, max_tokens={self.max_tokens})"
