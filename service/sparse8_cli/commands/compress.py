"""`sparse8 compress`."""

import re
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from sparse8_cli.options import data, sources
from sparse8_cli.terminal import AsJson, print_json, say

_SUGGESTED_AGREEMENT = 0.97


def compress(
    context: Context,
    source: Annotated[
        Path,
        Argument(
            metavar="MODEL",
            help="A Hugging Face hub id or folder, or an .onnx file. Or a checkpoint of weights: "
            ".safetensors, .npy, .npz, a PyTorch file or a folder.",
        ),
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", help="The .safetensors, .onnx, .json or .qcir file to write."),
    ],
    image: Annotated[
        Path | None, Argument(help="With --plot: draw to this .png, .svg or .pdf instead.")
    ] = None,
    text: sources.Text = None,
    text_column: data.TextColumns = None,
    calibration: sources.Calibration = None,
    min_agreement: Annotated[
        float | None,
        Option(help="Prune as far as this agreement with the float model allows, such as 0.97."),
    ] = None,
    sparsity: Annotated[
        list[float] | None,
        Option(help="Prune this share of the weights. Give it once, or once for each layer."),
    ] = None,
    max_error: Annotated[
        float | None, Option(help="Prune as far as this relative error in the outputs allows.")
    ] = None,
    recover: Annotated[
        float,
        Option(metavar="MINUTES", help="After pruning, train this long to win accuracy back."),
    ] = 0,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave these layers dense, such as 'layer.0' or '*.query'."),
    ] = None,
    block: Annotated[
        str | None,
        Option(
            metavar="HxW",
            help="The block's height and width. By default 1x4, or for a whole model the best.",
        ),
    ] = None,
    static: Annotated[
        bool,
        Option("--static", help="Store fixed quantization parameters, from the samples' range."),
    ] = False,
    target: Annotated[
        str | None,
        Option(
            metavar="CPU_PATH",
            help="Prune for the CPUs that will serve it, such as avx2 or avx512vnni.",
        ),
    ] = None,
    no_cascade: Annotated[
        bool,
        Option("--no-cascade", help="Never send a classifier's close calls to the unpruned model."),
    ] = False,
    task: sources.Task = None,
    revision: sources.Revision = None,
    max_tokens: sources.MaxTokens = None,
    prompt: sources.Prompts = None,
    layer: sources.PickedLayers = None,
    activation: sources.Activations = None,
    bias: sources.Bias = None,
    transposed: sources.Transposed = None,
    ignore: sources.Ignore = None,
    norm_eps: sources.NormEps = None,
    header: data.Header = None,
    decimal: data.Decimal = None,
    skip_column: data.SkipColumns = None,
    index: data.Index = None,
    array: data.ArrayName = None,
    plot: Annotated[
        bool, Option("--plot", help="Also prune at six sparsities; draw agreement against speed.")
    ] = False,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Also list every layer.")] = False,
    as_json: AsJson = False,
) -> None:
    """Quantize a model to int8 and, if asked, prune it. Report its agreement, size and speed."""
    if sparsity and max_error is not None:
        raise BadParameter("--sparsity and --max-error each set the sparsity; give only one")
    if image and not plot:
        raise BadParameter("compress reads one model; a second file is the image of --plot")
    shape = None if block is None else _block_shape(block)

    from sparse8_cli.compression.progress import stages

    with _sigterm_as_ctrl_c(), stages("Reading the model and the samples") as progress:
        from sparse8.compression import Options
        from sparse8_cli.compression import plot as plots
        from sparse8_cli.compression import report
        from sparse8_cli.compression.job import Job
        from sparse8_cli.compression.sources import SampleFiles

        csv = data.DataOptions(header, decimal, skip_column, index, array)
        targets = sparsity, max_error, min_agreement
        options = Options.parse(
            *targets, recover, shape, static, exclude or (), task, target, no_cascade
        )
        found = Job(
            source,
            sources.HubOptions(revision, max_tokens, prompt),
            sources.CheckpointOptions(layer, activation, transposed, bias, ignore, norm_eps),
            SampleFiles(text, text_column, calibration, csv),
            options,
            output,
            plot,
            image,
        ).run(progress)
    if as_json:
        return print_json(found)
    report.print_verdict(found)
    if verbose:
        report.print_details(found)
    if plot and not image:
        plots.print_bars(found)
    if not options.sparsity and not options.searches:
        needed = {"random": " --calibration SAMPLES", "stand-in": " --text TEXTS"}
        more = f"{needed.get(found['judged_on'], '')} --min-agreement {_SUGGESTED_AGREEMENT}"
        say(f"To prune it too: {_command_line(context)}{more}")


def _block_shape(block: str) -> tuple[int, int]:
    if not (sizes := re.fullmatch(r"(\d{1,9})[x,](\d{1,9})", block)):
        raise BadParameter(f"--block is {block!r}; it must be a height and a width, such as 1x4")
    return int(sizes[1]), int(sizes[2])


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """So that a job that is told to stop during recovery still writes its best state."""
    if threading.current_thread() is not threading.main_thread():  # only it may set a handler
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _command_line(context: Context) -> str:
    """The command as it was given."""
    words = ["sparse8", "compress", str(context.params["source"])]
    for parameter in context.command.params:
        value = context.params[str(parameter.name)]
        if parameter.name in ("source", "image", "plot") or value in (parameter.default, ()):
            continue
        flag = min(parameter.opts, key=len)
        if isinstance(value, bool):
            words.append(flag if value else parameter.secondary_opts[0])
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            words += flag, str(each)
    return shlex.join(words)
