"""Made-up inputs for a model, for the example on the page."""

from collections.abc import Iterator, Sequence
from itertools import product

from sparse8_service.registry.signature import TensorMetadata

Shapes = dict[str, list[int]]
_SIDES, _LENGTHS, _CHANNELS = (32, 224, 28, 8), (8, 32, 224, 1024), (3, 1, 4)


def example_value(tensor: TensorMetadata) -> int:
    """Wide integers are ids, and every table has a row 0; but a mask of zeros hides everything."""
    return int(tensor.datatype not in ("INT32", "INT64") or "mask" in tensor.name.lower())


def needs_a_trial(inputs: Sequence[TensorMetadata]) -> bool:
    """Whether a size is free that is neither the batch nor a number of tokens."""
    return any(
        -1 in tensor.shape[1:]
        and not (tensor.datatype.startswith("INT") and len(tensor.shape) == 2)
        for tensor in inputs
    )


def candidate_shapes(inputs: Sequence[TensorMetadata], features: int = 0) -> Iterator[Shapes]:
    """The likeliest first. `features` is the first layer's, which a free axis may have to match."""
    widths = (*_CHANNELS, features) if features else _CHANNELS
    seen = []
    for step, channel_axis, channels in product(range(len(_SIDES)), (None, 1, -1), widths):
        shapes = {each.name: _filled(each.shape, step, channel_axis, channels) for each in inputs}
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def _filled(shape: list[int], step: int, channel_axis: int | None, channels: int) -> list[int]:
    sizes = [(_SIDES if len(shape) > 3 else _LENGTHS)[step]] * len(shape)
    if channel_axis and len(shape) > 1:
        sizes[channel_axis] = channels
    sizes[:1] = [1] if shape else []
    return [size if fixed < 0 else fixed for fixed, size in zip(shape, sizes, strict=True)]
