"""What a new version changes for the callers of the one that it replaces."""

from collections.abc import Iterator

from sparse8.errors import option, shown
from sparse8_service.errors import WouldBreakCallersError
from sparse8_service.registry.signature import Signature, TensorMetadata

_CHANGES_NAMED = 5


def changes_between(old: Signature, new: Signature) -> list[str]:
    return [
        *_tensor_changes("input", old.inputs, new.inputs),
        *_tensor_changes("output", old.outputs, new.outputs),
        *_input_meaning_changes(old, new),
        *_label_changes(old, new),
        *([f"the task was {old.task}, and is now {new.task or 'none'}"] * _lost_task(old, new)),
    ]


def silent_changes(old: Signature, new: Signature) -> list[str]:
    """Those after which a caller would get no error, but an answer that means something else."""
    if not _accepts_the_same_request(old.inputs, new.inputs):
        return []
    as_many_labels = len(old.labels or ()) == len(new.labels or ())
    return [
        *_input_meaning_changes(old, new),
        *(_label_changes(old, new) if as_many_labels else ()),
    ]


def refuse(name: str, changes: list[str]) -> None:
    if changes:
        more = len(changes) - _CHANGES_NAMED
        named = changes[:_CHANGES_NAMED] + [f"and {more} more"] * (more > 0)
        raise WouldBreakCallersError(
            f"this would break the callers of {shown(name)}: {', '.join(named)}; "
            f"use another name, or {option('force', True)} to replace it anyway"
        )


def _lost_task(old: Signature, new: Signature) -> bool:
    return old.task not in (None, new.task)


def _tensor_changes(
    side: str, old: list[TensorMetadata], new: list[TensorMetadata]
) -> Iterator[str]:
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


def _input_meaning_changes(old: Signature, new: Signature) -> Iterator[str]:
    for tensor in old.inputs:
        # A model's only input also answers to the name "input", whatever it is called.
        successor = new.inputs[0].name if len(old.inputs) == len(new.inputs) == 1 else tensor.name
        was, now = old.input_qparams.get(tensor.name), new.input_qparams.get(successor)
        if was and now and was != now:
            subject = "the input's" if len(old.inputs) == 1 else f"the input {shown(tensor.name)}'s"
            yield (
                f"{subject} scale and zero point were {was[0]:.8g} and {was[1]}, "
                f"and are now {now[0]:.8g} and {now[1]}"
            )
    yield from _name_changes("column", old.columns, new.columns)


def _label_changes(old: Signature, new: Signature) -> Iterator[str]:
    return _name_changes("label", old.labels, new.labels)


def _name_changes(
    kind: str, old: tuple[str, ...] | None, new: tuple[str, ...] | None
) -> Iterator[str]:
    """A file that has no names says nothing about them."""
    if not old or not new:
        return
    for index, (was, now) in enumerate(zip(old, new, strict=False)):
        if was != now:
            yield f"{kind} {index} was {shown(was)}, and is now {shown(now)}"
            return
    if len(old) != len(new):
        yield f"there were {len(old)} {kind}s, and are now {len(new)}"


def _accepts_the_same_request(old: list[TensorMetadata], new: list[TensorMetadata]) -> bool:
    """Datatypes are left out, since inputs are cast."""
    if len(old) == len(new) == 1:
        return _shapes_overlap(old[0].shape, new[0].shape)
    shapes = {tensor.name: tensor.shape for tensor in new}
    return shapes.keys() == {tensor.name for tensor in old} and all(
        _shapes_overlap(tensor.shape, shapes[tensor.name]) for tensor in old
    )


def _shapes_overlap(old: list[int], new: list[int]) -> bool:
    """From the last axis, since a chain takes any rank."""
    return all(a == b or -1 in (a, b) for a, b in zip(old[::-1], new[::-1], strict=False))
