"""`sparse8 compress`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sparse8_cli.data_flags import Decimal, Header, SkipColumns, csv_options
from sparse8_cli.terminal import AsJson, print_json


def compress(
    checkpoint: Annotated[
        Path, Argument(help="Weights: .safetensors, .npy, .npz, a PyTorch file or a folder.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The .safetensors, .json or .qcir file to write.")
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
    block: Annotated[str, Option(metavar="HxW", help="The block's height and width.")] = "1x4",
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
    plot: Annotated[bool, Option("--plot", help="Draw error and speed against sparsity.")] = False,
    as_json: AsJson = False,
) -> None:
    """Prune and quantize float layers; report error, size and speed."""
    if sparsity and max_error is not None:
        raise BadParameter("--sparsity and --max-error each set the sparsity; give only one")
    if image and not plot:
        raise BadParameter("compress reads one checkpoint; a second file is the image of --plot")
    if not (sizes := re.fullmatch(r"(\d{1,9})[x,](\d{1,9})", block)):
        raise BadParameter(f"--block is {block!r}; it must be a height and a width, such as 1x4")

    from sparse8 import formats
    from sparse8.errors import ParameterError
    from sparse8.pruning import Study, find_layers
    from sparse8.spec import values
    from sparse8_cli import curves, images, paths, report

    values.choice(
        formats.format_of(output), "the output's format", formats.WRITABLE, ParameterError
    )
    inputs = *formats.checkpoint_files(checkpoint), calibration, bias
    paths.check_output(output, *inputs)
    if image:
        paths.check_output(image, *inputs)
        images.check(image)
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
    csv = csv_options(header, decimal, skip_column)
    samples = formats.read_data(calibration, layers[0].in_features, csv) if calibration else None

    with report.progress() as show:
        study = Study(layers, (int(sizes[1]), int(sizes[2])), samples, static, show)
        trial = study.choose(sparsity or [], max_error)
        formats.write_file(trial.states, output)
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
