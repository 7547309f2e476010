"""The report of `sparse8 compress`, for a person: the verdict, and on request the layers."""

from typing import Any

from sparse8.compression import percentage
from sparse8_cli.terminal import counted, duration, print_table, say, size

Report = dict[str, Any]

_JUDGED_ON = {
    "random": "Measured on random inputs, which say little about real ones: give --calibration",
    "stand-in": "Measured on stand-in English text, and not on yours: give --text",
}
_MOST_NAMED = 4


def print_verdict(report: Report) -> None:
    is_sparse = report["pruned"] or report["sparsity"] >= 0.0005
    kind = f"{report['sparsity']:.1%} sparse, int8" if is_sparse else "int8, not pruned"
    say(
        f"Wrote {report['file']}: {kind}, {size(report['file_bytes'])} "
        f"(float: {size(report['float_bytes'])})."
    )
    say(f"Agreement with the float model: {report['summary']}.")
    basis = _JUDGED_ON.get(
        report["judged_on"], f"Measured on {counted(report['held_out_samples'], 'held-out sample')}"
    )
    if peer := report["onnxruntime_int8"]:
        basis += f". ONNX Runtime's int8 has {percentage(peer['agreement'], peer['uncertainty'])}"
    say(f"{basis}.")
    if other := report["other_text"]:
        say(f"On text of another kind (Python's manual): {other['summary']}.")
    if report["speed"]:
        say(f"Speed on one thread: {'; '.join(map(_speed, report['speed']))}.")
    for note in _notes(report):
        say(note)


def _speed(speed: Report) -> str:
    peers = {kind: speed[f"onnxruntime_{kind}"] for kind in ("int8", "float")}
    best = min((kind for kind in peers if peers[kind]), key=peers.__getitem__)
    shape = "x".join(map(str, speed["shape"]))
    return f"{peers[best] / speed['ours']:.2f}x ONNX Runtime's {best} at {shape}"


def _notes(report: Report) -> list[str]:
    notes = []
    if floats := report["float_layers"]:
        notes.append(f"Left in float, as 8 bits would lose too much: {_named(floats)}.")
    if cascade := report["cascade"]:
        slowest = "".join(
            f", and take {x['close_call'] / x['ours']:.1f}x the mean time"
            for x in report["speed"][:1]
        )
        notes.append(
            f"{cascade['close_calls']:.0%} of samples are close calls. They go on to the unpruned "
            f"model, which the file holds too{slowest}. --no-cascade leaves it out."
        )
    if report["searched"] and not report["pruned"]:
        notes.append(
            "No pruning that gains speed was shown to keep the target. More samples may show it."
        )
    if recovery := report["recovery"]:
        notes.append(
            f"Recovery {'was stopped after' if recovery['interrupted'] else 'took'} "
            f"{counted(recovery['steps'], 'step')}, and brought the scores' error from "
            f"{recovery['error_before']:.3f} to {recovery['error_after']:.3f}."
        )
    if report["from_checkpoint"]:
        layers = report["layers"]
        if transposed := [layer["name"] for layer in layers if layer["transposed"]]:
            notes.append(f"Weights read as stored [in, out]: {_named(transposed)}.")
        if unbiased := [layer["name"] for layer in layers if not layer["bias"]]:
            notes.append(f"Read with no bias: {_named(unbiased)}.")
        for layer in layers:
            notes += [
                f"The batch norm {x} is folded into {layer['name']}." for x in layer["folded"]
            ]
    return notes


def _named(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def print_details(report: Report) -> None:
    say("")
    headers = ["layer", "out x in", "block", "sparsity", ""]
    print_table(headers, map(_layer_cells, report["layers"]), "right")
    say("")
    peer = report["onnxruntime_int8"]
    rows = [
        ["relative error", f"{report['error']:.4f}", f"{peer['error']:.4f}" if peer else "", ""],
        [
            "size",
            size(report["file_bytes"]),
            size(peer["bytes"]) if peer else "",
            size(report["float_bytes"]),
        ],
    ]
    for speed in report["speed"]:
        times = (speed[key] for key in ("ours", "onnxruntime_int8", "onnxruntime_float"))
        shape = "x".join(map(str, speed["shape"]))
        rows.append([f"time at {shape}", *(duration(x) if x else "" for x in times)])
    print_table(["", "sparse8", "ONNX Runtime\nint8", "ONNX Runtime\nfloat"], rows, "right")


def _layer_cells(layer: Report) -> list[str]:
    shape, before = (layer["out_features"], layer["in_features"]), tuple(layer["float_shape"])
    notes = {
        "was {} x {}".format(*before): shape != before,
        "float": not layer["quantized"],
        "not counted": layer["quantized"] and not layer["counted"],
        "input smoothed": layer["smoothed"],
        "batch norm folded in": layer["folded"],
    }
    is_dense = layer["sparsity"] < 0.005
    return [
        layer["name"] + f" + {layer['activation']}" * (layer["activation"] != "none"),
        "{} x {}".format(*shape),
        "" if is_dense else "{}x{}".format(*layer["block"]),
        "dense" if is_dense else f"{layer['sparsity']:.1%}",
        ", ".join(note for note, applies in notes.items() if applies),
    ]
