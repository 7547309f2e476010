"""`sparse8 inspect` and `sparse8 convert`."""

from pathlib import Path
from typing import Annotated

import typer

from sparse8_cli.terminal import AsJson, counted, print_json
from sparse8_cli.timing_flags import Shapes, Sizes, Threads, shapes_of, sizes_of

Layers = Annotated[
    list[str] | None,
    typer.Option(
        "--layer",
        metavar="NAME",
        help="NAME or NAME:relu. Repeat to order several.",
    ),
]


def inspect(
    file: Annotated[Path, typer.Argument(help="A model's file, or a float checkpoint or folder.")],
    image: Annotated[
        Path | None, typer.Argument(help="With --plot: draw to this .png, .svg or .pdf instead.")
    ] = None,
    layer: Layers = None,
    plot: Annotated[bool, typer.Option("--plot", help="Draw where the blocks are.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each step of a call on random inputs.")
    ] = False,
    shape: Shapes = None,
    dim: Sizes = None,
    threads: Threads = 1,
    as_json: AsJson = False,
) -> None:
    """List a file's layers, and say why a network's other matrix products are not layers."""
    from sparse8_cli import block_maps, images, inspection, listing, paths

    if image and not plot:
        raise typer.BadParameter("inspect reads one file; a second names the image of --plot")
    if plot and as_json and not image:
        raise typer.BadParameter("with --json, --plot needs an image to draw to")
    if (shape or dim or threads > 1) and not profile:
        raise typer.BadParameter("--shape, --dim and --threads are for --profile")
    shapes, sizes = shapes_of(shape), sizes_of(dim)
    if image:
        images.check(image)
        paths.check_output(image, file)
    found = inspection.examine(file, layer)
    if plot and not found.states:
        raise typer.TyperException("--plot draws int8 layers, and these weights are floats")
    if profile:
        from sparse8_cli import profiling

        timed = profiling.measure(file, layer, layer or list(found.states), shapes, sizes, threads)
        found.report["profile"] = timed
    if image:
        block_maps.save_maps(found.states, image)
    if as_json:
        return print_json(found.report)
    listing.print_listing(found.report)
    if plot and not image:
        block_maps.print_maps(found.states)
    if profile:
        profiling.print_profile(timed)


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help="Any file that inspect reads.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Such as a .safetensors or .onnx.")],
    layer: Layers = None,
) -> None:
    """Write a file's model in the format that OUT's extension names."""
    from sparse8 import formats
    from sparse8_cli.paths import check_output

    check_output(target, source)
    target_format = formats.format_of(target)
    model = formats.read_file(source, layer)
    data = formats.write(model, target_format)
    formats.write_atomically(target, data)
    if model.kind == "chain":
        written = counted(len(model.named_layers), "layer")
    else:
        written = f"a network of {counted(len(model.named_layers), 'layer')}"
    typer.echo(f"Wrote {written} to {str(target)!r} ({len(data):,} bytes)")
