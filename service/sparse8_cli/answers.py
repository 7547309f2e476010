"""What `sparse8 infer` prints."""

from pathlib import Path
from typing import Any

import typer

from sparse8.spec import Array
from sparse8_cli.targets import Answer
from sparse8_cli.terminal import print_json, say


def print_as_json(model: str, answer: Answer, file: Path | None, named: bool) -> None:
    def described(y: Array) -> dict[str, Any]:
        return {"dtype": y.dtype.name, "shape": y.shape} | ({} if file else {"data": y.tolist()})

    result: dict[str, Any] = {"name": model, "version": answer.version}
    if named:
        result["outputs"] = {name: described(y) for name, y in answer.outputs.items()}
    else:
        result |= described(*answer.outputs.values())
    if answer.pair:
        result["scale"], result["zero_point"] = answer.pair
    print_json(result | ({"file": str(file)} if file else {}))


def print_as_text(model: str, answer: Answer, file: Path | None, named: bool) -> None:
    source = f"from {model}" + (f" version {answer.version}" if answer.version else "")
    if answer.pair:
        source += ", scale {}, zero_point {}".format(*answer.pair)
    headings = [
        (f"{name} " if named else "") + f"{y.dtype} {list(y.shape)}"
        for name, y in answer.outputs.items()
    ]
    if file:
        return say(f"Wrote {file}: {', '.join(headings)} {source}")
    for heading, y in zip(headings, answer.outputs.values(), strict=True):
        say(f"{heading} {source}")
        typer.echo(y)
