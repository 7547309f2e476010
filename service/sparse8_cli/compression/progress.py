"""Shows what long work is doing, and how long its stage has left."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import TextColumn, TimeElapsedColumn

from sparse8_cli.terminal import progress_bar

_SECONDS_BETWEEN_LINES = 20


@contextmanager
def stages(first: str) -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal. In a log, a line for each later stage, and more while it lasts."""
    with progress_bar(TimeElapsedColumn(), TextColumn("{task.fields[left]}")) as bar:
        task = bar.add_task(first, total=None, left="")
        stage, started, logged = first, 0.0, 0.0

        def show(doing: str, share: float) -> None:
            nonlocal stage, started, logged
            now = time.monotonic()
            is_new = doing != stage or not share
            if is_new:
                started = now
            left = _time_left(now - started, share)
            if bar.disable and (doing != stage or (left and now - logged > _SECONDS_BETWEEN_LINES)):
                print(f"{doing}: {left}" if left else doing, file=sys.stderr, flush=True)
                logged = now
            stage = doing
            # Short of the total, as a finished task stops its clock.
            bar.update(task, description=doing, total=1, completed=0.99 * share, left=left)

        yield show


def _time_left(spent: float, share: float) -> str:
    if not 0 < share < 1 or spent < 1:
        return ""
    minutes, seconds = divmod(round(spent * (1 - share) / share), 60)
    return f"about {minutes}:{seconds:02} left"
