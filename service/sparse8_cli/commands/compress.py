"""`sparse8 compress`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from sparse8_cli.options.data import ArrayName, DataOptions, Decimal, Header, Index, SkipColumns
from sparse8_cli.terminal import AsJson, print_json


def compress(
    checkpoint: Annotated[
        Path,
        Argument(
            metavar="MODEL",
            help="A whole model: .onnx, or a Hugging Face folder or hub id. "
            "Or weights: .safetensors, .npy, .npz, a PyTorch file or a folder.",
        ),
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", help="The .safetensors, .onnx, .json or .qcir file to write."),
    ],
    image: Annotated[
        Path | None, Argument(help="With --plot: draw to this .png, .svg or .pdf instead.")
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="NAME, its end, or NAME:relu. Repeat to make a chain."),
    ] = None,
    activation: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Such as relu: between a chain's layers, or after a lone one. Or one for each.",
        ),
    ] = None,
    sparsity: Annotated[
        list[float] | None,
        Option(
            help="The share of blocks to remove; once, or once for each layer. "
            "By default 0.8, unless already pruned."
        ),
    ] = None,
    max_error: Annotated[
        float | None, Option(help="Find the highest sparsity within this relative error.")
    ] = None,
    block: Annotated[
        str | None,
        Option(
            metavar="HxW",
            help="The block's height and width. By default 1x4, or for a whole model the best.",
        ),
    ] = None,
    text: Annotated[
        Path | None, Option(help="Sample texts for a Hugging Face model, one a line.")
    ] = None,
    recover: Annotated[
        float,
        Option(metavar="MINUTES", help="Train a whole model this long, to win accuracy back."),
    ] = 0,
    calibration: Annotated[
        Path | None, Option(help="Sample inputs (.npy, .npz, CSV), for far less error.")
    ] = None,
    static: Annotated[
        bool, Option("--static", help="Also store input and output pairs, from the samples.")
    ] = False,
    bias: Annotated[Path | None, Option(help="A .npy bias, in place of the file's.")] = None,
    transposed: Annotated[
        bool | None,
        Option(help="Whether weights are stored (in, out). By default, the biases tell."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A module or tensor that has no effect on the chain."),
    ] = None,
    norm_eps: Annotated[
        float | None, Option(help="The eps of batch norms, where the file doesn't record it.")
    ] = None,
    header: Header = None,
    decimal: Decimal = None,
    skip_column: SkipColumns = None,
    index: Index = None,
    array: ArrayName = None,
    plot: Annotated[bool, Option("--plot", help="Draw error and speed against sparsity.")] = False,
    as_json: AsJson = False,
) -> None:
    """Prune and quantize a model or some of its layers; report error, size and speed."""
    if sparsity and max_error is not None:
        raise BadParameter("--sparsity and --max-error each set the sparsity; give only one")
    if image and not plot:
        raise BadParameter("compress reads one checkpoint; a second file is the image of --plot")
    if not (sizes := re.fullmatch(r"(\d{1,9})[x,](\d{1,9})", "1x4" if block is None else block)):
        raise BadParameter(f"--block is {block!r}; it must be a height and a width, such as 1x4")
    shape, is_onnx = (int(sizes[1]), int(sizes[2])), checkpoint.suffix.lower() == ".onnx"
    is_whole = is_onnx or bool(text) or (not layer and _is_hugging_face(checkpoint))
    if is_whole:
        for_layers = {"layer": layer, "activation": activation, "static": static, "bias": bias}
        for_layers |= {
            "transposed": transposed is not None,
            "ignore": ignore,
            "norm-eps": bool(norm_eps),
        }
        _check_whole_flags(for_layers, sparsity, text, calibration, is_onnx)
    elif recover:
        raise BadParameter("--recover needs a whole model: an .onnx file, or one with --text")

    from sparse8 import formats
    from sparse8.compression import Study, find_layers
    from sparse8.errors import ParameterError
    from sparse8.spec import ChainState, values
    from sparse8_cli import curves, report
    from sparse8_cli.data import check_output, read_array
    from sparse8_cli.terminal import images

    values.choice(
        formats.format_of(output), "the output's format", formats.WRITABLE, ParameterError
    )
    is_local = not is_whole or checkpoint.is_dir()
    model_files = formats.checkpoint_files(checkpoint) if is_local else [checkpoint] * is_onnx
    inputs = *model_files, calibration, bias, text
    check_output(output, *inputs)
    if image:
        check_output(image, *inputs)
        images.check(image)
    csv = DataOptions(header, decimal, skip_column, index, array)
    if is_whole:
        from sparse8.compression.whole import Request
        from sparse8_cli import whole_model

        needs_chain = not formats.FORMATS[formats.format_of(output)].holds_networks
        share = sparsity[0] if sparsity else None
        request = Request(share, max_error, recover, shape if block else None, needs_chain, plot)
        source = whole_model.Source(checkpoint, is_onnx, text, calibration, csv)
        return whole_model.compress(source, request, output, image, as_json)

    own_bias = formats.read_array(bias) if bias else None
    layers = find_layers(
        formats.read_checkpoint(checkpoint),
        layer or [],
        activation or [],
        transposed,
        own_bias,
        ignore or [],
        norm_eps,
    )
    samples = read_array(calibration, layers[0].in_features, csv)[0] if calibration else None

    with report.progress() as show:
        study = Study(layers, shape, samples, static, show)
        trial = study.choose(sparsity or [], max_error)
        formats.write_file(ChainState(trial.states), output)
        findings = report.describe(study, trial, output)
        if plot:
            findings["sweep"] = curves.sweep(study)
    if image:
        curves.save(findings["sweep"], image)
    if as_json:
        return print_json(findings)
    report.print_report(findings)
    if plot and not image:
        curves.print_bars(findings["sweep"])


def _is_hugging_face(path: Path) -> bool:
    """A folder with a model's settings, or what looks like a hub id and like no local path."""
    if path.is_dir():
        settings = path / "config.json"
        return settings.is_file() and b'"model_type"' in settings.read_bytes()
    has_extension = path.suffix[1:].isalpha()
    return len(path.parts) == 2 and not has_extension and not path.parent.exists()


def _check_whole_flags(
    for_layers: dict[str, Any],
    sparsity: list[float] | None,
    text: Path | None,
    calibration: Path | None,
    is_onnx: bool,
) -> None:
    if given := [name for name, value in for_layers.items() if value]:
        raise BadParameter(f"--{given[0]} is for single layers of a checkpoint, not a whole model")
    if sparsity and len(sparsity) > 1:
        raise BadParameter("a whole model takes one --sparsity, which is spread over its layers")
    if text and is_onnx:
        raise BadParameter("an .onnx file has no tokenizer for --text; give --calibration")
    if text and calibration:
        raise BadParameter("--text and --calibration each give the samples; give only one")
