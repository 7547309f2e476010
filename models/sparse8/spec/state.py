"""The serialized layer: the one place where weights are validated."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from sparse8.errors import StateError, shown
from sparse8.spec import values
from sparse8.spec.activations import ACTIVATIONS
from sparse8.spec.parameters import DYNAMIC_MODES, DYNAMIC_RULES, Defaults
from sparse8.spec.values import Array

MAX_BLOCK_SIZE = 64
INT32_MAX = 2**31 - 1
WEIGHT_OFFSET = 128


def _field(check: Callable[[Any, str], Any], **schema: Any) -> tuple[Any, Any]:
    return (
        PlainValidator(lambda value, info: check(value, info.field_name)),
        WithJsonSchema(schema),
    )


def _integer(low: int, high: int) -> tuple[Any, Any]:
    def check(value: Any, field: str) -> int:
        return values.integer(value, field, low, high, StateError)

    return _field(check, type="integer", minimum=low, maximum=high)


def _vector(convert: Callable[[Array, str], Array], **items: Any) -> tuple[Any, Any]:
    def check(value: Any, field: str) -> Array:
        array = values.numbers(value, field, StateError)
        if array.ndim != 1:
            raise StateError(f"{field} has shape {list(array.shape)}; it must be a flat list")
        return np.require(convert(array, field), requirements=["C", "A"])

    encoded = {
        "type": "object",
        "properties": {
            "dtype": {"enum": list(values.ENCODED_DTYPES)},
            "base64": {"type": "string"},
        },
        "required": ["dtype", "base64"],
        "additionalProperties": False,
    }
    return _field(check, anyOf=[{"type": "array", "items": items}, encoded])


def _bytes_of(dtype: type[np.int8 | np.uint8]) -> tuple[Any, Any]:
    def convert(array: Array, field: str) -> Array:
        return values.integers(array, field, dtype, StateError)

    info = np.iinfo(dtype)
    return _vector(convert, type="integer", minimum=info.min, maximum=info.max)


def _indices(array: Array, field: str) -> Array:
    if array.dtype.kind == "i" and array.itemsize <= 2:
        # QNNPACK stores unsigned indices in PyTorch's signed types.
        array = array.astype(f"u{array.itemsize}")
    elif array.size and array.min() < 0:
        rule = (
            "0 or more. QNNPACK's int8 and int16 indices are unsigned, and a plain list loses "
            'their width: send {"dtype": "int8" or "int16", "base64": "..."}, or add 256 or 65536'
        )
        values.require(array >= 0, array, field, rule, StateError)
    return values.integers(array, field, np.int32, StateError, (0, INT32_MAX))


def _version(value: Any, field: str) -> int:
    version = values.integer(value, field, -INT32_MAX, INT32_MAX, StateError)
    if version not in (1, 2):
        raise StateError(f"{field} is {version}; this release reads versions 1 and 2")
    return version


def _bound(value: Any, field: str) -> float:
    return float(values.finite_floats(values.single(value, field, StateError), field, StateError))


def _bounds(value: Any, field: str) -> Array:
    array = values.finite_floats(value, field, StateError)
    if array.ndim > 1:
        raise StateError(f"{field} has shape {list(array.shape)}; it must be a flat list")
    return np.require(array.reshape(-1), requirements=["C", "A"])


def _strict(check: Callable[..., Any], *rules: Any) -> Callable[[Any, str], Any]:
    return lambda value, field: check(value, field, *rules, StateError)


def _choice(allowed: Collection[str]) -> tuple[Any, Any]:
    return _field(_strict(values.choice, allowed), enum=list(allowed))


Version = Annotated[int, *_field(_version, type="integer", minimum=1, maximum=2)]
BlockSize = Annotated[int, *_integer(1, MAX_BLOCK_SIZE)]
Features = Annotated[int, *_integer(1, INT32_MAX)]
ZeroPoint = Annotated[int, *_integer(0, 255)]
Scale = Annotated[float, *_field(_strict(values.scale), type="number", exclusiveMinimum=0)]
Flag = Annotated[bool, *_field(_strict(values.boolean), type="boolean")]
ActivationName = Annotated[str, *_choice(ACTIVATIONS)]
DynamicMode = Annotated[str, *_choice(DYNAMIC_MODES)]
DynamicRule = Annotated[str, *_choice(DYNAMIC_RULES)]
Bound = Annotated[float, *_field(_bound, type="number")]
Bounds = Annotated[Array, *_field(_bounds, type=["number", "array", "object"])]
Floats = Annotated[Array, *_vector(_strict(values.finite_floats), type="number")]
Scales = Annotated[Array, *_vector(_strict(values.scales), type="number", exclusiveMinimum=0)]
SignedBytes = Annotated[Array, *_bytes_of(np.int8)]
Bytes = Annotated[Array, *_bytes_of(np.uint8)]
Indices = Annotated[Array, *_vector(_indices, type="integer", minimum=0)]


class LayerState(BaseModel):
    """A sparse int8 layer in block compressed sparse row form.

    The first twelve fields are PyTorch's `BCSRSerializationType`. `weight_values` holds
    weight + 128. The others are optional: defaults for the call, and bounds on the output.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    serialization_version: Version
    bias: Floats | None = None
    out_features_block_size: BlockSize
    in_features_block_size: BlockSize
    weight_scales: Scales
    weight_zero_points: SignedBytes
    per_tensor: Flag
    row_block_indices: Indices
    col_block_indices: Indices
    weight_values: Bytes
    out_features: Features
    in_features: Features
    input_scale: Scale | None = None
    input_zero_point: ZeroPoint | None = None
    output_scale: Scale | None = None
    output_zero_point: ZeroPoint | None = None
    activation: ActivationName | None = None
    dynamic: DynamicMode | None = None
    dynamic_rule: DynamicRule | None = None
    linear_min: Bounds | None = None
    linear_max: Bounds | None = None
    output_min: Bound | None = None
    output_max: Bound | None = None

    @classmethod
    def parse(cls, state: Any) -> "LayerState":
        """Validate a mapping of the fields, or PyTorch's 12-tuple."""
        if isinstance(state, LayerState):
            return state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], str):
            state = state[0]  # `__getstate__` adds the class name
        if isinstance(state, tuple | list) and len(state) == len(PYTORCH_FIELDS):
            state = dict(zip(PYTORCH_FIELDS, state, strict=True))
        if not isinstance(state, Mapping):
            raise StateError(
                f"the state is {shown(state)}; it must be a mapping of fields or PyTorch's 12-tuple"
            )
        for name in state:
            if name not in cls.model_fields:
                known = ", ".join(cls.model_fields)
                raise StateError(f"the field {shown(name)} is unknown; the fields are {known}")
        try:
            return cls.model_validate(dict(state))
        except ValidationError as error:
            raise StateError("; ".join(map(_explain, error.errors()[:3]))) from None

    def to_fields(self) -> dict[str, Any]:
        """PyTorch's twelve fields in order, then the defaults that are set."""
        return {name: value for name, value in self if value is not None or name == "bias"}

    def replace(self, **fields: Any) -> "LayerState":
        return self.parse(self.to_fields() | fields)

    @property
    def format_version(self) -> int:
        """The first version of sparse8's own formats that can hold this state."""
        return 2 if any(getattr(self, name) is not None for name in _VERSION_2_FIELDS) else 1

    @property
    def defaults(self) -> Defaults:
        return Defaults(*(getattr(self, name) for name in Defaults._fields))

    @property
    def block(self) -> tuple[int, int]:
        return self.out_features_block_size, self.in_features_block_size

    @property
    def grid(self) -> tuple[int, int]:
        """The matrix's size in blocks, partial ones included."""
        height, width = self.block
        return -(-self.out_features // height), -(-self.in_features // width)

    @property
    def sparsity(self) -> float:
        """The share of blocks that are absent."""
        return 1 - self.col_block_indices.size / (self.grid[0] * self.grid[1])

    def to_dense(self) -> Array:
        """The int8 `[out, in]` matrix. Absent blocks hold their row's zero point."""
        (rows, columns), (height, width) = self.grid, self.block
        padded = np.empty((rows * height, columns * width), np.int8)
        padded[: self.out_features] = self.weight_zero_points[:, None]
        block_rows = np.repeat(np.arange(rows), np.diff(self.row_block_indices))
        blocks = (self.weight_values ^ WEIGHT_OFFSET).view(np.int8).reshape(-1, height, width)
        padded.reshape(rows, height, columns, width)[block_rows, :, self.col_block_indices] = blocks
        return padded[: self.out_features, : self.in_features]

    def block_order(self) -> Array | None:
        """The permutation that sorts each row's blocks by column; None if they are sorted."""
        columns, offsets = self.col_block_indices, self.row_block_indices
        rising = np.ones(columns.size + 1, bool)
        np.greater(columns[1:], columns[:-1], out=rising[1:-1])
        rising[offsets] = True
        if rising.all():
            return None
        rows = np.repeat(np.arange(self.grid[0], dtype=np.int64), np.diff(offsets))
        return np.argsort(rows * self.grid[1] + columns)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_qparams()
        self._check_lengths()
        self._check_bounds()
        self._check_offsets()
        self._check_columns()
        self._check_overflow()
        return self

    def _check_qparams(self) -> None:
        for side in ("input", "output"):
            names = f"{side}_scale", f"{side}_zero_point"
            for given, other in (names, names[::-1]):
                if getattr(self, given) is not None and getattr(self, other) is None:
                    raise StateError(
                        f"{given} is {getattr(self, given)} but {other} is absent; "
                        "give both or neither"
                    )

    def _check_lengths(self) -> None:
        height, width = self.block
        blocks = self.col_block_indices.size
        channels = self.out_features, "one per output channel"
        scheme = (1, "as per_tensor is true") if self.per_tensor else channels
        expected = {
            "bias": channels,
            "weight_scales": scheme,
            "weight_zero_points": scheme,
            "row_block_indices": (self.grid[0] + 1, f"ceil({self.out_features} / {height}) + 1"),
            "weight_values": (
                blocks * height * width,
                f"for the {blocks} {height}x{width} blocks in col_block_indices",
            ),
        }
        for field, (length, reason) in expected.items():
            array = getattr(self, field)
            if array is not None and array.size != length:
                raise StateError(
                    f"{field} has {array.size} values; it must have {length}, {reason}"
                )

    def _check_bounds(self) -> None:
        for field, bounds in (("linear_min", self.linear_min), ("linear_max", self.linear_max)):
            if bounds is not None and bounds.size not in (1, self.out_features):
                raise StateError(
                    f"{field} has {bounds.size} values; it must have 1 or {self.out_features}"
                )
        for stage in ("linear", "output"):
            low, high = getattr(self, f"{stage}_min"), getattr(self, f"{stage}_max")
            if low is not None and high is not None:
                low, high = np.broadcast_arrays(low, high)
                rule = f"at most {stage}_max"
                values.require(low <= high, low, f"{stage}_min", rule, StateError)

    def _check_offsets(self) -> None:
        offsets, blocks = self.row_block_indices, self.col_block_indices.size
        field = "row_block_indices"
        values.require(offsets[:1] == 0, offsets, field, "0", StateError)
        never_falling = np.diff(offsets, prepend=0) >= 0
        values.require(never_falling, offsets, field, "at least the offset before it", StateError)
        if offsets[-1] != blocks:
            raise StateError(
                f"{field} ends at {offsets[-1]}; it must end at {blocks}, "
                "the length of col_block_indices"
            )

    def _check_columns(self) -> None:
        columns, field = self.col_block_indices, "col_block_indices"
        rule = f"a block column from 0 to {self.grid[1] - 1}"
        values.require(columns < self.grid[1], columns, field, rule, StateError)
        order = self.block_order()
        if order is not None:
            fresh = np.append(np.diff(columns[order], prepend=-1) != 0, True)
            fresh[self.row_block_indices] = True
            unique = np.empty(columns.size, bool)
            unique[order] = fresh[:-1]
            values.require(unique, columns, field, "unique in its row, not repeated", StateError)

    def _check_overflow(self) -> None:
        height, width = self.block
        offsets = self.row_block_indices
        blocks = self.weight_values.reshape(-1, height, width)
        zero_points = np.broadcast_to(self.weight_zero_points, self.out_features)
        # Only a row of over 33,025 weights can overflow, so most layers skip the loop.
        for row in np.flatnonzero(np.diff(offsets) > INT32_MAX // (255 * 255 * width)).tolist():
            span = slice(offsets[row], offsets[row + 1])
            starts = self.col_block_indices[span, None].astype(np.int64) * width
            inside = starts + np.arange(width) < self.in_features
            for channel in range(row * height, min((row + 1) * height, self.out_features)):
                weights = blocks[span, channel % height].astype(np.int16) - WEIGHT_OFFSET
                total = int(np.abs(weights - zero_points[channel]).sum(where=inside))
                if 255 * total > INT32_MAX:
                    raise StateError(
                        f"weight_values of output channel {channel} could overflow int32: their "
                        f"magnitudes sum to {total}, and the most allowed is {INT32_MAX // 255}"
                    )


PYTORCH_FIELDS = tuple(LayerState.model_fields)[:12]
DEFAULT_FIELDS = tuple(LayerState.model_fields)[12:]
BOUND_FIELDS = "linear_min", "linear_max", "output_min", "output_max"
_VERSION_2_FIELDS = "dynamic", "dynamic_rule", *BOUND_FIELDS


def _explain(error: Any) -> str:
    if error["type"] == "missing":
        return f"{error['loc'][0]} is required"
    return str(error.get("ctx", {}).get("error", error["msg"]))


def check_chain(layers: Sequence[Any]) -> None:
    """Refuse layers, or states, that cannot run one after another."""
    if not layers:
        raise StateError("layers is empty; a model must have at least one layer")
    for index, (before, after) in enumerate(pairwise(layers), start=1):
        if after.in_features != before.out_features:
            raise StateError(
                f"layers[{index}].in_features is {after.in_features}; it must be "
                f"{before.out_features}, the out_features of the layer before it"
            )
