"""The README's picture: agreement against speed, beside the other engines."""

from matplotlib.figure import Figure

from benchmarks import figures


def save(study, found):
    figure, texts = Figure((7, 3.8), layout="constrained"), next(iter(study.scored))
    axes, ours = figure.subplots(), {case.title for case in study.cases}
    for (name, agreements), marker in zip(found.agreements.items(), "sDo*^v", strict=False):
        label = f"sparse8, {name.strip('`')}" if name in ours else f"{name}, int8"
        point = found.speedups[name], 100 * agreements[texts]
        axes.plot(*point, marker, markersize=13 if marker == "*" else 8, label=label)
    axes.set_title(f"{study.title}, on one thread of a {figures.CPU_TITLE}")
    axes.set_xlabel("speed over the fastest other engine")
    axes.set_ylabel(f"labels as float's, on {texts} (%)")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(figures.DOCS / "figures" / f"agreement-{figures.CPU}.png", dpi=110)
