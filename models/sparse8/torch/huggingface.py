"""A Hugging Face text model as an ONNX model, with its samples. No repository's code runs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from sparse8.errors import FormatError, Sparse8Error, shown
from sparse8.spec.values import Array
from sparse8.torch import pooling
from sparse8.torch.tracing import agrees, traced

_SAFE: dict[str, Any] = {"trust_remote_code": False}
#: By how an architecture's name ends, the class that loads it and its outputs.
_TASKS = {
    "ForSequenceClassification": ("AutoModelForSequenceClassification", ["logits"]),
    "ForTokenClassification": ("AutoModelForTokenClassification", ["logits"]),
    "ForQuestionAnswering": ("AutoModelForQuestionAnswering", ["start_logits", "end_logits"]),
}
_ENCODER = "AutoModel", ["last_hidden_state"]
_INPUTS = {"input_ids": np.int32, "attention_mask": np.int8, "token_type_ids": np.int8}
_MOST_TOKENS, _TEXTS_AT_ONCE = 512, 1024


class TextModel:
    """Opening one reads only its settings and its tokenizer, so that refusals are quick."""

    def __init__(self, source: str) -> None:
        self._source = source
        with self._reading():
            self._config = transformers.AutoConfig.from_pretrained(source, **_SAFE)
            architecture = str((self._config.architectures or ["Model"])[0])
            task = next((it for end, it in _TASKS.items() if architecture.endswith(end)), None)
            self._modules = [] if task else self._json("modules.json") or []
            is_encoder = self._modules or architecture.endswith("Model")
            is_text = not hasattr(self._config, "image_size") and hasattr(
                self._config, "vocab_size"
            )
            decodes = self._config.is_encoder_decoder or "LMHead" in architecture
            if not (task or is_encoder) or not is_text or decodes:
                raise FormatError(
                    f"the architecture {shown(architecture)} is not supported; it must be a text "
                    "encoder, bare or as a classifier, tagger, cross-encoder, question answerer "
                    "or sentence-transformer. Export any other to ONNX, and compress that"
                )
            self._loader, self._outputs = task or _ENCODER
            self._tail = [self._after_encoder(module) for module in self._modules[1:]]
            self._settings = self._json("sentence_bert_config.json") or {}
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, **_SAFE)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):
            raise FormatError(f"{shown(source)} has no tokenizer; save that beside the model")
        if self._tokenizer.pad_token is None:
            raise FormatError(f"the tokenizer of {shown(source)} has no padding token; set one")
        scores_one = task is _TASKS["ForSequenceClassification"] and self._config.num_labels == 1
        #: Whether its inputs are usually two texts.
        self.takes_pairs = scores_one or task is _TASKS["ForQuestionAnswering"]

    def tokens(self, texts: Sequence[Sequence[str]], most: int = _MOST_TOKENS) -> dict[str, Array]:
        """For samples of one or two texts each. The types are narrow, to save memory."""
        limits = self._tokenizer.model_max_length, self._settings.get("max_seq_length")
        # Some models start their positions at 2.
        positions = getattr(self._config, "max_position_embeddings", _MOST_TOKENS + 2) - 2
        longest = min(most, positions, *filter(None, limits))
        if self._settings.get("do_lower_case"):
            texts = [[text.lower() for text in sample] for sample in texts]
        arrays: dict[str, Array] = {}
        used = 1
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            columns = map(list, zip(*texts[start : start + _TEXTS_AT_ONCE], strict=True))
            found = self._tokenizer(
                *columns,
                padding=True,
                padding_side="right",
                truncation=True,
                max_length=longest,
                return_attention_mask=True,
            )
            for name in filter(found.__contains__, _INPUTS):
                if name not in arrays:
                    padding = self._tokenizer.pad_token_id if name == "input_ids" else 0
                    arrays[name] = np.full((len(texts), longest), padding, _INPUTS[name])
                part = np.array(found[name])
                arrays[name][start : start + len(part), : part.shape[1]] = part
                used = max(used, part.shape[1])
        return {name: np.ascontiguousarray(array[:, :used]) for name, array in arrays.items()}

    def export(self) -> onnx.ModelProto:
        with self._reading():
            model, loading = getattr(transformers, self._loader).from_pretrained(
                self._source, dtype=torch.float32, output_loading_info=True, **_SAFE
            )
        if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
            raise FormatError(f"{shown(self._source)} has no weights for {shown(missing[0])}")
        # One sample is padded, or tracing may drop the mask.
        example, other = (self._example(*words) for words in ((9, 3), (2, 17, 5)))
        whole = _Whole(model, list(example), self._outputs, self._tail).eval()
        outputs = ["sentence_embedding"] if self._tail else self._outputs
        free = {name: {0: "batch", 1: "sequence"} for name in example}
        exported = traced(whole, list(example.values()), free, outputs)
        with torch.no_grad():
            self._check(exported, other, whole(*other.values()))
        return exported

    def _example(self, *words: int) -> dict[str, Tensor]:
        arrays = self.tokens([["the " * count] for count in words])
        return {name: torch.from_numpy(array).long() for name, array in arrays.items()}

    def _check(self, model: onnx.ModelProto, inputs: Any, expected: Sequence[Tensor]) -> None:
        """A trace is right for other shapes only if the model's code doesn't branch on them."""
        if not agrees(model, inputs, expected):
            raise FormatError(
                f"the architecture {shown(self._config.model_type)} is not supported: its ONNX "
                "export gives other answers than PyTorch does"
            )

    def _after_encoder(self, module: dict[str, str]) -> nn.Module:
        package, kind = module["type"].partition(".")[0], module["type"].rpartition(".")[2]
        first = self._modules[0]
        is_known = package == "sentence_transformers" and first["type"].endswith(".Transformer")
        is_second, folder = module is self._modules[1], module["path"]
        if is_known and not first["path"] and is_second == (kind == "Pooling"):
            if kind == "Normalize":
                return pooling.Normalize()
            if kind == "Pooling" and (settings := self._json(f"{folder}/config.json")):
                return pooling.Pooling(settings)
            if kind == "Dense":
                return pooling.dense(self._json(f"{folder}/config.json"), self._weights(folder))
        raise FormatError(
            f"the module {shown(module['type'])} is not supported; a sentence-transformer must be "
            "a Transformer, then a Pooling with its config.json, then Dense and Normalize modules"
        )

    def _file(self, name: str) -> str | None:
        return cached_file(self._source, name, _raise_exceptions_for_missing_entries=False)

    def _json(self, name: str) -> Any:
        path = self._file(name)
        return path and json.loads(Path(path).read_bytes())

    def _weights(self, folder: str) -> Any:
        if path := self._file(f"{folder}/model.safetensors"):
            return load_file(path)
        return torch.load(self._file(f"{folder}/pytorch_model.bin") or "", "cpu", weights_only=True)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            yield
        except Sparse8Error:
            raise
        except Exception as error:  # the hub, the parsers and the loaders each have their own
            cause = " ".join(str(error).split())[:300]
            if "trust_remote_code" in str(error):
                cause = "it needs code of its own, which sparse8 never runs"
            raise FormatError(
                f"{shown(self._source)} cannot be opened as a Hugging Face model: {cause}"
            ) from None


class _Whole(nn.Module):
    def __init__(
        self, model: nn.Module, inputs: list[str], outputs: list[str], tail: list[nn.Module]
    ) -> None:
        super().__init__()
        self.model, self.tail = model, nn.ModuleList(tail)
        self._inputs, self._outputs = inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self._inputs, tensors, strict=True))
        found = self.model(**inputs, return_dict=True)
        if not self.tail:
            return tuple(found[name] for name in self._outputs)
        pooled = self.tail[0](found["last_hidden_state"], inputs["attention_mask"])
        for module in self.tail[1:]:
            pooled = module(pooled)
        return (pooled,)
