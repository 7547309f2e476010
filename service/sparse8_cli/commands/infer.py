"""`sparse8 infer`. Its flags for the call are made from the library's table of parameters."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from sparse8.spec import PARAMETERS
from sparse8_cli.options.data import ArrayName, DataOptions, Decimal, Header, Index, SkipColumns
from sparse8_cli.options.generated import add_flags
from sparse8_cli.options.layers import Layers
from sparse8_cli.options.server import ApiKey, Url, Version
from sparse8_cli.terminal import AsJson


def infer(
    model: Annotated[str, Argument(help="A model's file, or its name on the server.")],
    input: Annotated[
        Path, Argument(help="A .npy or a CSV, or a .npz with an array for each input.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write a .npy, .npz or .csv, instead of printing."),
    ] = None,
    output_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Compute only this output of a network. May be repeated."),
    ] = None,
    header: Header = None,
    decimal: Decimal = None,
    skip_column: SkipColumns = None,
    index: Index = None,
    array: ArrayName = None,
    input_datatype: Annotated[
        Literal["UINT8", "INT8", "FP32"] | None,
        Option(case_sensitive=False, help="Whether whole numbers are quantized or real values."),
    ] = None,
    layer: Layers = None,
    version: Version = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
    **parameters: Any,
) -> None:
    """Run a local or served model on a data file."""
    from sparse8_cli.data import check_output, write_outputs
    from sparse8_cli.models import call_arguments, targets
    from sparse8_cli.terminal import predictions

    flags = parameters | {"outputs": output_name, "input_datatype": input_datatype}
    given = {name: value for name, value in flags.items() if value is not None}
    options = DataOptions(header, decimal, skip_column, index, array)
    with targets.find(model, layer, version, url, api_key) as target:
        if output:
            is_local = isinstance(target, targets.LocalModel)
            check_output(output, input, Path(model) if is_local else None)
        is_network = target.features is None
        arguments = call_arguments.for_network if is_network else call_arguments.for_chain
        prediction = target.run(*arguments(input, target, options, given))
    if output:
        write_outputs(prediction.outputs, output, target.labels, is_batch=is_network)
    show = predictions.print_as_json if as_json else predictions.print_as_text
    show(model, prediction, output, is_network, target.labels)


def _flag(name: str) -> Any:
    parameter = PARAMETERS[name]
    kind: Any = Literal[parameter.choices] if parameter.choices else parameter.kind
    option = Option(
        "--" + name.replace("_", "-"),
        help=parameter.summary,
        case_sensitive=not "".join(parameter.choices).isupper(),  # fp32 will do for FP32
    )
    return Annotated[kind | None, option]


add_flags(infer, {name: _flag(name) for name in PARAMETERS})
