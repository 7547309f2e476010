"""`sparse8 compress --plot`: agreement against speed, as bars or as an image."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sparse8_cli.compression.report import Report
from sparse8_cli.terminal import figure_files, print_table, say

_BAR_WIDTH = 16


class _Point(NamedTuple):
    #: Over ONNX Runtime's float model, on the largest batch that was timed.
    speedup: float
    agreement: float


def _point(found: Report, speeds: Sequence[Report], engine: str = "ours") -> _Point:
    speedup = speeds[-1]["onnxruntime_float"] / speeds[-1][engine] if speeds else 0
    return _Point(speedup, found["agreement"])


def _swept(report: Report) -> dict[str, _Point]:
    return {f"{each['sparsity']:.0%}": _point(each, each["speed"]) for each in report["sweep"]}


def _others(report: Report) -> dict[str, _Point]:
    points = {"the result": _point(report, report["speed"]), "ONNX Runtime float": _Point(1, 1)}
    if peer := report["onnxruntime_int8"]:
        points["ONNX Runtime int8"] = _point(peer, report["speed"], "onnxruntime_int8")
    return points


def print_bars(report: Report) -> None:
    points = {f"{share} sparse": point for share, point in _swept(report).items()} | _others(report)
    speedups, agreements = zip(*points.values(), strict=True)
    rows = zip(points, _bars(agreements, "{:.3f}"), _bars(speedups, "{:4.1f}x"), strict=True)
    say("")
    print_table(["", "agreement", "speed-up over float"], rows)


def _bars(figures: Sequence[float], style: str) -> list[str]:
    step = (max(figures) or 1) / _BAR_WIDTH
    return [f"{style.format(figure)} {'#' * round(figure / step)}" for figure in figures]


def save(report: Report, path: Path) -> None:
    swept, figure = _swept(report), figure_files.new_figure(6.4, 4.2)
    axes = figure.subplots()
    axes.plot(*zip(*swept.values(), strict=True), "o-", label="sparse8, by sparsity")
    for share, point in swept.items():
        axes.annotate(share, point, (4, 4), textcoords="offset points")
    for marker, (label, point) in zip("*sD", _others(report).items(), strict=False):
        axes.plot(*point, marker, markersize=9, label=label)
    axes.set_xlabel("speed-up over ONNX Runtime float")
    axes.set_ylabel(f"agreement ({report['measure'].replace('_', ' ')})")
    axes.grid(alpha=0.3)
    axes.legend()
    figure_files.save(figure, path)
