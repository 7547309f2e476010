"""What sentence-transformers puts around an encoder: its modules, its length and its prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from sparse8.errors import FormatError, shown
from sparse8.torch.huggingface.pooling import Pooling
from sparse8.torch.huggingface.repository import Repository

_ACTIVATIONS = {
    each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
#: Early releases named the Transformer module's settings for its architecture.
_OLDER_SETTINGS = {"roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}
_TOKENIZER_OPTIONS = {"model_max_length", "padding_side", "truncation_side", "do_lower_case"}
_MODEL_OPTIONS = "model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs"
_POOLED = "sentence_embedding"


@dataclass
class SentenceTransformersConfig:
    """As it is by default, it stands for a model that only transformers has saved."""

    pooling: Pooling | None = None
    #: What follows the pooling.
    head: nn.Sequential = field(default_factory=nn.Sequential)
    is_cross_encoder: bool = False
    #: The scores that the head ends in, if it is a cross-encoder's.
    score_count: int | None = None
    #: The path of a cross-encoder's activation class.
    activation: str | None = None
    max_tokens: int | None = None
    lowercases: bool = False
    tokenizer_options: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None


def read_pipeline(repository: Repository, model_type: str) -> SentenceTransformersConfig:
    modules = repository.json("modules.json")
    if not modules:
        return SentenceTransformersConfig()
    if _kind(modules[0]) != "Transformer" or modules[0]["path"]:
        raise _unsupported(modules[0])
    pipeline = SentenceTransformersConfig()
    _read_encoder_settings(pipeline, repository, model_type)
    for module in modules[1:]:
        _add_module(pipeline, module, repository)

    settings = repository.json("config_sentence_transformers.json") or {}
    pipeline.is_cross_encoder = settings.get("model_type") == "CrossEncoder"
    pipeline.activation = settings.get("activation_fn")
    pipeline.prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    pipeline.default_prompt_name = settings.get("default_prompt_name")
    if settings.get("truncate_dim") and not pipeline.is_cross_encoder:
        pipeline.head.append(_Truncate(int(settings["truncate_dim"])))
    return pipeline


def _read_encoder_settings(
    pipeline: SentenceTransformersConfig, repository: Repository, model_type: str
) -> None:
    settings = repository.json("sentence_bert_config.json")
    if not settings and model_type in _OLDER_SETTINGS:
        settings = repository.json(f"sentence_{model_type}_config.json")
    settings = settings or {}
    options = settings.get("tokenizer_args") or settings.get("processor_kwargs") or {}
    unknown = sorted(options.keys() - _TOKENIZER_OPTIONS - {"trust_remote_code"})
    for group in _MODEL_OPTIONS:
        unknown += sorted((settings.get(group) or {}).keys() - {"trust_remote_code"})
    if unknown:
        raise FormatError(f"the Transformer module's option {shown(unknown[0])} is not supported")
    modalities = settings.get("modality_config") or {}
    if "message" in modalities:
        raise FormatError("a model that puts its texts in a chat template is not supported")
    output = modalities.get("text", {}).get("method_output_name", "logits")
    if output not in ("last_hidden_state", "logits"):
        raise FormatError(f"a Transformer module that gives {shown(output)} is not supported")
    pipeline.tokenizer_options = {key: options[key] for key in options.keys() & _TOKENIZER_OPTIONS}
    pipeline.max_tokens = options.get("model_max_length") or settings.get("max_seq_length")
    pipeline.lowercases = bool(settings.get("do_lower_case"))


def _kind(module: Mapping[str, str]) -> str | None:
    package, _, rest = module["type"].partition(".")
    return rest.rpartition(".")[2] if package == "sentence_transformers" else None


def _unsupported(module: Mapping[str, str]) -> FormatError:
    return FormatError(
        f"the module {shown(module['type'])} is not supported; modules.json must list a "
        "Transformer, then a Pooling with its config.json, then any of Dense, LayerNorm, Dropout "
        "and Normalize"
    )


def _add_module(
    pipeline: SentenceTransformersConfig, module: Mapping[str, str], repository: Repository
) -> None:
    kind, folder = _kind(module), module["path"]
    if (kind == "Pooling") != (pipeline.pooling is None):
        raise _unsupported(module)
    if kind == "Normalize":
        pipeline.head.append(_Normalize())
    elif kind in ("Pooling", "Dense", "LayerNorm"):
        settings = repository.json(f"{folder}/config.json")
        if not settings or settings.get("module_input_name", _POOLED) != _POOLED:
            raise _unsupported(module)
        if kind == "Pooling":
            pipeline.pooling = Pooling(settings)
            return
        writes = settings.get("module_output_name") or _POOLED
        if pipeline.score_count or writes not in (_POOLED, "scores"):
            raise _unsupported(module)
        weights = repository.weights(folder)
        layer = _Dense(settings, weights) if kind == "Dense" else _LayerNorm(settings)
        layer.load_state_dict(weights)
        pipeline.head.append(layer)
        pipeline.score_count = settings["out_features"] if writes == "scores" else None
    elif kind != "Dropout":
        raise _unsupported(module)


class _Dense(nn.Module):
    def __init__(self, settings: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
        if activation not in _ACTIVATIONS:
            raise FormatError(
                f"a Dense module ends in {shown(activation)}; it must end in one of "
                f"{', '.join(_ACTIVATIONS)}"
            )
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias="linear.bias" in weights)
        self.activation = _ACTIVATIONS[activation]()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _LayerNorm(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=1)


class _Truncate(nn.Module):
    """`truncate_dim`. It comes last, and sentence-transformers does not normalize again."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.width]
