"""Traces a text model to ONNX, and finds up to which length the trace is right.

A trace follows the branches that its example took, and many models branch on the length.
"""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from sparse8.advice import option
from sparse8.errors import FormatError, shown
from sparse8.spec.text import TextSettings
from sparse8.text.tokenizer import SampleTokenizer
from sparse8.torch.huggingface.pooling import last_token
from sparse8.torch.huggingface.sentence_transformers_config import SentenceTransformersConfig
from sparse8.torch.tracing import OnnxChecker, first_line, is_close, traced

#: The lengths of the rows that are traced, and of a padded batch that is checked.
_TRACED_LENGTHS, _PADDED_LENGTHS = (11, 5), (3, 19, 7)
_FEWEST_TOKENS, USUAL_TOKENS = 2, 512
Inputs = dict[str, Tensor]


class Export(NamedTuple):
    model: onnx.ModelProto
    max_positions: int
    ignores_padding: bool


class WholeModel(nn.Module):
    """From token inputs, in order, to the outputs that the file will have."""

    def __init__(
        self,
        model: nn.Module,
        pipeline: SentenceTransformersConfig,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        super().__init__()
        self.model, self.pooling, self.head = model, pipeline.pooling, pipeline.head
        self.inputs, self.outputs = list(inputs), list(outputs)
        parameters = inspect.signature(model.forward).parameters
        self._passed = [name for name in inputs if name in parameters]
        self._options = {name: False for name in ("use_cache", "use_mems") if name in parameters}
        summary = getattr(model, "sequence_summary", None)
        if summary is not None and summary.summary_type == "last":
            summary.register_forward_pre_hook(self._only_last_token)

    def _only_last_token(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        """XLNet's classifier reads the last position, which is padding if that is on the right."""
        return last_token(arguments[0], self._mask)[:, None]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        self._mask = inputs["attention_mask"]
        passed = {name: inputs[name] for name in self._passed}
        found = self.model(**passed, **self._options, return_dict=True)
        if self.pooling is None:
            return tuple(found[name] for name in self.outputs)
        pooling_mask = inputs.get("pooling_mask", self._mask)
        return (self.head(self.pooling(found["last_hidden_state"], self._mask, pooling_mask)),)


class _Probe(NamedTuple):
    inputs: Inputs
    #: PyTorch's outputs, or the reason why it has none.
    expected: tuple[Tensor, ...] | str


def export(whole: WholeModel, tokenizer: SampleTokenizer, longest: int) -> Export:
    """`longest` is at least the settings' max_tokens, up to which the trace must be right."""
    settings = tokenizer.settings
    refused = f"the architecture {shown(whole.model.config.model_type)} is not supported"

    def probe(*lengths: int) -> _Probe:
        fitting = [min(length, longest) for length in lengths]
        return _run(whole, _random_inputs(whole, tokenizer, fitting))

    # The longest go first: after one short input, BigBird keeps to full attention for good.
    by_length = {length: probe(length) for length in _checked_lengths(settings, longest)}
    padded = probe(*_PADDED_LENGTHS)
    if isinstance(padded.expected, str):
        raise FormatError(f"{refused}: PyTorch cannot run it on tokens alone: {padded.expected}")
    shortest = probe(_FEWEST_TOKENS)
    ignores_padding = _ignores_padding(whole, padded.inputs, padded.expected)

    # One row is padded, or tracing may drop the mask.
    example = _random_inputs(whole, tokenizer, [min(it, longest) for it in _TRACED_LENGTHS])
    free = {name: {0: "batch", 1: "sequence"} for name in example}
    try:
        model = traced(whole, list(example.values()), free, whole.outputs)
    except FormatError as error:
        raise FormatError(f"{refused}: {error}") from None
    _declare_shapes(model, whole.inputs, padded.expected, per_token=_is_per_token(settings))

    checker = OnnxChecker(model)
    for inputs, expected in (padded, shortest):
        if not isinstance(expected, str) and (fault := checker.fault(inputs, expected)):
            shape = list(inputs["input_ids"].shape)
            raise FormatError(f"{refused}: on tokens of shape {shape}, its ONNX export {fault}")
    right = padded.inputs["input_ids"].shape[1]
    for length, (inputs, expected) in sorted(by_length.items()):
        fault = None if isinstance(expected, str) else checker.fault(inputs, expected)
        if fault or isinstance(expected, str):
            if right >= settings.max_tokens:
                break
            cause = f"its ONNX export {fault}" if fault else f"PyTorch fails: {expected}"
            raise FormatError(
                f"the model takes {settings.max_tokens} tokens, but at {length} {cause}. It is "
                f"right at {right}: to cut texts there, set {option('max_tokens')} to {right}"
            )
        right = max(right, length)
    return Export(model, right, ignores_padding)


def _checked_lengths(settings: TextSettings, longest: int) -> list[int]:
    lengths = {longest, settings.max_tokens, min(longest, USUAL_TOKENS)}
    while (longest := longest // 4) > max(_PADDED_LENGTHS):
        lengths.add(longest)
    return sorted(lengths, reverse=True)


def _is_per_token(settings: TextSettings) -> bool:
    return settings.task in ("tag", "answer", "encode")


def _random_inputs(whole: WholeModel, tokenizer: SampleTokenizer, lengths: Sequence[int]) -> Inputs:
    settings = tokenizer.settings
    vocabulary = min(whole.model.config.vocab_size, tokenizer.vocabulary_size)
    words = np.setdiff1d(np.arange(vocabulary), [settings.pad_id, *tokenizer.special_ids])
    drawn = np.random.default_rng(0).choice(words, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    inputs = {
        "input_ids": torch.from_numpy(drawn).where(mask, settings.pad_id),
        "attention_mask": mask,
        "token_type_ids": torch.zeros_like(mask),
        "pooling_mask": mask & (torch.arange(max(lengths)) > 0),
    }
    return {name: inputs[name].long() for name in whole.inputs}


def _run(whole: WholeModel, inputs: Inputs) -> _Probe:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return _Probe(inputs, whole(*inputs.values()))
    except Exception as error:  # each architecture has its own
        return _Probe(inputs, first_line(error))


def _ignores_padding(whole: WholeModel, inputs: Inputs, outputs: Sequence[Tensor]) -> bool:
    """Convolutions, pooling and Fourier transforms over the tokens all read the padding."""
    length = int(inputs["attention_mask"][0].sum())
    alone = _run(whole, {name: x[:1, :length] for name, x in inputs.items()}).expected
    if isinstance(alone, str):
        return False
    return all(
        is_close(batched[tuple(map(slice, lone.shape))].numpy(), lone, 1e-4)
        for batched, lone in zip(outputs, alone, strict=True)
    )


def _declare_shapes(
    model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[Tensor], per_token: bool
) -> None:
    """The exporter drops inputs that the model ignores, but tokenizers still give them."""
    del model.graph.input[:]
    for name in inputs:
        info = helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "sequence"])
        model.graph.input.append(info)
    free: list[Any] = ["batch", "sequence"] if per_token else ["batch"]
    for declared, output in zip(model.graph.output, outputs, strict=True):
        shape = [*free, *output.shape[len(free) :]]
        declared.CopyFrom(
            helper.make_tensor_value_info(declared.name, onnx.TensorProto.FLOAT, shape)
        )
