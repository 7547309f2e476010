"""The report on a whole model: as plain values, and as tables."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparse8.compression.whole import Job, Result, judge_result
from sparse8_cli.terminal import counted, print_table, say, size

_MEASURES = {"same_label": "same label", "cosine": "cosine", "rank_correlation": "rank correlation"}


def describe(job: Job, result: Result, file: Path) -> dict[str, Any]:
    speeds, peer, samples = job.speeds(result.runner), job.judge.int8, job.samples
    warnings = judge_result(job, result, speeds)
    recovery = result.pruned and result.pruned.recovery
    return {
        "file": str(file),
        "file_bytes": file.stat().st_size,
        "float_bytes": job.float_bytes,
        "kind": result.definition.kind,
        "sparsity": job.removed(result),
        "error": result.error,
        "calibration_samples": samples.fit_count if samples else 0,
        "held_out_samples": samples.held_out_count if samples else 0,
        "outputs": {name: asdict(each) for name, each in result.outputs.items()},
        "onnxruntime_int8": peer
        and {
            "bytes": peer[1],
            "outputs": {name: asdict(each) for name, each in job.score(peer[0]).items()},
        },
        "speed": [asdict(speed) for speed in speeds],
        "recovery": recovery
        and {
            "steps": recovery.steps,
            "interrupted": recovery.interrupted,
            "error_before": recovery.before**0.5,
            "error_after": recovery.best**0.5,
        },
        "layers": [
            {
                "name": name,
                "out_features": layer.state.out_features,
                "in_features": layer.state.in_features,
                "float_shape": job.graph.layers[name].weight.shape,
                "block": layer.state.block,
                "sparsity": layer.state.sparsity,
                "counted": name in job.prunable,
                "folded": job.graph.layers[name].folded,
                "levelled": layer.levelling is not None,
            }
            for name, layer in result.layers.items()
        ],
        "warnings": warnings,
    }


def print_report(report: dict[str, Any]) -> None:
    layers = report["layers"]
    print_table(["layer", "out x in", "block", "sparsity", ""], map(_layer_cells, layers), "right")
    say("")
    _print_comparison(report)
    say("")
    if held_out := report["held_out_samples"]:
        say(
            f"Agreement is with the float model, on {counted(held_out, 'held-out sample')}; "
            f"{report['calibration_samples']:,} others were there to fit on."
        )
    else:
        say("Agreement is on random inputs, which say little about real ones. Give --calibration.")
    say("Times are medians on one thread of this machine, for inputs of those shapes.")
    if recovery := report["recovery"]:
        say(
            f"Recovery {'was stopped after' if recovery['interrupted'] else 'took'} "
            f"{counted(recovery['steps'], 'step')}. It brought the error that it tracks from "
            f"{recovery['error_before']:.3f} to {recovery['error_after']:.3f}."
        )
    pruned = sum(layer["counted"] for layer in layers)
    say(
        f"Wrote {report['file']}, a {report['kind']} without {report['sparsity']:.1%} of the "
        f"weights of its {counted(pruned, 'large layer')}."
    )


def _layer_cells(layer: dict[str, Any]) -> list[str]:
    shape, before = (layer["out_features"], layer["in_features"]), tuple(layer["float_shape"])
    notes = ["was {} x {}".format(*before)] * (shape != before)
    notes += ["small"] * (not layer["counted"]) + ["input levelled"] * layer["levelled"]
    notes += ["batch norm folded in"] * bool(layer["folded"])
    is_dense = layer["sparsity"] < 0.005
    block = "" if is_dense else "{}x{}".format(*layer["block"])
    sparsity = "dense" if is_dense else f"{layer['sparsity']:.1%}"
    return [layer["name"], "{} x {}".format(*shape), block, sparsity, ", ".join(notes)]


def _print_comparison(report: dict[str, Any]) -> None:
    peer, rows = report["onnxruntime_int8"], []
    for name, ours in report["outputs"].items():
        for key, label in (*_MEASURES.items(), ("error", "relative error")):
            if ours[key] is not None:
                style = ".1%" if key == "same_label" else ".4f"
                theirs = format(peer["outputs"][name][key], style) if peer else ""
                rows.append([f"{name}: {label}", format(ours[key], style), theirs, ""])
    sizes = report["file_bytes"], peer and peer["bytes"], report["float_bytes"]
    rows.append(["size", *(size(each) if each else "" for each in sizes)])
    for speed in report["speed"]:
        ours, *peers = (speed[key] for key in ("ours", "onnxruntime_int8", "onnxruntime_float"))
        shape = "x".join(map(str, speed["shape"]))
        rows.append(
            [f"{shape}: time", *(f"{1000 * x:.3g} ms" if x else "" for x in (ours, *peers))]
        )
        rows.append(
            [f"{shape}: our speed-up", "", *(f"{x / ours:.2f}x" if x else "" for x in peers)]
        )
    print_table(["", "sparse8", "ONNX Runtime\nint8", "ONNX Runtime\nfloat"], rows, "right")
