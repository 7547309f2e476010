"""One inference on texts: tokenize on a thread, run the batches as any others, read the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, TypeVar

from sparse8.advice import option
from sparse8.errors import LimitError, ParameterError, TensorError, shown
from sparse8.runtime import TextModel, usable_cores
from sparse8.spec import Array
from sparse8.text import MAX_CHARACTERS, Sample, TextCall, TextTasks, Tokens
from sparse8_service.core.inference.runner import Question, Runner
from sparse8_service.core.monitoring.metrics import Metrics
from sparse8_service.core.request_context import RequestContext
from sparse8_service.core.results import Answer
from sparse8_service.core.text import limits
from sparse8_service.errors import OverloadedError, RequestError
from sparse8_service.process.executors import Executor
from sparse8_service.process.settings import Settings
from sparse8_service.registry.residency import Resident

T = TypeVar("T")
#: The Open Inference Protocol's inputs.
TEXT, TEXT_PAIR = "text", "text_pair"
#: Up to these, tokenizing takes some milliseconds, and reading the outputs a fraction of one.
_SHORT_CHARACTERS, _QUICK_TOKENS = 2**14, 256
#: A token in each input array and as an id; and with its span, as `tokenize` gives it.
_TOKEN_BYTES, _SPANNED_TOKEN_BYTES = 40, 256


@dataclass(slots=True)
class TextAnswer(Generic[T]):
    value: T
    token_count: int
    truncated_count: int


def tasks_of(resident: Resident) -> TextTasks:
    network = resident.model.network
    if not isinstance(network, TextModel):
        raise RequestError(
            f"the model {shown(resident.name)} carries no tokenizer, so it takes only tensors; "
            "to send it text, compress it from its Hugging Face folder or hub id"
        )
    return network.tasks


class TextRunner:
    def __init__(self, settings: Settings, runner: Runner, metrics: Metrics) -> None:
        self._settings = settings
        self._runner = runner
        self._metrics = metrics
        # Apart, so that a query never waits for a batch of documents.
        self._short_texts = Executor(usable_cores(), "tokenize-short")
        self._long_texts = Executor(usable_cores(), "tokenize-long")

    def close(self) -> None:
        self._short_texts.close()
        self._long_texts.close()

    async def run(
        self,
        resident: Resident,
        samples: Sequence[Any],
        prepare: Callable[[TextTasks], TextCall[T]],
        context: RequestContext,
        growth: int = 1,
        query: str = "",
    ) -> TextAnswer[T]:
        """`prepare` tokenizes `samples`, each with the `query`. `growth` is as in a `Question`."""
        tasks = tasks_of(resident)
        characters = limits.characters_in(samples, self._settings)
        characters += limits.query_characters(query, len(samples), self._settings)
        tokens = min(characters, len(samples) * tasks.settings.max_tokens)
        is_spanned = tasks.settings.task == "tag"
        context.claim.take(tokens * (_SPANNED_TOKEN_BYTES if is_spanned else _TOKEN_BYTES))

        # Else a flood would have each request tokenized just before its deadline, for nobody.
        queued_at = monotonic()
        patience = min((context.deadline - queued_at) / 2, self._settings.max_queue_seconds)

        def tokenize() -> tuple[TextCall[T], list[Question]]:
            if (waited := monotonic() - queued_at) > patience:
                raise OverloadedError(
                    f"the server is busy: this request waited {waited:.3g} s to be tokenized; "
                    "try again shortly"
                )
            call = prepare(tasks)
            return call, [Question(inputs, {}, growth=growth) for inputs in call.inputs()]

        call, questions = await self._off_loop(tokenize, characters + len(samples), context)
        answers = await self._runner.infer_all(resident, questions, context)
        outputs = [answer.outputs for answer in answers]
        token_count, truncated_count = call.token_count, call.truncated_count
        if token_count <= _QUICK_TOKENS:
            value = call.answer(outputs)
        else:
            value = await self._off_loop(lambda: call.answer(outputs), token_count, context)
        if truncated_count:
            self._metrics.count_truncated(context, truncated_count)
        return TextAnswer(value, token_count, truncated_count)

    async def tokenize(
        self,
        resident: Resident,
        texts: Sequence[str],
        prompt_name: str | None,
        add_special_tokens: bool,
        context: RequestContext,
    ) -> list[Tokens]:
        """With their spans, and not cut: callers count tokens to find where to split a text."""
        tokenizer = tasks_of(resident).tokenizer
        prompt = tokenizer.settings.prompt(prompt_name)
        limits.characters_in(texts, self._settings)
        characters = sum(len(prompt) + len(text) for text in texts)
        if characters > MAX_CHARACTERS:
            raise LimitError(
                f"the texts have {characters} characters; one request tokenizes at most "
                f"{MAX_CHARACTERS}"
            )
        context.claim.take(characters * _SPANNED_TOKEN_BYTES // 2)

        def encode() -> list[Tokens]:
            options = {"add_special_tokens": add_special_tokens, "with_spans": True}
            return tokenizer.encode(texts, prompt, side=None, max_tokens=2**31, **options)

        return await self._off_loop(encode, characters + len(texts), context)

    async def infer(
        self, resident: Resident, question: Question, context: RequestContext
    ) -> Answer:
        """For BYTES inputs. The outputs are those that the same tokens would give as tensors."""
        known = [spec.name for spec in tasks_of(resident).outputs]
        for name in set(question.outputs) - set(known):
            raise RequestError(f"the output {shown(name)} is unknown; the model has {shown(known)}")
        options = {name: value for name, value in question.parameters.items() if value is not None}
        for name in options.keys() - {"prompt_name", "truncate"}:
            raise ParameterError(
                f"{option(name)} is {shown(options[name])}, which has no effect: texts take only "
                "prompt_name and truncate"
            )
        samples = _samples(question, self._settings)
        answer = await self.run(
            resident, samples, lambda it: it.tensors(samples, **options), context, question.growth
        )
        outputs = {name: answer.value[name] for name in question.outputs or known}
        return Answer(resident.name, resident.version, outputs, {}, answer.truncated_count)

    async def _off_loop(self, work: Callable[[], T], size: int, context: RequestContext) -> T:
        if size <= _SHORT_CHARACTERS:
            return await self._short_texts.submit(work)
        return await context.unless_abandoned(self._long_texts.submit(work))


def _samples(question: Question, settings: Settings) -> list[Sample]:
    inputs = question.inputs
    if inputs.keys() - {TEXT_PAIR} != {TEXT}:
        raise TensorError(
            f"the inputs are {shown(list(inputs))}; to send text, they must be {TEXT!r} alone, "
            f"or with {TEXT_PAIR!r}"
        )
    columns = [_decoded(name, inputs[name], settings) for name in sorted(inputs)]
    if len({len(column) for column in columns}) > 1:
        raise TensorError(
            f"{TEXT!r} has {len(columns[0])} texts and {TEXT_PAIR!r} has {len(columns[1])}; "
            "they must have the same number"
        )
    return list(zip(*columns, strict=True))


def _decoded(name: str, array: Array, settings: Settings) -> list[str]:
    if array.dtype != object or array.shape[1:] not in ((), (1,)):
        raise TensorError(f"the input {name!r} must be BYTES of shape [texts] or [texts, 1]")
    limits.check_count(array.size, settings)
    texts = []
    for index, text in enumerate(array.flat):
        try:
            texts.append(text if isinstance(text, str) else text.decode())
        except UnicodeDecodeError:
            raise TensorError(f"text {index} of the input {name!r} is not UTF-8") from None
    return texts
