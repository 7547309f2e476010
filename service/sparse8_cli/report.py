"""What `sparse8 compress` shows: its progress, and its report as plain values and as a table."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.progress import TimeElapsedColumn

from sparse8.compression import BATCHES, Study, Trial
from sparse8_cli.terminal import print_table, progress_bar, say, size


@contextmanager
def progress() -> Iterator[Callable[[Sequence[float], float], None]]:
    """For a study of single layers."""
    with stages() as show:
        yield lambda sparsities, share: show(f"Compressing at {max(sparsities):.0%}", share)


@contextmanager
def stages() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal; in a log, a line whenever the work changes."""
    with progress_bar(TimeElapsedColumn()) as bar:
        task = bar.add_task("", total=1)

        def show(doing: str, share: float) -> None:
            if bar.disable and doing != bar.tasks[0].description:
                print(doing, file=sys.stderr, flush=True)
            # Short of the total, as a finished task stops its clock.
            bar.update(task, description=doing, completed=0.99 * share)

        yield show


def describe(study: Study, trial: Trial, file: Path) -> dict[str, Any]:
    rows = study.compressor.rows
    measured = study.compressor.layers, trial.model.layers, trial.errors, study.times(trial.model)
    return {
        "file": str(file),
        "file_bytes": file.stat().st_size,
        "calibration_rows": 0 if rows is None else len(rows),
        "held_out_rows": 0 if rows is None else len(study.held_out),
        "layers": [
            {
                "name": original.name,
                "out_features": layer.out_features,
                "in_features": layer.in_features,
                "transposed": original.transposed,
                "bias": original.bias is not None,
                "folded": original.folded,
                "activation": original.activation,
                "sparsity": layer.sparsity,
                "error": asdict(errors),
                "bytes": layer.nbytes,
                "float_bytes": original.weight.nbytes,
                "speed": [asdict(timing) for timing in timings],
            }
            for original, layer, errors, timings in zip(*measured, strict=True)
        ],
    }


def print_report(report: dict[str, Any]) -> None:
    layers = report["layers"]
    headers = ["layer", "out x in", "sparsity", "pruning\nerror", "quantizing\nerror"]
    headers += ["total\nerror", "packed\nsize", *(f"speed-up\nbatch {batch}" for batch in BATCHES)]
    print_table(headers, map(_cells, layers), "right")
    say("")
    if report["calibration_rows"]:
        say(
            f"Fitted on {report['calibration_rows']:,} rows. "
            f"Errors are relative, on {report['held_out_rows']:,} held-out rows."
        )
    else:
        say("Errors are relative, on random rows. --calibration would measure and lower real ones.")
    if len(layers) > 1:
        say("Each layer's errors include those of the layers before it.")
    say("Speed is against the same int8 layer unpruned, on this machine.")
    for layer in layers:
        if layer["transposed"]:
            say(f"{layer['name']} was read as stored [in, out].")
        for norm in layer["folded"]:
            say(f"The batch norm {norm} is folded into {layer['name']}.")
        if not layer["bias"]:
            say(f"{layer['name']} has no bias.")
    before = size(sum(layer["float_bytes"] for layer in layers))
    say(f"Wrote {report['file']}: {size(report['file_bytes'])}, from {before} of float32.")


def _cells(layer: dict[str, Any]) -> list[str]:
    then = "" if layer["activation"] == "none" else f" + {layer['activation']}"
    return [
        layer["name"] + then,
        f"{layer['out_features']} x {layer['in_features']}",
        f"{layer['sparsity']:.1%}",
        *(f"{error:.3f}" for error in layer["error"].values()),
        size(layer["bytes"]),
        *(f"{timing['unpruned_seconds'] / timing['seconds']:.1f}x" for timing in layer["speed"]),
    ]
