"""The tables and the plot."""

from statistics import geometric_mean, median

import matplotlib.pyplot as plt

from benchmarks import figures
from benchmarks.figures import table
from benchmarks.kernels import model_grid, real_weights
from benchmarks.kernels.cells import DENSE, OURS, SPARSE
from benchmarks.kernels.suites import BATCHES, BLOCKS, SPARSITIES

COMPARISONS = [
    ("The grid", "grid", "PyTorch sparse", [SPARSE]),
    ("The grid", "grid", "fastest dense", DENSE),
    ("The grid, both held to AVX2", "avx2", "PyTorch sparse", [SPARSE]),
    ("Batch 2, 7, 17, 33, 65, 100", "between", "the next grid batch", ["larger"]),
    ("0, 25 and 50% sparsity", "hardly_sparse", "fastest dense", DENSE),
    ("Two threads, 4096x4096, batch 256", "threads", "one thread", ["one thread"]),
    ("A chain of two layers", "chain", "its layers in turn", ["in turn"]),
    ("`CsrMatrix`, 3072x768, 80 and 95%", "csr", "SciPy", ["SciPy"]),
]
PLOT = f"figures/sparsity-{figures.CPU}.png"


def where(cells, **fields):
    return [cell for cell in cells if all(cell[name] == value for name, value in fields.items())]


def fastest(cell, rivals):
    return min(cell["seconds"][name] for name in rivals if name in cell["seconds"])


def ratios(cells, rivals=DENSE):
    return [fastest(cell, rivals) / cell["seconds"][OURS] for cell in cells]


def mean_ratio(cells, rivals=DENSE):
    return f"{geometric_mean(ratios(cells, rivals)):.2f}x"


def named(block):
    return "{}x{}".format(*block)


def models(cells):
    def line(title, some, rivals=DENSE):
        each = (where(some, sparsity=sparsity) for sparsity in model_grid.SPARSITIES)
        return [title, *(mean_ratio(cells, rivals) for cells in each)]

    usual = where(cells, block=[1, 4], is_bell_shaped=True)
    rows = [
        line("**1x4 blocks**", usual),
        *(line(f"at {count:,} rows", where(usual, batch=count)) for count in model_grid.ROWS),
        line("with GELU", where(usual, activation="gelu")),
        line("against ONNX Runtime alone", usual, ["ONNX Runtime"]),
        line("with uniform weights", where(cells, is_bell_shaped=False)),
        line("**4x1 blocks**", where(cells, block=[4, 1])),
    ]
    return table(["Sparsity", *(f"{each:.0%}" for each in model_grid.SPARSITIES)], rows)


def float_stages(cells):
    seconds = cells[0]["seconds"]
    return (
        "At 3072x768, 80% and 128 rows, float in and out with row-wise pairs takes "
        f"{seconds['float'] / seconds[OURS]:.2f} times as long as the uint8 call, and "
        f"{seconds['gelu'] / seconds[OURS]:.2f} times with GELU."
    )


def error_and_speed(cells):
    def point(some):
        return f"{geometric_mean(cell['error'] for cell in some):.3f} at {mean_ratio(some)}"

    sparsities = real_weights.SPARSITIES
    rows = [
        [named(block), *(point(where(cells, block=list(block), sparsity=s)) for s in sparsities)]
        for block in real_weights.BLOCKS
    ]
    head = ["Block", *(f"{each:.0%}" for each in sparsities)]
    return f"{table(head, rows)}\n\nUnpruned, the layers give {point(where(cells, sparsity=0))}."


def few_rows(cells):
    def line(block):
        some = where(cells, block=list(block))
        worst, at = min(zip(ratios(some), range(len(some)), strict=True))
        place = f"{named(some[at]['shape'])}, batch {some[at]['batch']}"
        return [named(block), mean_ratio(some), f"{worst:.2f}x", place]

    return table(["Block", "Geometric mean", "Worst cell", "Which"], map(line, BLOCKS))


def summary(results):
    rows = []
    for title, suite, against, rivals in COMPARISONS:
        if each := ratios(results.get(suite, []), rivals):
            rows.append([title, against, f"{geometric_mean(each):.2f}x", f"{min(each):.2f}x"])
    return table(["Case", "Against", "Geometric mean", "Worst cell"], rows)


def by_batch(cells, describe):
    head = ["Sparsity", *(f"Batch {batch}" for batch in BATCHES)]
    rows = [
        [f"{sparsity:.0%}", *(describe(where(cells, sparsity=sparsity, batch=b)) for b in BATCHES)]
        for sparsity in sorted({cell["sparsity"] for cell in cells})
    ]
    return table(head, rows)


def peak_share(cells):
    many = [cell for cell in cells if cell["batch"] >= 64 and cell["sparsity"] in SPARSITIES[:2]]
    shares = [c["stored"] * c["batch"] / c["seconds"][OURS] / c["peak"] for c in many]
    return (
        f"At batch 64 and 256, and 70 and 80% sparsity, the stored weights are multiplied at "
        f"{geometric_mean(shares):.0%} of the {median(c['peak'] for c in cells) / 1e9:.0f} GMAC/s "
        f"peak; in the worst cell, {min(shares):.0%}."
    )


def one_layer(cells):
    rows = [
        [
            cell["batch"],
            *(f"{1e6 * fastest(cell, rivals):,.0f}" for rivals in ([OURS], DENSE, [SPARSE])),
        ]
        for cell in where(cells, shape=[3072, 768], sparsity=0.9)
    ]
    return table(["Batch", "sparse8", "Fastest dense", "PyTorch sparse"], rows)


def packing(cells):
    rows = [
        [
            named(cell["block"]),
            f"{cell['sparsity']:.0%}",
            f"{cell['bytes'] / 4096**2:.0%}",
            *(f"{1e3 * cell['seconds'][name]:.0f} ms" for name in (OURS, "a tenth")),
        ]
        for cell in cells
    ]
    return table(["Block", "Sparsity", "Of dense int8 bytes", "4096x4096", "410x4096"], rows)


def plot(cells, path):
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    sparsities = sorted({cell["sparsity"] for cell in cells})
    for batch in BATCHES:
        means = [geometric_mean(ratios(where(cells, sparsity=s, batch=batch))) for s in sparsities]
        axes.plot([100 * s for s in sparsities], means, marker="o", label=f"batch {batch}")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(
        xlabel="Sparsity, % of 1x4 blocks", ylabel="Times the fastest dense int8", yscale="log"
    )
    axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def write(results):
    """Replace this CPU's figures in docs/reference/performance.md, and return them."""
    grid, start = results["grid"], results["start_up"][0]["seconds"]
    sweep = results["hardly_sparse"] + grid
    sections = [
        f"### {figures.CPU}",
        figures.measured_on("numba", "torch", "onnxruntime", "openvino"),
        "**The model grid**, against the fastest dense peer.",
        models(results["models"]),
        float_stages(results["float_stages"]),
        "**Real weights**: the error, and the speed against the fastest dense peer.",
        error_and_speed(results["real_weights"]),
        "**Few rows** at 80% sparsity, against the fastest dense peer.",
        few_rows(results["blocks"]),
        "**The uint8 grid.**",
        summary(results),
        *([peak_share(grid)] if "peak" in grid[0] else []),
        "Against the fastest dense peer:",
        by_batch(sweep, mean_ratio),
        f"![Speed against sparsity]({PLOT})",
        "Microseconds for 3072x768 at 90% sparsity:",
        one_layer(grid),
        "**Memory and packing**: `from_state`, validation included.",
        packing(results["packing"]),
        f"`sparse8 serve` is ready in {start['warm']:.1f} s with a warm compile cache, "
        f"and in {start['cold']:.0f} s with none.",
    ]
    text = "\n\n".join(sections)
    figures.publish("reference/performance.md", "kernels", text)
    plot(sweep, figures.DOCS / PLOT)
    return text
