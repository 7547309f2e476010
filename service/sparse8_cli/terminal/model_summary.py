"""What `sparse8 inspect` and `sparse8 upload` print for people."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sparse8_cli.terminal import counted, print_table, say, size

Report = Mapping[str, Any]

_COLUMNS = ("layer", "out x in", "block", "sparsity", "weights", "input", "output", "then")
_MOST_NAMES = 20


def print_file(report: Report) -> None:
    if report["kind"] == "checkpoint":
        return _print_checkpoint(report)
    print_table(_COLUMNS, map(_cells, report["layers"]))
    if report["kind"] == "network":
        _print_network(report)
    elif report["kind"] == "chain":
        say("")
        say(f"A {_headline(report)}.")
    else:
        for refusal in report["refusals"]:
            say(f"Can't run {refusal}")
        if report["obstacle"]:
            say(f"Pick layers with --layer: {report['obstacle']}.")
    print_metadata(report)


def _headline(model: Report) -> str:
    """The one figure each for sparsity and size."""
    layers = counted(len(model["layers"]), "layer")
    return f"{model['kind']} with {layers}, {model['sparsity']:.1%} sparse, {size(model['bytes'])}"


def print_metadata(model: Report) -> None:
    for field in "columns", "labels":
        if names := model.get(field):
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            say(f"  {field}: {', '.join(names[:_MOST_NAMES])}{more}")
    if card := model.get("card"):
        say("")
        say("Model card")
        for field, value in card.items():
            text = _card_report(value) if field == "report" else _card_value(value)
            if text and field != "warnings":
                say(f"  {field}: {text}")
        for warning in card.get("warnings", ()):
            say(f"  warning: {warning}")


def _card_report(report: Any) -> str:
    """Its verdict. The rest is left to --json."""
    match report:
        case {"summary": str(summary), "held_out_samples": int(count)} if count:
            return f"{summary} ({counted(count, 'held-out sample')})"
        case {"summary": str(summary)}:
            return summary
    return _card_value(report)


def _card_value(value: Any) -> str:
    """One line, without what is nested more deeply."""
    if isinstance(value, Mapping):
        texts = {key: _card_value(each) for key, each in value.items() if type(each) is not dict}
        return ", ".join(f"{key} {text}" for key, text in texts.items() if text)
    if isinstance(value, list):
        is_flat = not any(isinstance(each, dict | list) for each in value)
        return f"[{', '.join(map(_card_value, value))}]" if value and is_flat else ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else str(value)


def _print_network(report: Report) -> None:
    say("")
    say(f"A {_headline(report)}.")
    for side in "input", "output":
        for tensor in report[f"{side}s"]:
            free = iter(tensor["free_dimensions"])
            sizes = [next(free) if each is None else str(each) for each in tensor["shape"] or ()]
            shape = "of any shape" if tensor["shape"] is None else f"[{', '.join(sizes)}]"
            say(f"  {side} {tensor['name']}: {tensor['dtype']} {shape}")
    by_reason = defaultdict(list)
    for name, reason in report["left_out"].items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        say("")
        say(f"Not a layer, because {reason}:")
        for name in names:
            say(f"  {name}")


def print_served(answer: Report) -> None:
    """From a server's metadata, or its answer to an upload."""
    say(f"  a {_headline(answer)}")
    if answer["kind"] == "chain":
        for layer in answer["layers"]:
            shape = f"{layer['out_features']} x {layer['in_features']}"
            then = "" if layer.get("activation") in (None, "none") else f", {layer['activation']}"
            say(f"  {shape}, {layer['sparsity']:.1%} sparse{then}")
        return
    for side in "input", "output":
        for tensor in answer[f"{side}s"]:
            say(f"  {side} {tensor['name']}: {tensor['datatype']} {tensor['shape']}")
    if left_out := answer.get("left_out"):
        products = counted(len(left_out), "matrix product")
        say(f"  {products} outside the layers; `sparse8 inspect` says why")


def _cells(layer: Report) -> tuple[str, ...]:
    def qparams(side: str, absent: str) -> str:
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
        qparams("input", "dynamic by row" if layer.get("dynamic") == "row" else "dynamic"),
        qparams("output", "float"),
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
    say("To run them, first quantize them with `sparse8 compress`.")
