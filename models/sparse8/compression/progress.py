"""How long work tells its caller where it is."""

from collections.abc import Callable
from itertools import count

#: Hears what is being done, and the share of it that is finished.
Progress = Callable[[str, float], None]


def silent(doing: str, share: float) -> None:
    pass


def ticker(progress: Progress, doing: str, steps: int) -> Callable[[], None]:
    """Starts a stage, and returns what to call after each of its steps."""
    done = count(1)
    progress(doing, 0)
    return lambda: progress(doing, next(done) / steps)
