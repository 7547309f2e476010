"""The tables of docs/reference/performance.md. Each function gives a table's rows."""

from statistics import geometric_mean, median

from benchmarks import figures
from benchmarks.kernels import model_grid, real_weights, unpruned
from benchmarks.kernels.cells import DENSE, OURS, SPARSE
from benchmarks.kernels.suites import BATCHES, BLOCKS, SPARSITIES

COMPARISONS = [
    ("70 to 95% sparsity", "grid", "PyTorch sparse", [SPARSE]),
    ("70 to 95% sparsity", "grid", "fastest dense", DENSE),
    ("The same, both held to AVX2", "avx2", "PyTorch sparse", [SPARSE]),
    ("Batch 2, 7, 17, 33, 65, 100", "between", "the next larger batch", ["larger"]),
    ("Two threads, 4096x4096, batch 256", "threads", "one thread", ["one thread"]),
    ("A chain of two layers", "chain", "its layers in turn", ["in turn"]),
    ("`CsrMatrix`, 3072x768, 80 and 95%", "csr", "SciPy", ["SciPy"]),
]


def where(cells, **fields):
    return [cell for cell in cells if all(cell[name] == value for name, value in fields.items())]


def fastest(cell, rivals):
    return min(cell["seconds"][name] for name in rivals if name in cell["seconds"])


def ratios(cells, rivals=DENSE):
    return [fastest(cell, rivals) / cell["seconds"][OURS] for cell in cells]


def mean_ratios(cells, field, values, rivals=DENSE):
    """The geometric mean for each of a field's values, in one cell of a table."""
    means = (geometric_mean(ratios(where(cells, **{field: each}), rivals)) for each in values)
    return " / ".join(f"{mean:.2f}" for mean in means)


def mean_and_worst(cells, rivals=DENSE):
    each = ratios(cells, rivals)
    return f"{geometric_mean(each):.2f}x, worst {min(each):.2f}x"


def named(block):
    return "{}x{}".format(*block)


def transformer_layers(results):
    def row(title, cells, rivals=DENSE):
        return title, mean_ratios(cells, "sparsity", model_grid.SPARSITIES, rivals)

    cells = results["models"]
    usual = where(cells, block=[1, 4], is_bell_shaped=True)
    yield row("**1x4 blocks**", usual)
    for count in model_grid.ROWS:
        yield row(f"at {count:,} rows", where(usual, batch=count))
    yield row("with GELU", where(usual, activation="gelu"))
    yield row("against ONNX Runtime alone", usual, ["ONNX Runtime"])
    yield row("with uniform weights", where(cells, is_bell_shaped=False))
    yield row("**4x1 blocks**", where(cells, block=[4, 1]))


def block_shapes(results):
    for block in real_weights.BLOCKS:
        cells = where(results["real_weights"], block=list(block))
        errors = (
            geometric_mean(cell["error"] for cell in where(cells, sparsity=sparsity))
            for sparsity in real_weights.SPARSITIES
        )
        yield named(block), "speedup", mean_ratios(cells, "sparsity", real_weights.SPARSITIES)
        yield named(block), "error", " / ".join(f"{error:.2f}" for error in errors)


def over_unpruned(results):
    for block in unpruned.BLOCKS:
        cells = where(results["over_unpruned"], block=list(block))
        worst = (
            min(ratios(where(cells, sparsity=sparsity), [unpruned.UNPRUNED]))
            for sparsity in unpruned.SPARSITIES
        )
        yield named(block), " / ".join(f"{ratio:.2f}" for ratio in worst)


def by_batch(results):
    cells = results["hardly_sparse"] + results["grid"]
    for sparsity in sorted({cell["sparsity"] for cell in cells}):
        yield f"{sparsity:.0%}", mean_ratios(where(cells, sparsity=sparsity), "batch", BATCHES)


def few_rows(results):
    for block in BLOCKS:
        yield named(block), mean_and_worst(where(results["blocks"], block=list(block)))


def comparisons(results):
    for title, suite, against, rivals in COMPARISONS:
        if suite in results:
            yield title, against, mean_and_worst(results[suite], rivals)


def one_layer(results):
    for cell in where(results["grid"], shape=[3072, 768], sparsity=0.9):
        times = (1e6 * fastest(cell, rivals) for rivals in ([OURS], DENSE, [SPARSE]))
        yield cell["batch"], " / ".join(f"{each:,.0f}" for each in times)


def packing(results):
    for cell in results["packing"]:
        times = " / ".join(f"{1e3 * cell['seconds'][name]:.0f}" for name in (OURS, "a tenth"))
        size = cell["bytes"] / 4096**2
        yield named(cell["block"]), f"{cell['sparsity']:.0%}", f"{size:.0%}; {times} ms"


def other_costs(results):
    seconds, grid = results["float_stages"][0]["seconds"], results["grid"]
    for name, title in (("float", "Float in and out"), ("gelu", "The same with GELU")):
        yield f"{title}, over uint8 in and out", f"{seconds[name] / seconds[OURS]:.2f}x the time"
    if "peak" in grid[0]:
        many = [cell for cell in grid if cell["batch"] >= 64 and cell["sparsity"] in SPARSITIES[:2]]
        share = geometric_mean(
            cell["stored"] * cell["batch"] / cell["seconds"][OURS] / cell["peak"] for cell in many
        )
        peak = median(cell["peak"] for cell in grid) / 1e9
        yield "Share of the core's peak", f"{share:.0%} of {peak:.0f} GMAC/s"
    start = results["start_up"][0]["seconds"]
    yield "`sparse8 serve` is ready, warm / cold", f"{start['warm']:.1f} / {start['cold']:.0f} s"


#: Each table's topic: its labels' titles, its rows, and the suites that it needs.
TABLES = {
    "transformer-layers": (["Case"], transformer_layers, {"models"}),
    "block-shapes": (["Block", "Figure"], block_shapes, {"real_weights"}),
    "over-unpruned": (["Block"], over_unpruned, {"over_unpruned"}),
    "by-batch": (["Sparsity"], by_batch, {"hardly_sparse", "grid"}),
    "few-rows": (["Block"], few_rows, {"blocks"}),
    "comparisons": (["Case", "Against"], comparisons, {"grid"}),
    "one-layer": (["Batch"], one_layer, {"grid"}),
    "packing": (["Block", "Sparsity"], packing, {"packing"}),
    "other-costs": (["Figure"], other_costs, {"float_stages", "grid", "start_up"}),
}
#: The versions that are noted below a table.
PACKAGES = {"transformer-layers": ["numba", "torch", "onnxruntime", "openvino"]}


def publish(results):
    """Replace this CPU's column in each table whose suites have results, and print it."""
    for topic, (head, rows, suites) in TABLES.items():
        if suites <= results.keys():
            page, packages = "reference/performance.md", PACKAGES.get(topic, ())
            print(figures.publish_table(page, topic, head, rows(results), packages), end="\n\n")
