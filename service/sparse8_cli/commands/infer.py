"""`sparse8 infer`. Its flags for the call are made from the library's table of parameters."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from sparse8.spec import PARAMETERS
from sparse8_cli.options.data import (
    ArrayName,
    DataOptions,
    Decimal,
    Header,
    Index,
    SkipColumns,
    TextColumns,
)
from sparse8_cli.options.generated import add_flags
from sparse8_cli.options.layers import Layers
from sparse8_cli.options.server import ApiKey, Url, Version
from sparse8_cli.terminal import AsJson


def infer(
    model: Annotated[str, Argument(help="A model's file, or its name on the server.")],
    input: Annotated[
        Path | None, Argument(help="A .npy or a CSV, or a .npz with an array for each input.")
    ] = None,
    text: Annotated[
        Path | None,
        Option(help="For a text model, instead of INPUT: texts as lines, CSV or JSON Lines."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write a .npy, .npz or .csv, instead of printing."),
    ] = None,
    output_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Compute only this output of a network. May be repeated."),
    ] = None,
    text_column: TextColumns = None,
    query: Annotated[
        str | None, Option(help="For a reranker: score each text against this, not pairs.")
    ] = None,
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="For an embedder: the prompt to use.")
    ] = None,
    dimensions: Annotated[
        int | None, Option(help="For an embedder: cut each vector to this, and normalize it.")
    ] = None,
    raw_scores: Annotated[
        bool | None, Option("--raw-scores", help="For a classifier or reranker: give logits.")
    ] = None,
    truncate: Annotated[
        bool | None, Option(help="Whether a long text is cut, as by default, or is an error.")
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
    """Run a local or served model on a data file, or on a file of texts."""
    from sparse8_cli.data import check_output, write_outputs
    from sparse8_cli.models import call_arguments, targets
    from sparse8_cli.terminal import predictions

    flags = parameters | {"outputs": output_name, "input_datatype": input_datatype}
    given = _given(flags)
    options = DataOptions(header, decimal, skip_column, index, array)
    text_options = _given(
        {
            "query": query,
            "prompt_name": prompt_name,
            "dimensions": dimensions,
            "raw_scores": raw_scores,
            "truncate": truncate,
        }
    )
    if (input is None) == (text is None):
        raise BadParameter("give either a data file as INPUT, or a file of texts with --text")
    if text and (given or options != DataOptions()):
        raise BadParameter("the options for numeric data have no effect with --text")
    if input and (text_options or text_column):
        raise BadParameter("the options for texts need --text, instead of INPUT")
    with targets.find(model, layer, version, url, api_key) as target:
        if output:
            is_local = isinstance(target, targets.LocalModel)
            check_output(output, input, text, Path(model) if is_local else None)
        if text:
            from sparse8_cli.commands.infer_text import infer_text

            return infer_text(target, model, text, text_column, text_options, output, as_json)
        assert input
        is_network = target.features is None
        arguments = call_arguments.for_network if is_network else call_arguments.for_chain
        prediction = target.run(*arguments(input, target, options, given))
    if output:
        write_outputs(prediction.outputs, output, target.labels, is_batch=is_network)
    show = predictions.print_as_json if as_json else predictions.print_as_text
    show(model, prediction, output, is_network, target.labels)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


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
