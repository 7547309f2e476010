"""`sparse8 convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from sparse8_cli.options.layers import Layers
from sparse8_cli.terminal import counted, say, size


def convert(
    source: Annotated[Path, Argument(metavar="IN", help="A quantized model's file.")],
    target: Annotated[
        Path, Argument(metavar="OUT", help="The .safetensors, .onnx, .json or .qcir to write.")
    ],
    layer: Layers = None,
) -> None:
    """Convert a model to the file format of OUT's extension."""
    from sparse8 import formats
    from sparse8_cli.data import check_output

    check_output(target, source)
    formats.format_of(target)  # an unknown extension need not wait for the read
    model = formats.read_file(source, layer)
    formats.write_file(model, target)
    layers = counted(len(model.named_layers), "layer")
    written = layers if model.kind == "chain" else f"a network of {layers}"
    say(f"Wrote {written} to {str(target)!r} ({size(target.stat().st_size)})")
