"""Fits the default limits to a container's memory: past it, the whole container is killed."""

import logging
import math
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize

from sparse8_service.process.logs import log
from sparse8_service.process.settings import MiB, Settings

PROCESS_BYTES = 300 * MiB
# However large the given sizes are, the others get this share of the memory.
_SMALLEST_SHARE = 1 / 4
_STEPS = 1000


def memory_limit(
    root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest limit on this process's cgroup and its parents, in bytes."""
    limits = [math.inf]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (Path(name), *Path(name).parents):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                limits.append(int((root / controllers / group.relative_to("/") / file).read_text()))
    return min(limits)


def peak_bytes(settings: Settings) -> int:
    """The sizing formula of docs/guides/deployment.md, with every limit reached at once."""
    largest_file = max(settings.max_body_bytes, settings.max_inflated_bytes)
    upload = max(4 * largest_file, 12 * min(settings.max_json_bytes, largest_file))
    uploads = max(settings.max_uploads, settings.workers) * upload
    worker = PROCESS_BYTES + 2 * 25 * settings.max_infer_json_bytes + settings.max_call_bytes
    return settings.workers * worker + settings.max_memory + 2 * settings.max_queue_bytes + uploads


def fit_to_memory(settings: Settings, limit: float) -> Settings:
    """Lower the limits that were not given, as far as it takes for `peak_bytes` to fit."""
    if peak_bytes(settings) <= limit:
        return settings

    def peak_at(step: int) -> int:
        return peak_bytes(settings.model_copy(update=_lowered(settings, step / _STEPS)))

    allowed = max(limit, peak_at(0) + _SMALLEST_SHARE * (limit - PROCESS_BYTES))
    step = bisect_right(range(1, _STEPS + 1), allowed, key=peak_at)
    lowered = _lowered(settings, max(1, step) / _STEPS)
    fitted = settings.model_copy(update=lowered)
    log(logging.INFO, "default limits lowered to fit memory", memory=int(limit), **lowered)
    if (peak := peak_bytes(fitted)) > limit:
        log(logging.WARNING, "the limits allow more than fits memory", memory=int(limit), peak=peak)
    return fitted


def _lowered(settings: Settings, scale: float) -> dict[str, int]:
    sizes = {name: size for name, size in settings if isinstance(size, ByteSize)}
    # First give up what costs most: a second upload, and JSON that outweighs the largest file.
    sizes["max_json_bytes"] = ByteSize(Settings.model_fields["max_body_bytes"].default // 3)
    lowered = {"max_uploads": 1} | {name: ByteSize(size * scale) for name, size in sizes.items()}
    return {name: value for name, value in lowered.items() if name not in settings.model_fields_set}
