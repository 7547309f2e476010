"""What `sparse8 inspect` prints for people."""

import math
from collections.abc import Mapping
from typing import Any

from sparse8_cli.terminal import counted, print_table, say

Report = Mapping[str, Any]

_COLUMNS = ("layer", "out x in", "block", "sparsity", "weights", "input", "output", "then")


def print_listing(report: Report) -> None:
    if report["kind"] == "checkpoint":
        return _print_checkpoint(report)
    print_table(_COLUMNS, map(_cells, report["layers"]))
    for refusal in report["refusals"]:
        say(f"Can't run {refusal}")
    if report["obstacle"]:
        say(f"Pick layers with --layer: {report['obstacle']}.")


def _cells(layer: Report) -> tuple[str, ...]:
    def pair(side: str, absent: str) -> str:
        scale = layer[f"{side}_scale"]
        return absent if scale is None else f"{scale:.4g}, {layer[f'{side}_zero_point']}"

    scheme = "per tensor" if layer["per_tensor"] else "per channel"
    steps = ("bias" if layer["bias"] else None, layer["activation"])
    return (
        layer["name"],
        f"{layer['out_features']} x {layer['in_features']}",
        "{}x{}".format(*layer["block"]),
        f"{layer['sparsity']:.1%}",
        scheme + ("" if layer["symmetric"] else ", asymmetric"),
        pair("input", "dynamic by row" if layer.get("dynamic") == "row" else "dynamic"),
        pair("output", "float"),
        ", ".join(step for step in steps if step not in (None, "none")) or "-",
    )


def _print_checkpoint(report: Report) -> None:
    layers = report["layers"]
    rows = (
        (each["name"], "{} x {}".format(*each["shape"]), each["dtype"], f"{each['zeros']:.1%}")
        for each in layers
    )
    print_table(("layer", "shape", "type", "zeros"), rows)
    for refusal in report["refusals"]:
        say(f"Can't read {refusal}")
    weights = sum(math.prod(each["shape"]) for each in layers)
    say("")
    say(f"A checkpoint of {counted(len(layers), 'layer')}, with {weights:,} weights.")
    say("To run them, first prune and quantize them with `sparse8 compress`.")
