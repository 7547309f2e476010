"""Tokenized samples to a network's input arrays."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from sparse8.errors import TensorError
from sparse8.spec.text import TextSettings
from sparse8.spec.values import Array
from sparse8.text.tokenizer import Sample, SampleTokenizer, Tokens

#: A batch gains no speed past this many tokens, and its activations stay in cache.
_BATCH_TOKENS = 1024
#: A network that skips padding cuts a batch into pieces itself, for several threads.
_PACKED_BATCH_TOKENS = 4096
#: Padding that costs less than one more call would.
_SPARE_TOKENS = 24
_SAMPLES_AT_ONCE = 1024


def batches_by_length(
    samples: Sequence[Tokens], settings: TextSettings, skips_padding: bool
) -> Iterator[list[int]]:
    """The indices of each batch's samples, which are of about one length."""
    limit, spare = _BATCH_TOKENS, _SPARE_TOKENS if settings.ignores_padding else 0
    if skips_padding:
        limit = spare = _PACKED_BATCH_TOKENS
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(samples)), key=lambda index: len(samples[index].ids)):
        length = len(samples[index].ids)
        if not length:
            raise TensorError(f"text {index} has no tokens, and this model adds none of its own")
        padding = len(batch) * length - tokens
        if batch and (padding > spare or (len(batch) + 1) * length > limit):
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += length
    if batch:
        yield batch


def padded(
    samples: Sequence[Tokens], names: Collection[str], settings: TextSettings
) -> dict[str, Array]:
    """The named inputs, padded on the right."""
    arrays = _blank(len(samples), max(len(it.ids) for it in samples), names, settings, np.int64)
    for row, sample in enumerate(samples):
        _fill(arrays, row, sample)
    return arrays


def calibration_inputs(
    tokenizer: SampleTokenizer, samples: Sequence[Sample], names: Collection[str]
) -> dict[str, Array]:
    """Padded inputs in narrow types, with the model's prompts spread over the samples.

    A sample's prompt depends on the sample alone, so repeats stay repeats.
    """
    settings = tokenizer.settings
    prompts = sorted({settings.prompt(None), *settings.prompts.values()})
    rows_by_prompt: dict[str, list[int]] = {prompt: [] for prompt in prompts}
    for row, sample in enumerate(samples):
        first = sample if isinstance(sample, str) else sample[0]
        draw = zlib.crc32(first[:256].encode(errors="replace"))
        rows_by_prompt[prompts[draw % len(prompts)]].append(row)

    arrays = _blank(len(samples), 1, names, settings, np.int8)
    longest = 1
    for prompt, rows in rows_by_prompt.items():
        for start in range(0, len(rows), _SAMPLES_AT_ONCE):
            part = rows[start : start + _SAMPLES_AT_ONCE]
            encoded = tokenizer.encode([samples[row] for row in part], prompt)
            if (length := max(len(tokens.ids) for tokens in encoded)) > longest:
                narrower, arrays = arrays, _blank(len(samples), length, names, settings, np.int8)
                for name, array in narrower.items():
                    arrays[name][:, :longest] = array
                longest = length
            for row, tokens in zip(part, encoded, strict=True):
                _fill(arrays, row, tokens)
    return arrays


def _blank(
    rows: int, length: int, names: Collection[str], settings: TextSettings, dtype: Any
) -> dict[str, Array]:
    padding = {"input_ids": settings.pad_id, "token_type_ids": settings.pad_type_id}
    ids_dtype = np.promote_types(dtype, np.int32)
    return {
        name: np.full(
            (rows, length), padding.get(name, 0), ids_dtype if name == "input_ids" else dtype
        )
        for name in names
    }


def _fill(arrays: dict[str, Array], row: int, sample: Tokens) -> None:
    length = len(sample.ids)
    arrays["input_ids"][row, :length] = sample.ids
    if "attention_mask" in arrays:
        arrays["attention_mask"][row, :length] = 1
    if "token_type_ids" in arrays:
        arrays["token_type_ids"][row, :length] = sample.type_ids
    if "pooling_mask" in arrays:
        arrays["pooling_mask"][row, sample.prompt_length : length] = 1
