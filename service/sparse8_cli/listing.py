"""What `sparse8 inspect` and `sparse8 upload` print for people."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sparse8_cli.terminal import counted, print_table, say, size

Report = Mapping[str, Any]

_COLUMNS = ("layer", "out x in", "block", "sparsity", "weights", "input", "output", "then")


def print_listing(report: Report) -> None:
    if report["kind"] == "checkpoint":
        return _print_checkpoint(report)
    print_table(_COLUMNS, map(_cells, report["layers"]))
    if report["kind"] == "network":
        return _print_network(report)
    for refusal in report["refusals"]:
        say(f"Can't run {refusal}")
    if report["obstacle"]:
        say(f"Pick layers with --layer: {report['obstacle']}.")


def _print_network(report: Report) -> None:
    say("")
    say(f"A network with {counted(len(report['layers']), 'layer')} on sparse8's kernels.")
    for side in "input", "output":
        for port in report[f"{side}s"]:
            free = iter(port["free_dimensions"])
            sizes = [next(free) if each is None else str(each) for each in port["shape"] or ()]
            shape = "of any shape" if port["shape"] is None else f"[{', '.join(sizes)}]"
            say(f"  {side} {port['name']}: {port['dtype']} {shape}")
    by_reason = defaultdict(list)
    for name, reason in report["left_out"].items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        say("")
        say(f"Not a layer, because {reason}:")
        for name in names:
            say(f"  {name}")


def print_stored(answer: Report) -> None:
    """What the server made of an upload."""
    layers = answer["layers"]
    if answer.get("kind") != "network":
        for layer in layers:
            shape = f"{layer['out_features']} x {layer['in_features']}"
            then = "" if layer.get("activation") in (None, "none") else f", {layer['activation']}"
            say(f"  {shape}, {layer['sparsity']:.1%} sparse, {size(layer['bytes'])}{then}")
        return
    weights = [layer["out_features"] * layer["in_features"] for layer in layers]
    absent = sum(count * layer["sparsity"] for count, layer in zip(weights, layers, strict=True))
    summary = f"{absent / sum(weights):.1%} sparse, {size(sum(each['bytes'] for each in layers))}"
    say(f"  a network with {counted(len(layers), 'layer')}, {summary}")
    for side in "input", "output":
        for port in answer[f"{side}s"]:
            say(f"  {side} {port['name']}: {port['datatype']} {port['shape']}")
    if left_out := answer.get("left_out"):
        products = counted(len(left_out), "matrix product")
        say(f"  {products} outside the layers; `sparse8 inspect` says why")


def _cells(layer: Report) -> tuple[str, ...]:
    def pair(side: str, absent: str) -> str:
        scale = layer[f"{side}_scale"]
        return absent if scale is None else f"{scale:.4g}, {layer[f'{side}_zero_point']}"

    scheme = "per tensor" if layer["per_tensor"] else "per channel"
    steps = (
        "bias" if layer["bias"] else None,
        layer["activation"],
        "clip" if layer["bounded"] else None,
    )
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
