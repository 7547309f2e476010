"""The flags that say how to read a float model, and where its samples are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

Text = Annotated[
    Path | None, Option(help="Sample texts for a Hugging Face model: lines, CSV or JSON.")
]
Calibration = Annotated[Path | None, Option(help="Sample inputs: a .npy, a .npz or a CSV.")]
Task = Annotated[
    Literal["classify", "multi-label", "tag", "embed", "other"] | None,
    Option(help="What the model does, if its file doesn't say. It sets the measure of agreement."),
]

Revision = Annotated[str | None, Option(help="The branch, tag or commit of a hub model.")]
MaxTokens = Annotated[
    int | None, Option(metavar="N", help="Cut texts to this length. By default, the model's own.")
]
Prompts = Annotated[
    list[str] | None,
    Option(metavar="NAME=TEXT", help="Add a prompt that the repository doesn't record."),
]

PickedLayers = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A checkpoint's layer: its name, the end of that, or NAME:relu. Repeat for a chain.",
    ),
]
Activations = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="none, relu or gelu: between a chain's layers, or after a lone one. Or one for each.",
    ),
]
Bias = Annotated[Path | None, Option(help="A .npy bias for a lone layer, in place of the file's.")]
Transposed = Annotated[
    bool | None, Option(help="Whether a checkpoint's weights are stored as (in, out).")
]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Leave out this module or tensor of a checkpoint."),
]
NormEps = Annotated[
    float | None, Option(help="The eps of batch norms, where the checkpoint doesn't record it.")
]


@dataclass(frozen=True)
class HubOptions:
    revision: str | None
    max_tokens: int | None
    prompt: Sequence[str] | None


@dataclass(frozen=True)
class CheckpointOptions:
    layer: Sequence[str] | None
    activation: Sequence[str] | None
    transposed: bool | None
    bias: Path | None
    ignore: Sequence[str] | None
    norm_eps: float | None


def given(options: HubOptions | CheckpointOptions) -> list[str]:
    """The flags among them that the user gave."""
    names = (name for name, value in vars(options).items() if value not in (None, [], ()))
    return [f"--{name.replace('_', '-')}" for name in names]
