"""What `sparse8 infer` prints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from sparse8.spec import Array
from sparse8_cli.models.targets import Prediction
from sparse8_cli.terminal import print_json, say


def print_as_json(
    model: str, prediction: Prediction, file: Path | None, named: bool, labels: Sequence[str]
) -> None:
    def described(y: Array) -> dict[str, Any]:
        return {"dtype": y.dtype.name, "shape": y.shape} | ({} if file else {"data": y.tolist()})

    result: dict[str, Any] = {"name": model, "version": prediction.version}
    if named:
        result["outputs"] = {name: described(y) for name, y in prediction.outputs.items()}
    else:
        result |= described(*prediction.outputs.values())
    if prediction.qparams:
        result["scale"], result["zero_point"] = prediction.qparams
    if labels:
        result["labels"] = list(labels)
    print_json(result | ({"file": str(file)} if file else {}))


def print_as_text(
    model: str, prediction: Prediction, file: Path | None, named: bool, labels: Sequence[str]
) -> None:
    source = f"from {model}" + (f" version {prediction.version}" if prediction.version else "")
    if prediction.qparams:
        source += ", scale {}, zero_point {}".format(*prediction.qparams)
    headings = [
        (f"{name} " if named else "") + f"{y.dtype} {list(y.shape)}"
        for name, y in prediction.outputs.items()
    ]
    if file:
        return say(f"Wrote {file}: {', '.join(headings)} {source}")
    for heading, y in zip(headings, prediction.outputs.values(), strict=True):
        say(f"{heading} {source}")
        if y.shape[-1:] == (len(labels),):
            say(f"classes: {', '.join(labels)}")
        typer.echo(y)
