"""Objects whose attributes are set once."""

from typing import Any


class Immutable:
    """Calls are checked against these attributes, and kernels check nothing themselves."""

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, name):
            raise AttributeError(f"{name} can't be changed; make a new {type(self).__name__}")
        super().__setattr__(name, value)
