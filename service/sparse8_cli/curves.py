"""`sparse8 compress --plot`: error and speed against sparsity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from sparse8.pruning import BATCHES, Study
from sparse8_cli import images
from sparse8_cli.terminal import print_table, say

Point: TypeAlias = dict[str, Any]

SPARSITIES = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
BAR_WIDTH = 16


def sweep(study: Study) -> list[Point]:
    """The whole chain's error and speed-up at each sparsity."""
    points = []
    for sparsity in SPARSITIES:
        trial = study.uniform_trial(sparsity)
        speedups = {
            str(timings[0].batch): sum(timing.unpruned_seconds for timing in timings)
            / sum(timing.seconds for timing in timings)
            for timings in zip(*study.times(trial.model), strict=True)
        }
        points.append({"sparsity": sparsity, "error": trial.errors[-1].total, "speedup": speedups})
    return points


def print_bars(points: Sequence[Point]) -> None:
    columns = {
        "sparsity": [f"{point['sparsity']:.0%}" for point in points],
        "error": _bars([point["error"] for point in points], "{:.3f}"),
    }
    for batch in map(str, BATCHES):
        speedups = [point["speedup"][batch] for point in points]
        columns[f"speed-up, batch {batch}"] = _bars(speedups, "{:4.1f}x")
    say("")
    print_table(list(columns), zip(*columns.values(), strict=True))


def _bars(figures: Sequence[float], style: str) -> list[str]:
    step = (max(figures) or 1) / BAR_WIDTH
    return [f"{style.format(figure)} {'#' * round(figure / step)}" for figure in figures]


def save(points: Sequence[Point], path: Path) -> None:
    percents = [100 * point["sparsity"] for point in points]
    figure = images.new_figure(9, 3.6)
    error, speed = figure.subplots(1, 2)
    error.plot(percents, [point["error"] for point in points], "o-", color="tab:red")
    for batch in map(str, BATCHES):
        speedups = [point["speedup"][batch] for point in points]
        speed.plot(percents, speedups, "o-", label=f"batch {batch}")
    speed.legend()
    for axes, label in (error, "relative error"), (speed, "speed-up over unpruned int8"):
        axes.set(xlabel="blocks removed (%)", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    images.save(figure, path)
