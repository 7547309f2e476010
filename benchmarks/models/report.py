"""The tables."""

from statistics import geometric_mean

from benchmarks.figures import table
from benchmarks.models import zoo
from benchmarks.models.peers import OPENVINO
from benchmarks.models.speed import OURS, SHAPES, TWO_THREADS

LIBRARIES = {"sparse8": "sparse8", "onnxruntime": "ONNX Runtime"}


def speed(results):
    shapes = [f"{batch}x{length}" for batch, length in SHAPES]
    summary, details = [], []
    for (model, sparsity), cells in results.items():
        title = f"{zoo.TITLES[model]}, {sparsity:.0%}"
        ratios = [_fastest_peer(cell) / cell[OURS] for cell in cells]
        gains = [cell[OURS] / cell[TWO_THREADS] for cell in cells if TWO_THREADS in cell]
        means = (f"{geometric_mean(each):.2f}x" if each else "" for each in (ratios, gains))
        summary.append([title, *(f"{ratio:.2f}x" for ratio in ratios), *means])
        for shape, cell in zip(shapes, cells, strict=True):
            theirs = min(seconds for name, seconds in cell.items() if name.startswith("ONNX"))
            times = cell[OURS], cell.get(TWO_THREADS), theirs, cell[OPENVINO]
            details.append([title, shape, *(f"{1e3 * it:.1f}" if it else "" for it in times)])
    return [
        "Times as fast as the fastest peer, on one thread:",
        table(["Model, sparsity", *shapes, "Geometric mean", "Two threads over one"], summary),
        "Milliseconds a call:",
        table(["Model, sparsity", "Tokens", OURS, TWO_THREADS, "ONNX Runtime", OPENVINO], details),
    ]


def _fastest_peer(cell):
    return min(seconds for name, seconds in cell.items() if name not in (OURS, TWO_THREADS))


def footprint(results):
    def cell(nbytes, seconds):
        return f"{nbytes / 2**20:.0f} MiB, {seconds:.1f} s"

    rows = [
        [LIBRARIES[library], cell(*costs["model"]), cell(*costs["import"])]
        for library, costs in results.items()
    ]
    return [
        "Resident memory and time that DistilBERT at 80% adds to a fresh process:",
        table(["", "Load, and one call at 1x128", "Import of the library, before that"], rows),
    ]


def agreement(results):
    def row(title, result):
        distances = result.ours, result.levels, result.nudged
        return [
            title,
            f"{result.layers} of {result.layers + len(result.missed)}",
            *(f"{each.overall:.2g} ({each.worst_call:.2g})" for each in distances),
        ]

    head = ["File", "Layers that are ours", "sparse8", "Itself, not optimized", "Itself, nudged"]
    return [
        "Distance from ONNX Runtime over all calls, and in brackets for the worst call:",
        table(head, [row(*item) for item in results.items()]),
    ]
