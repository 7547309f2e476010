"""The tables and the plot."""

import platform
import re
from importlib.metadata import version
from statistics import geometric_mean, median

import matplotlib.pyplot as plt
from llvmlite.binding import get_host_cpu_name

from benchmarks.kernels.suites import BATCHES, OURS, SPARSE, SPARSITIES
from sparse8.kernels import ISA

DENSE = "FBGEMM", "oneDNN", "ONNX Runtime"
COMPARISONS = [
    ("The grid", "grid", "PyTorch sparse", [SPARSE]),
    ("The grid", "grid", "fastest dense", DENSE),
    ("The grid, both held to AVX2", "avx2", "PyTorch sparse", [SPARSE]),
    ("Batch 2, 7, 17, 33, 65, 100", "between", "the next grid batch", ["larger"]),
    ("8x1 blocks, 80 and 90%", "tall", "fastest dense", DENSE),
    ("1x1 blocks, 80 and 90%", "unstructured", "fastest dense", DENSE),
    ("0, 25 and 50% sparsity", "hardly_sparse", "fastest dense", DENSE),
    ("Dynamic float, 80 and 90%", "dynamic", "fastest dense dynamic", DENSE),
    ("Two threads, 4096x4096, batch 256", "threads", "one thread", ["one thread"]),
    ("A chain of two layers", "chain", "its layers in turn", ["in turn"]),
    ("`CsrMatrix`, 3072x768, 80 and 95%", "csr", "SciPy", ["SciPy"]),
]


def where(cells, **fields):
    return [cell for cell in cells if all(cell[name] == value for name, value in fields.items())]


def fastest(cell, rivals):
    return min(cell["seconds"][name] for name in rivals)


def ratios(cells, rivals):
    return [fastest(cell, rivals) / cell["seconds"][OURS] for cell in cells]


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def summary(results):
    rows = []
    for title, suite, against, rivals in COMPARISONS:
        if each := ratios(results.get(suite, []), rivals):
            rows.append([title, against, f"{geometric_mean(each):.2f}x", f"{min(each):.2f}x"])
    return table(["Case", "Against", "Geometric mean", "Worst cell"], rows)


def by_batch(cells, sparsities, describe):
    head = ["Sparsity", *(f"Batch {batch}" for batch in BATCHES)]
    rows = [
        [f"{sparsity:.0%}", *(describe(where(cells, sparsity=sparsity, batch=b)) for b in BATCHES)]
        for sparsity in sparsities
    ]
    return table(head, rows)


def peak_share(cells):
    shares = [c["stored"] * c["batch"] / c["seconds"][OURS] / c["peak"] for c in cells]
    return f"{geometric_mean(shares):.0%} ({min(shares):.0%})"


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
            "{}x{}".format(*cell["block"]),
            f"{cell['sparsity']:.0%}",
            f"{cell['bytes'] / 4096**2:.0%}",
            *(f"{1e3 * cell['seconds'][name]:.1f} ms" for name in (OURS, "a tenth")),
        ]
        for cell in cells
    ]
    return table(["Block", "Sparsity", "Of dense int8 bytes", "4096x4096", "410x4096"], rows)


def plot(cells, path):
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    sparsities = sorted({cell["sparsity"] for cell in cells})
    for batch in BATCHES:
        means = [
            geometric_mean(ratios(where(cells, sparsity=s, batch=batch), DENSE)) for s in sparsities
        ]
        axes.plot([100 * s for s in sparsities], means, marker="o", label=f"batch {batch}")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(
        xlabel="Sparsity, % of 1x4 blocks", ylabel="Times the fastest dense int8", yscale="log"
    )
    axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def write(results, docs):
    """Replace what lies between the page's `figures` markers, and return it."""
    grid, start = results["grid"], results["start_up"][0]["seconds"]
    sweep = results["hardly_sparse"] + grid
    packages = ", ".join(f"{name} {version(name)}" for name in ("numba", "torch", "onnxruntime"))
    sections = [
        f"Measured on `{get_host_cpu_name()}` with the `{ISA.name}` path; "
        f"Python {platform.python_version()}, {packages}.",
        summary(results),
        "### One layer\n\nMicroseconds for 3072x768 at 90% sparsity.",
        one_layer(grid),
        "### Against the fastest dense peer\n\nGeometric means over the five shapes.",
        by_batch(
            sweep,
            sorted({cell["sparsity"] for cell in sweep}),
            lambda cells: f"{geometric_mean(ratios(cells, DENSE)):.2f}x",
        ),
        "![Speed against sparsity](performance.png)",
        "### Against PyTorch sparse",
        by_batch(grid, SPARSITIES, lambda cells: f"{geometric_mean(ratios(cells, [SPARSE])):.1f}x"),
    ]
    if "peak" in grid[0]:
        sections += [
            f"### Share of the dot-product peak\n\nThe peak is "
            f"{median(cell['peak'] for cell in grid) / 1e9:.0f} GMAC/s. "
            "Only stored weights count; the worst shape is in brackets.",
            by_batch(grid, SPARSITIES, peak_share),
        ]
    sections += [
        "### Packing and start-up\n\n`from_state`, validation included; all layouts counted.",
        packing(results["packing"]),
        f"`sparse8 serve` is ready in {start['warm']:.1f} s with a warm compile cache, "
        f"and in {start['cold']:.0f} s with none.",
    ]
    text, page = "\n\n".join(sections), docs / "performance.md"
    marked = r"(?s)(?<=<!-- figures -->\n).*(?=<!-- /figures -->)"
    page.write_text(re.sub(marked, lambda _: f"{text}\n", page.read_text()))
    plot(sweep, docs / "performance.png")
    return text
