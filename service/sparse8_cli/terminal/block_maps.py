"""`sparse8 inspect --plot`: a map of each layer's blocks."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from sparse8.spec import LayerState, density
from sparse8_cli.terminal import figure_files, printable

_SHADES = np.array(list(" ░▒▓█"))


def print_maps(layers: Mapping[str, LayerState]) -> None:
    console = Console()
    shades = _SHADES if console.encoding.startswith("utf") else np.array(list(" .:+#"))
    for name, state in layers.items():
        # Rounding up keeps a blank for cells with no block at all.
        levels = np.ceil(density(state, (24, max(1, min(console.width - 2, 96)))) * 4).astype(int)
        console.print(Text(f"\n{printable(name)}", "bold"), soft_wrap=True)
        console.print(Panel.fit(Text("\n".join(map("".join, shades[levels]))), padding=0))
    console.print(
        Text(f"Outputs run down, inputs across. {''.join(shades[1:])}: few blocks to all.")
    )


def save_maps(layers: Mapping[str, LayerState], path: Path) -> None:
    across = math.ceil(math.sqrt(len(layers)))
    down = math.ceil(len(layers) / across)
    figure = figure_files.new_figure(5 * across, 4 * down)
    for position, (name, state) in enumerate(layers.items(), start=1):
        axes = figure.add_subplot(down, across, position, xlabel="input", ylabel="output")
        axes.set_title(printable(name), fontsize="medium", parse_math=False)
        extent = 0, state.in_features, state.out_features, 0
        picture = axes.imshow(
            density(state, (256, 256)), "Blues", aspect="auto", vmin=0, vmax=1, extent=extent
        )
    figure.colorbar(picture, ax=figure.axes, label="share of blocks present")
    figure_files.save(figure, path)
