"""`sparse8 compress --plot`: error and speed against sparsity."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from sparse8.compression import BATCHES, Study
from sparse8_cli.terminal import images, print_table, say

if TYPE_CHECKING:
    from sparse8.compression.whole import Job

Point: TypeAlias = dict[str, Any]

SPARSITIES = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
WHOLE_SPARSITIES = (0, 0.3, 0.5, 0.7, 0.8, 0.9)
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


def whole_sweep(job: "Job") -> list[Point]:
    """Agreement and time at each sparsity, with no recovery."""
    points = []
    for sparsity in WHOLE_SPARSITIES:
        result = job.at(sparsity)
        speed = job.speeds(result.runner)[0]
        measure, figure = next(iter(result.outputs.values())).measure
        points.append(
            {
                "sparsity": sparsity,
                "error": result.error,
                "measure": measure,
                "agreement": figure,
                "speedup_over_float": speed.onnxruntime_float / speed.ours,
            }
        )
    return points


def _whole_points(report: Point) -> dict[str, tuple[float, float]]:
    """The speed-up and the agreement of all but the sweep."""
    measure, speed, peer = (
        report["sweep"][0]["measure"],
        report["speed"][0],
        report["onnxruntime_int8"],
    )

    def point(seconds: float, outputs: Point) -> tuple[float, float]:
        return speed["onnxruntime_float"] / seconds, next(iter(outputs.values()))[measure]

    points = {"the result": point(speed["ours"], report["outputs"]), "ONNX Runtime float": (1, 1)}
    if peer:
        points["ONNX Runtime int8"] = point(speed["onnxruntime_int8"], peer["outputs"])
    return points


def print_whole_bars(report: Point) -> None:
    sweep = report["sweep"]
    points = {
        f"{x['sparsity']:.0%}, one-shot": (x["speedup_over_float"], x["agreement"]) for x in sweep
    }
    points |= _whole_points(report)
    speedups, figures = zip(*points.values(), strict=True)
    rows = zip(points, _bars(figures, "{:.3f}"), _bars(speedups, "{:4.1f}x"), strict=True)
    say("")
    print_table(["", sweep[0]["measure"].replace("_", " "), "speed-up over float"], rows)


def save_whole(report: Point, path: Path) -> None:
    sweep, figure = report["sweep"], images.new_figure(6.4, 4.2)
    axes = figure.subplots()
    places = [(point["speedup_over_float"], point["agreement"]) for point in sweep]
    axes.plot(*zip(*places, strict=True), "o-", label="sparse8, one-shot")
    for point, place in zip(sweep, places, strict=True):
        axes.annotate(f"{point['sparsity']:.0%}", place, (4, 4), textcoords="offset points")
    for marker, (label, place) in zip("*sD", _whole_points(report).items(), strict=False):
        axes.plot(*place, marker, markersize=9, label=label)
    axes.set(
        xlabel="speed-up over ONNX Runtime float", ylabel=sweep[0]["measure"].replace("_", " ")
    )
    axes.grid(alpha=0.3)
    axes.legend()
    images.save(figure, path)
