"""`sparse8 inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option, TyperException

from sparse8_cli.options.layers import Layers
from sparse8_cli.options.server import ApiKey, Url, Version, connect
from sparse8_cli.options.timing import Shapes, Sizes, Threads, shapes_of, sizes_of
from sparse8_cli.terminal import AsJson, print_json, say


def inspect(
    context: Context,
    model: Annotated[
        str,
        Argument(help="A model's file, a float checkpoint or, with --url, a served model's name."),
    ],
    image: Annotated[
        Path | None, Argument(help="With --plot: draw to this .png, .svg or .pdf instead.")
    ] = None,
    layer: Layers = None,
    plot: Annotated[bool, Option("--plot", help="Draw each layer's sparsity pattern.")] = False,
    profile: Annotated[
        bool, Option("--profile", help="Time each step of a call on random inputs.")
    ] = False,
    shape: Shapes = None,
    dim: Sizes = None,
    threads: Threads = 1,
    version: Version = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's layers, inputs, outputs and model card."""
    from sparse8_cli.data import check_output
    from sparse8_cli.models import inspection
    from sparse8_cli.terminal import block_maps, figure_files, model_summary

    if image and not plot:
        raise BadParameter("inspect reads one model; a second file is the image of --plot")
    if plot and as_json and not image:
        raise BadParameter("with --json, --plot needs an image to draw to")
    if (shape or dim or threads > 1) and not profile:
        raise BadParameter("--shape, --dim and --threads are for --profile")
    if _is_served(context, model, url, version):
        if layer or plot or profile:
            raise BadParameter("--layer, --plot and --profile need a file; use `sparse8 download`")
        return _inspect_served(model, version, url, api_key, as_json)

    file, shapes, sizes = Path(model), shapes_of(shape), sizes_of(dim)
    if image:
        figure_files.check(image)
        check_output(image, file)
    found = inspection.examine(file, layer)
    if plot and not found.states:
        raise TyperException("--plot draws int8 layers, and these weights are floats")
    if profile:
        from sparse8_cli.models import profiling

        timed = profiling.measure(file, layer, layer or list(found.states), shapes, sizes, threads)
        found.report["profile"] = timed
    if image:
        block_maps.save_maps(found.states, image)
    if as_json:
        return print_json(found.report)
    model_summary.print_file(found.report)
    if plot and not image:
        block_maps.print_maps(found.states)
    if profile:
        profiling.print_profile(timed)


def _is_served(context: Context, model: str, url: str | None, version: int | None) -> bool:
    """SPARSE8_URL alone does not hide a file of the same name."""
    path, source = Path(model), context.get_parameter_source("url")
    if version is not None:
        return True
    is_typed = source is not None and source.name == "COMMANDLINE"
    return path.name == model and url is not None and (is_typed or not path.exists())


def _inspect_served(
    name: str, version: int | None, url: str | None, api_key: str | None, as_json: bool
) -> None:
    from sparse8_cli.terminal import model_summary

    with connect(url, api_key) as client:
        metadata = client.metadata(name, version=version)
    if as_json:
        return print_json(metadata)
    say(f"{name}, version {metadata['version']} (stored: {', '.join(metadata['versions'])})")
    model_summary.print_served(metadata)
    model_summary.print_metadata(metadata)
