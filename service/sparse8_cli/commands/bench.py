"""`sparse8 bench`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sparse8_cli.options.timing import Shapes, Sizes, Threads, described, shapes_of, sizes_of
from sparse8_cli.terminal import AsJson, duration, print_json, print_table, say

_NOTICEABLE = 0.01
_WITHOUT_VNNI = "avx2", "avx512"


def bench(
    file: Annotated[Path, Argument(help="A quantized model's file.")],
    shape: Shapes = None,
    dim: Sizes = None,
    threads: Threads = 1,
    seconds: Annotated[float, Option(min=0, help="How long to run the benchmark.")] = 3.0,
    as_json: AsJson = False,
) -> None:
    """Time a model against ONNX Runtime, on random inputs."""
    shapes, sizes = shapes_of(shape), sizes_of(dim)
    if not math.isfinite(seconds):
        raise BadParameter(f"{seconds} is not a number of seconds", param_hint="--seconds")
    from sparse8 import formats, runtime

    found = runtime.compare(file, shapes, sizes, threads, seconds)
    speedup = found.onnxruntime / found.ours
    if as_json:
        return print_json(
            {
                "shapes": found.shapes,
                "threads": threads,
                "cpu_path": runtime.cpu_path(),
                "seconds": {"sparse8": found.ours, "onnxruntime": found.onnxruntime},
                "speedup": speedup,
                "difference": found.difference if math.isfinite(found.difference) else None,
            }
        )
    say(f"{described(found.shapes, threads)} ({runtime.cpu_path()})")
    rows = [("sparse8", duration(found.ours)), ("ONNX Runtime", duration(found.onnxruntime))]
    print_table(("engine", "median call"), rows, justify="right")
    say(f"sparse8 is {speedup:.2f}x as fast. The outputs differ by {found.difference:.2%}.")
    if formats.format_of(file) != "onnx":
        say("ONNX Runtime ran our export; a file from its own quantizer may run faster.")
    elif found.difference > _NOTICEABLE and runtime.cpu_path() in _WITHOUT_VNNI:
        say("On this CPU, ONNX Runtime's sums with int8 weights can saturate. Ours are exact.")
