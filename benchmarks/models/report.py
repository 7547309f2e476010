"""The tables of docs/reference/performance.md, each as its topic, its head and its rows."""

from statistics import geometric_mean

from benchmarks.models.speed import OURS, TWO_THREADS

LIBRARIES = {"sparse8": "sparse8", "onnxruntime": "ONNX Runtime"}


def speed(results):
    """From each model's `speed.Result`, by its title."""
    yield "model-speed", ["Model", "Texts"], _rows(results, _over_the_best_peer)
    yield "model-times", ["Model", "Engine"], _rows(results, _times_and_fidelity)


def _rows(results, describe):
    return [[title, *row] for title, result in results.items() for row in describe(result)]


def _over_the_best_peer(result):
    ratios = []
    for workload, seconds in result.seconds.items():
        peer = min(seconds.keys() - {OURS, TWO_THREADS}, key=seconds.get)
        ratios.append(seconds[peer] / seconds[OURS])
        threads = ""
        if TWO_THREADS in seconds:
            threads = f"; two threads add {seconds[OURS] / seconds[TWO_THREADS]:.2f}x"
        yield workload, f"{ratios[-1]:.2f}x {peer}{threads}"
    yield "**Geometric mean**", f"**{geometric_mean(ratios):.2f}x**"


def _times_and_fidelity(result):
    for engine, (agreement, error) in result.fidelity.items():
        milliseconds = (1e3 * seconds[engine] for seconds in result.seconds.values())
        times = " / ".join(f"{each:.{int(each < 100)}f}" for each in milliseconds)
        yield engine, f"{times} ms; agreement {agreement:.1%}, error {error:.3f}"


def footprint(results):
    rows = [
        [LIBRARIES[library], title, f"{nbytes / 2**20:.0f} MiB, {seconds:.1f} s"]
        for library, costs in results.items()
        for title, (nbytes, seconds) in (("Import", costs["import"]), ("Load", costs["model"]))
    ]
    yield "footprint", ["Library", "Step"], rows


def small_mlp(results):
    rows = [
        [str(count), f"{ours * 1e6:.1f} µs, {peer / ours:.2f}x {form}"]
        for count, (ours, peer, form) in results.items()
    ]
    yield "small-mlp", ["Rows"], rows


def scaling(results):
    rows = [
        [f"{texts:,}", f"{seconds:.1f} s, {nbytes / 2**20:.0f} MiB"]
        for texts, (seconds, nbytes) in results.items()
    ]
    yield "large-batches", ["Texts of 512 tokens"], rows


def agreement(results):
    def row(title, result):
        distances = result.ours, result.levels, result.nudged
        return [
            title,
            result.layers,
            " / ".join(f"{each.overall:.2g}" for each in distances),
        ]

    yield "onnx-agreement", ["File", "int8 layers"], [row(*item) for item in results.items()]
