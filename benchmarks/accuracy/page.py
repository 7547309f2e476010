"""The table and the plot of one model."""

from matplotlib.figure import Figure

from benchmarks import figures
from benchmarks.accuracy.runs import LENGTHS

_STYLES = {"one-shot": "o-", "recovered": "*", "search": "^"}


def text(runs):
    rows, points = [], {label: runs.points[label] for label in runs.labels()}
    style = ".1%" if runs.case.measure == "accuracy" else ".3f"
    for label, point in points.items():
        rows.append(
            [
                _name(label, runs.labels()[label], point),
                *(format(figure, style) for figure in point["figures"].values()),
                *(f"{speedup:.2f}x" for speedup in point["speedups"]),
                f"{point['bytes'] / 1e6:.0f} MB",
                f"{point['minutes']:.1f}" if "minutes" in point else "",
            ]
        )
    head = ["", *(f"{runs.case.measure.capitalize()}, {kind}" for kind in point["figures"])]
    head += [*(f"Speed, 1x{length}" for length in LENGTHS), "Size", "Minutes"]
    method = figures.measured_on("onnxruntime", "numba")
    scored = f"Scored on up to {point['scored']:,} texts of a kind."
    return f"{figures.table(head, rows)}\n\n{scored} {method}"


def _name(label, kind, point):
    if kind == "peer":
        return label
    if kind == "search":
        return f"`{label}` (finds {point['sparsity']:.0%})"
    return f"{point['sparsity']:.0%}, " + (
        f"recovered in {point['steps']:,} steps" if point["steps"] else "one-shot"
    )


def plot(runs, path):
    figure = Figure((6.4, 3.8), layout="constrained")
    axes, labels = figure.subplots(), runs.labels()
    places = {
        label: (
            runs.points[label]["speedups"][-1],
            next(iter(runs.points[label]["figures"].values())),
        )
        for label in labels
    }
    for kind, style in _STYLES.items():
        if chosen := [label for label in labels if labels[label] == kind]:
            name = "--max-error" if kind == "search" else kind
            xs, ys = zip(*map(places.get, chosen), strict=True)
            axes.plot(
                xs, ys, style, markersize=11 if kind == "recovered" else 6, label=f"sparse8, {name}"
            )
        for label in chosen:
            share = f"{runs.points[label]['sparsity']:.0%}"
            axes.annotate(share, places[label], (5, 4), textcoords="offset points", fontsize=8)
    for marker, label in zip("sD", (x for x in labels if labels[x] == "peer"), strict=True):
        axes.plot(*places[label], marker, color="black", label=label)
    axes.set(title=runs.case.title, ylabel=runs.case.measure)
    axes.set_xlabel(f"speed against ONNX Runtime's int8, 1x{LENGTHS[-1]}, one thread")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)
