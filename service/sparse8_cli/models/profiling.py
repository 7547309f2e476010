"""`sparse8 inspect --profile`: where the time of one call goes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import sparse8
from sparse8.runtime import Model, Network, StepTime, sample_inputs
from sparse8.spec import Array
from sparse8_cli.options.timing import described
from sparse8_cli.terminal import duration, print_table, say

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 1.0, 3, 200
_STEPS_SHOWN = 12


def measure(
    path: Path,
    picks: Sequence[str] | None,
    names: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    sizes: Mapping[str, int],
    threads: int,
) -> dict[str, Any]:
    """Each step's median time. `names` are those of the file's layers, in order."""
    sparse8.set_num_threads(threads)
    model = sparse8.load(path, picks)
    inputs = sample_inputs(model, shapes, sizes)
    if isinstance(model, Network):
        steps = _medians(partial(model.profile, inputs))
    else:
        steps = _medians(partial(_profile_chain, model, names, *inputs.values()))
    return {
        "shapes": {name: x.shape for name, x in inputs.items()},
        "threads": threads,
        "seconds": sum(step.seconds for step in steps),
        "steps": [step._asdict() for step in steps],
    }


def _profile_chain(model: Model, names: Sequence[str], x: Array) -> list[StepTime]:
    times = []
    for name, layer, plan in zip(names, model.layers, model.plan(x.dtype).layers, strict=True):
        start = perf_counter()
        x = layer.execute(x, plan)
        times.append(StepTime("layer", name, perf_counter() - start))
    return times


def _medians(profile: Callable[[], list[StepTime]]) -> list[StepTime]:
    profile()  # the first call compiles
    calls: list[list[StepTime]] = []
    end = perf_counter() + _SECONDS
    while len(calls) < _FEWEST_CALLS or (len(calls) < _MOST_CALLS and perf_counter() < end):
        calls.append(profile())
    return [
        times[0]._replace(seconds=median(each.seconds for each in times))
        for times in zip(*calls, strict=True)
    ]


def print_profile(profile: Mapping[str, Any]) -> None:
    total, steps = profile["seconds"], profile["steps"]

    def time_and_share(seconds: float) -> tuple[str, str]:
        return duration(seconds), f"{seconds / (total or 1):.1%}"

    say("")
    say(f"A call takes {duration(total)} with {described(profile['shapes'], profile['threads'])}.")
    counts = Counter(step["kind"] for step in steps)
    spent = {kind: sum(s["seconds"] for s in steps if s["kind"] == kind) for kind in counts}
    kinds = sorted(counts, key=lambda kind: -spent[kind])
    rows = ((kind, str(counts[kind]), *time_and_share(spent[kind])) for kind in kinds)
    print_table(("kind", "steps", "time", "share"), rows, justify="right")
    say("")
    slowest = sorted(steps, key=lambda step: -step["seconds"])[:_STEPS_SHOWN]
    print_table(
        ("time", "share", "kind", "slowest steps"),
        ((*time_and_share(step["seconds"]), step["kind"], step["name"]) for step in slowest),
    )
