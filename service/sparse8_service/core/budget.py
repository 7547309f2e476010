"""A bound on the bytes that requests hold at once."""

from sparse8_service.errors import OverloadedError

# A number's text takes up to about this many times its own size.
JSON_GROWTH = 4


class Budget:
    def __init__(self, limit: int, setting: str) -> None:
        self.limit = limit
        self.setting = setting
        self.used = 0


class Claim:
    """One request's share of a budget, given back when its `with` block ends."""

    __slots__ = ("_budget", "_held")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held = 0

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.used -= self._held

    def check(self, size: int) -> None:
        """Refuse if `size` more would not fit. A lone request always fits, or it never could."""
        budget = self._budget
        if budget.used + size > budget.limit and budget.used > self._held:
            raise OverloadedError(
                f"the server is busy: requests in flight hold {budget.used} bytes, this one needs "
                f"{size} more, and {budget.setting} is {budget.limit}; try again shortly"
            )

    def take(self, size: int) -> None:
        self.check(size)
        self._budget.used += size
        self._held += size
