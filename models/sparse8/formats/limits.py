"""How much a file may ask of us."""

from dataclasses import dataclass

from sparse8.errors import LimitError, shown


@dataclass(frozen=True)
class Limits:
    max_inflated_bytes: int = 16 * 2**30
    max_features: int = 2**24
    max_layers: int = 1024
    max_json_depth: int = 64

    def check(self, limit: str, found: int, what: str) -> None:
        allowed = getattr(self, limit)
        if found > allowed:
            raise LimitError(f"{what} is {shown(found)}; {limit} allows at most {allowed}")


DEFAULT_LIMITS = Limits()
