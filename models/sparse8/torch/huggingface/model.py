"""Reads a Hugging Face model's task and text settings, as its own libraries do."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
import transformers
from tokenizers import normalizers
from torch import nn

from sparse8.advice import option, warn
from sparse8.errors import FormatError, ParameterError, shown
from sparse8.spec import values
from sparse8.spec.text import ScoreActivation, Task, TextSettings
from sparse8.spec.values import Array
from sparse8.text.batching import calibration_inputs
from sparse8.text.tokenizer import Sample, SampleTokenizer, TextTokenizer
from sparse8.torch.huggingface.export import USUAL_TOKENS, WholeModel, export
from sparse8.torch.huggingface.repository import Repository, UnknownFileError
from sparse8.torch.huggingface.sentence_transformers_config import (
    SentenceTransformersConfig,
    read_pipeline,
)
from sparse8.torch.huggingface.slow_tokenizer_adapter import PythonTokenizer

#: By how an architecture's name ends.
_HEADS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "answer",
}
_OUTPUTS = {
    "embed": ["sentence_embedding"],
    "answer": ["start_logits", "end_logits"],
    "encode": ["last_hidden_state"],
}
#: Encoder-decoder models whose encoder is saved, and used, by itself.
_ENCODER_HALVES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "longt5": "LongT5EncoderModel",
}
_SCORE_ACTIVATIONS: dict[str, ScoreActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
#: The check of a longer export would hold attention scores of tens of gigabytes.
_MAX_TOKENS = 8192
#: A tokenizer with no limit says so with a number far above this.
_NO_LIMIT = 10**9


class HuggingFaceModel:
    """Opening one reads no weights of the encoder, so that refusals are quick."""

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        max_tokens: int | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        self._repository = repository = Repository(source, revision)
        #: The commit on the hub, or None for a folder.
        self.revision = repository.commit
        self._config = repository.load(transformers.AutoConfig)
        self._architecture = str((self._config.architectures or ["Model"])[0])
        self._head = next((end for end in _HEADS if self._architecture.endswith(end)), None)
        with repository.reading():
            self._pipeline = self._read_pipeline()
            self._loader = self._choose_loader()
            self._table_positions = self._count_table_positions()
            tokenizer = self._load_tokenizer()
            prompts = self._pipeline.prompts | dict(prompts or {})
            self._inputs = self._choose_inputs(tokenizer, prompts)
            #: `export` completes them, with what only the weights can show.
            self.settings = self._read_settings(tokenizer, max_tokens, prompts)
            self._tokenizer = self._sample_tokenizer(tokenizer)

    def tokens(self, samples: Sequence[Sample]) -> dict[str, Array]:
        """The graph's inputs for texts or pairs: padded, with prompts, in narrow types."""
        return calibration_inputs(self._tokenizer, samples, self._inputs)

    def export(self) -> onnx.ModelProto:
        model, loading = self._repository.load(
            self._loader, dtype=torch.float32, output_loading_info=True
        )
        is_unused = ("pooler",) if self._head is None else ()
        for key in sorted(loading["missing_keys"]):
            if not key.startswith(is_unused):
                raise FormatError(
                    f"{shown(self._repository.source)} has no weights for {shown(key)}"
                )
        outputs = _OUTPUTS.get(self.settings.task, ["logits"])
        whole = WholeModel(model, self._pipeline, self._inputs, outputs).eval()
        # Tensor calls may be longer than texts are cut.
        usual = min(self._table_positions or self._stated_positions() or USUAL_TOKENS, USUAL_TOKENS)
        found = export(whole, self._tokenizer, max(self.settings.max_tokens, usual))
        self.settings = self.settings.model_copy(
            update={"max_positions": found.max_positions, "ignores_padding": found.ignores_padding}
        )
        return found.model

    def _read_pipeline(self) -> SentenceTransformersConfig:
        if self._head in ("ForTokenClassification", "ForQuestionAnswering"):
            return SentenceTransformersConfig()
        try:
            return read_pipeline(self._repository, self._config.model_type)
        except UnknownFileError:
            if self._head and self._config.num_labels > 1:  # transformers needs no more for it
                return SentenceTransformersConfig()
            raise

    def _choose_loader(self) -> Any:
        config, pools = self._config, self._pipeline.pooling is not None
        refused = f"the architecture {shown(self._architecture)} is not supported"
        advice = "Export it to ONNX, and compress that"
        if hasattr(config, "image_size") or not hasattr(config, "vocab_size"):
            raise FormatError(f"{refused}: it is not a model of text alone. {advice}")
        if pools:
            self._head = None
        if config.model_type in _ENCODER_HALVES and (pools or "Encoder" in self._architecture):
            return getattr(transformers, _ENCODER_HALVES[config.model_type])
        if getattr(config, "is_encoder_decoder", False):
            raise FormatError(f"{refused}: it has a decoder as well as an encoder. {advice}")
        is_bare = self._architecture.endswith("Model") and "LMHead" not in self._architecture
        if not (self._head or pools or is_bare):
            raise FormatError(
                f"{refused}; it must be a text encoder, bare or as a classifier, tagger, "
                f"cross-encoder, question answerer or sentence-transformer. {advice}"
            )
        return getattr(transformers, f"AutoModel{self._head or ''}")

    def _count_table_positions(self) -> int | None:
        """The tokens that a table of absolute positions has room for, if the model has one."""
        stated = self._stated_positions()
        if not stated or not hasattr(self._loader, "from_config"):
            return None
        with torch.device("meta"):
            skeleton = self._loader.from_config(self._config, trust_remote_code=False)
        for name, module in skeleton.named_modules():
            is_table = isinstance(getattr(module, "weight", None), nn.Parameter)
            if is_table and name.rpartition(".")[2] in ("position_embeddings", "wpe"):
                # RoBERTa and its kin count positions from after the padding's.
                padding = getattr(module, "padding_idx", None)
                return stated if padding is None else stated - padding - 1
        return None

    def _stated_positions(self) -> int | None:
        stated = getattr(self._config, "max_position_embeddings", None)
        return stated if stated and stated > 0 else None

    def _load_tokenizer(self) -> Any:
        source = shown(self._repository.source)
        # transformers would go on without it, if it were only out of reach.
        self._repository.file("tokenizer_config.json")
        options = self._pipeline.tokenizer_options
        tokenizer = self._repository.load(transformers.AutoTokenizer, **options)
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise FormatError(f"{source} has no tokenizer; save that beside the model")
        return tokenizer

    def _sample_tokenizer(self, tokenizer: Any) -> SampleTokenizer:
        if self.settings.tokenizer is not None:
            return TextTokenizer(self.settings)
        warn(
            f"the result will take only tensors: its {type(tokenizer).__name__} runs only in "
            "Python, so the file cannot carry it"
        )
        return PythonTokenizer(tokenizer, self.settings, self._pipeline.lowercases)

    def _choose_inputs(self, tokenizer: Any, prompts: Mapping[str, str]) -> list[str]:
        inputs = ["input_ids", "attention_mask"]
        if "token_type_ids" in tokenizer.model_input_names:
            inputs.append("token_type_ids")
        if pooling := self._pipeline.pooling:
            if not pooling.includes_prompt and any(prompts.values()):
                inputs.append("pooling_mask")
            else:
                pooling.starts_at_zero = tokenizer.padding_side == "right"
        return inputs

    def _read_settings(
        self, tokenizer: Any, max_tokens: int | None, prompts: dict[str, str]
    ) -> TextSettings:
        task, pooling = self._task(), self._pipeline.pooling
        pad_ids = tokenizer.pad_token_id, getattr(self._config, "pad_token_id", None), 0
        fields = {
            "task": task,
            "tokenizer": _definition(tokenizer, self._pipeline.lowercases),
            "max_tokens": self._length(tokenizer, max_tokens),
            "truncation_side": tokenizer.truncation_side,
            "split_special_tokens": bool(tokenizer.split_special_tokens),
            "pad_id": next(id for id in pad_ids if id is not None),
            "pad_type_id": tokenizer.pad_token_type_id,
            "pools_first_position": bool(
                pooling and pooling.starts_at_zero and "cls" in pooling.modes
            ),
            "prompts": prompts,
            "default_prompt_name": self._pipeline.default_prompt_name,
        }
        if task in ("rerank", "classify", "tag"):
            fields |= {"labels": self._labels(), "activation": self._activation(task)}
        return TextSettings.parse(fields)

    def _task(self) -> Task:
        pipeline = self._pipeline
        if pipeline.score_count:
            return "rerank" if pipeline.score_count == 1 else "classify"
        if self._head is None:
            if pipeline.is_cross_encoder:
                raise FormatError("the cross-encoder's modules do not end in scores")
            return "embed" if pipeline.pooling else "encode"
        if self._head == "ForSequenceClassification" and self._config.num_labels == 1:
            is_cross_encoder = pipeline.is_cross_encoder or self._cross_encoder_activation()
            if is_cross_encoder or self._config.problem_type is None:
                return "rerank"
        return _HEADS[self._head]

    def _labels(self) -> list[str]:
        if count := self._pipeline.score_count:
            return [f"LABEL_{index}" for index in range(count)]
        return [str(self._config.id2label[index]) for index in range(self._config.num_labels)]

    def _cross_encoder_activation(self) -> str | None:
        """Releases of sentence-transformers have kept it in three places."""
        return (
            self._pipeline.activation
            or getattr(self._config, "sentence_transformers", {}).get("activation_fn")
            or getattr(self._config, "sbert_ce_default_activation_function", None)
        )

    def _activation(self, task: Task) -> ScoreActivation:
        named = (self._cross_encoder_activation() or "").rpartition(".")[2]
        if named and named not in _SCORE_ACTIVATIONS:
            raise FormatError(
                f"the cross-encoder's activation {shown(named)} is not one of "
                f"{', '.join(_SCORE_ACTIVATIONS)}"
            )
        if task == "rerank":
            return _SCORE_ACTIVATIONS[named or "Sigmoid"]
        # sentence-transformers saves Identity for any classifier, and leaves softmax to the caller.
        if named not in ("", "Identity"):
            return _SCORE_ACTIVATIONS[named]
        problem = self._config.problem_type if task == "classify" else None
        if problem == "regression":
            return "identity"
        is_multi_label = problem == "multi_label_classification" or len(self._labels()) == 1
        return "sigmoid" if is_multi_label else "softmax"

    def _length(self, tokenizer: Any, given: int | None) -> int:
        most = self._table_positions or _NO_LIMIT
        if given is not None:
            most = min(most, _MAX_TOKENS)
            return values.integer(given, option("max_tokens"), 2, most, ParameterError)
        stated = min(int(tokenizer.model_max_length), self._stated_positions() or _NO_LIMIT)
        length = min(self._pipeline.max_tokens or stated, most)
        if length == _NO_LIMIT:
            return USUAL_TOKENS
        if length > _MAX_TOKENS:
            raise FormatError(
                f"the model takes {length} tokens, and sparse8 at most {_MAX_TOKENS}; "
                f"say where to cut texts with {option('max_tokens')}"
            )
        return length


def _definition(tokenizer: Any, lowercases: bool) -> str | None:
    """The tokenizer as transformers has set it up, which its tokenizer.json may not say."""
    try:
        backend = tokenizer.backend_tokenizer
        backend.to_str()
    except Exception:  # it has no backend, or one with a step in Python, as RoFormer's has
        return None
    backend.no_padding()
    backend.no_truncation()
    if lowercases:
        steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return str(backend.to_str())
