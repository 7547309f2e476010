"""What a new version changes for the callers of the one that it replaces."""

from collections.abc import Iterator

from sparse8.errors import shown
from sparse8_service.core.results import TensorMetadata
from sparse8_service.core.signature import Interface


def changes_between(old: Interface, new: Interface) -> list[str]:
    changes = [
        *_of_tensors("input", old.inputs, new.inputs),
        *_of_tensors("output", old.outputs, new.outputs),
    ]
    if old.input_qparams and new.input_qparams and old.input_qparams != new.input_qparams:
        # The same bytes would still be taken, and would mean other numbers.
        was, now = (
            "{:.8g} and {}".format(*pair) for pair in (old.input_qparams, new.input_qparams)
        )
        changes.append(f"the input's scale and zero point were {was}, and are now {now}")
    return changes


def _of_tensors(side: str, old: list[TensorMetadata], new: list[TensorMetadata]) -> Iterator[str]:
    before, after = ({t.name: f"{t.datatype} {t.shape}" for t in each} for each in (old, new))
    for name in before | after:
        tensor = f"the {side} {shown(name)}"
        if name not in after:
            yield f"{tensor} is gone"
        elif name not in before:
            yield f"{tensor} is new: {after[name]}"
        elif before[name] != after[name]:
            yield f"{tensor} was {before[name]}, and is now {after[name]}"
    if before.keys() == after.keys() and list(before) != list(after) and side == "output":
        yield f"the outputs now come in the order {', '.join(map(shown, after))}"
