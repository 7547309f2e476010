"""`sparse8 compare`."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, BadParameter

from sparse8_cli.options import data, server, sources
from sparse8_cli.terminal import AsJson, counted, print_json, say

_MODEL = "A hub id, a float model's file or folder, a compressed file, or a served NAME[:VERSION]."


def compare(
    reference: Annotated[str, Argument(metavar="A", help=f"The reference. {_MODEL}")],
    other: Annotated[str, Argument(metavar="B", help="The model to judge, in any of those forms.")],
    text: sources.Text = None,
    text_column: data.TextColumns = None,
    calibration: sources.Calibration = None,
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
    url: server.Url = None,
    api_key: server.ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Measure how far two models agree on your samples."""
    if not (text or calibration):
        raise BadParameter("compare needs samples: give --text or --calibration")

    from sparse8_cli.compression.progress import stages

    with stages("Reading the models and the samples") as progress:
        from sparse8 import compression
        from sparse8_cli.compression.compared_models import Opener
        from sparse8_cli.compression.sources import SampleFiles, takes_pairs

        csv = data.DataOptions(header, decimal, skip_column, index, array)
        files = SampleFiles(text, text_column, calibration, csv)
        checkpoint = sources.CheckpointOptions(
            layer, activation, transposed, bias, ignore, norm_eps
        )
        hub = sources.HubOptions(revision, max_tokens, prompt)
        first, second = Opener(hub, checkpoint, url, api_key, progress).open_both(reference, other)
        if text:
            texts = files.texts(takes_pairs((first if first.tokenize else second).metadata))
            samples = texts, texts
        else:
            # A model that records no column names is taken to have the other's.
            named = first.metadata if first.metadata.columns else second.metadata
            one, two = (
                x if x.metadata.columns else replace(x, metadata=named) for x in (first, second)
            )
            samples = files.arrays(one)[0], files.arrays(two)[0]
        found = compression.compare(first, second, samples, task, progress)
    if as_json:
        return print_json(found)
    say(f"Agreement of {other} with {reference}: {found['summary']}.")
    say(f"Measured on {counted(found['samples'], 'sample')}. Relative error: {found['error']:.3g}.")
