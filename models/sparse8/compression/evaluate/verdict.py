"""Says plainly when a result is poor or no faster, and what to try."""

from collections.abc import Sequence

from sparse8.advice import option, warn
from sparse8.compression.evaluate.judging import Speed
from sparse8.compression.job import Job, Result
from sparse8.errors import shown

#: Timing can't tell less than this from no gain.
_FASTER = 1.05
#: In a call shorter than this, the work around the layers takes most of the time.
_TINY_SECONDS = 1e-4
_FEW_HELD_OUT = 50


def judge_result(job: Job, result: Result, speeds: Sequence[Speed]) -> list[str]:
    """Warns of each fault, and returns the warnings."""
    found = []
    if poor := [name for name, each in result.outputs.items() if each.is_poor]:
        found.append(
            f"the result is poor: {shown(poor[0])} has {result.outputs[poor[0]]}. "
            f"{_for_accuracy(job, result)}"
        )
    if slow := [speed for speed in speeds if speed.speedup < _FASTER]:
        shapes = " and ".join(f"{x.speedup:.2f}x at {'x'.join(map(str, x.shape))}" for x in slow)
        advice = _for_speed(slow[0], bool(poor))
        found.append(f"the result is no faster than ONNX Runtime: {shapes}. {advice}")
    if job.samples and job.samples.held_out_count < _FEW_HELD_OUT:
        found.append(
            f"only {job.samples.held_out_count} samples were held out, so the agreement is rough; "
            "check the result on more"
        )
    for warning in found:
        warn(warning)
    return found


def _for_accuracy(job: Job, result: Result) -> str:
    if not job.samples:
        return f"Give real inputs with {option('calibration')}"
    if not result.sparsity:
        return "Nothing was pruned, so 8 bits are too few for this model; keep it in float"
    recover = option("recover")
    recovery = f"a longer {recover}" if job.request.minutes else f"{recover} 10"
    limit = option("sparsity" if job.request.max_error is None else "max_error")
    return f"Try a lower {limit}, {recovery}, or more samples"


def _for_speed(speed: Speed, is_poor: bool) -> str:
    if speed.ours < _TINY_SECONDS:
        return "A model this small gains only on large batches, if at all"
    if is_poor:
        return "This model may gain nothing from pruning"
    return (
        f"Try a higher {option('sparsity')}; `sparse8 inspect --profile` shows whether linear "
        "layers take most of the time"
    )
