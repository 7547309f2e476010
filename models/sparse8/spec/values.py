"""Users' numbers and arrays, converted only where nothing is lost."""

import base64
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparse8.errors import Sparse8Error, shown

Array: TypeAlias = NDArray[Any]
Raises: TypeAlias = type[Sparse8Error]

SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
LARGEST_FLOAT = float(np.finfo(np.float32).max)
SCALE_RULE = f"a positive normal float32 ({SMALLEST_NORMAL:.3g} to {LARGEST_FLOAT:.3g})"
_MAX_RANK = 64
ENCODED_DTYPES = (
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)


def numbers(value: Any, field: str, error: Raises) -> Array:
    """`value` as a numeric array of any rank: a number, a list, an array or a PyTorch tensor."""
    if type(value) is np.ndarray and value.dtype.kind in "iuf":
        return value
    if isinstance(value, Mapping):
        return _decoded(value, field, error)
    try:
        if isinstance(value, list | tuple):
            kinds = _kinds_in(value)
            if kinds <= {int, float}:
                return _from_list(value, whole=float not in kinds)
            # NumPy would turn these into numbers, or into a huge array of text.
            for kind in kinds:
                if issubclass(kind, bool | np.bool_ | str | bytes):
                    raise TypeError(f"it holds a {kind.__name__}")
        array = np.asarray(_from_pytorch(value) if hasattr(value, "detach") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as cause:
        raise error(f"{field} is {shown(value)}; it must hold only numbers ({cause})") from None
    if array.dtype.kind not in "iuf":
        found = f"of type {array.dtype}" if isinstance(value, np.ndarray) else shown(value)
        raise error(f"{field} is {found}; it must hold only integers or floats")
    return array


def _from_pytorch(tensor: Any) -> Any:
    # NumPy has no bfloat16, and float32 holds it exactly.
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).detach()


def _kinds_in(items: Sequence[Any]) -> set[type]:
    """The types of the innermost elements of nested lists."""
    for _ in range(_MAX_RANK):
        kinds = set(map(type, items))
        if not kinds & {list, tuple}:
            return kinds
        if not kinds <= {list, tuple}:
            raise TypeError("it mixes lists with other values")
        items = list(chain.from_iterable(items))
    raise TypeError("it is nested too deeply")


def _from_list(items: Sequence[Any], whole: bool) -> Array:
    try:
        return np.array(items, np.int64 if whole else np.float64)
    except OverflowError:
        return np.array(items, np.float64)


def _decoded(value: Mapping[Any, Any], field: str, error: Raises) -> Array:
    if set(value) != {"dtype", "base64"}:
        raise error(f"{field} has the keys {shown(list(value))}; it must have dtype and base64")
    if value["dtype"] not in ENCODED_DTYPES:
        allowed = ", ".join(ENCODED_DTYPES)
        raise error(f"{field}.dtype is {shown(value['dtype'])}; it must be one of {allowed}")
    try:
        data = base64.b64decode(value["base64"], validate=True)
        return np.frombuffer(data, np.dtype(value["dtype"]).newbyteorder("<"))
    except (TypeError, ValueError) as cause:
        raise error(
            f"{field}.base64 is {shown(value['base64'])}; "
            f"it must be the base64 of whole {value['dtype']} values ({cause})"
        ) from None


def require(good: Array, array: Array, field: str, rule: str, error: Raises) -> None:
    """Refuse the first element of `array` where `good` is false."""
    if not good.all():
        at = np.unravel_index(np.argmin(good), good.shape)
        index = f"[{', '.join(map(str, at))}]" if at else ""
        raise error(f"{field}{index} is {shown(array[at])}; it must be {rule}")


def integers(
    value: Any, field: str, dtype: DTypeLike, error: Raises, bounds: tuple[int, int] | None = None
) -> Array:
    """`value` as `dtype`. Whole floats pass; anything that would wrap or round is refused."""
    array = numbers(value, field, error)
    info = np.iinfo(np.dtype(dtype).name)
    low, high = bounds or (int(info.min), int(info.max))
    rule = f"an integer from {low} to {high}"
    if array.dtype.kind == "f":
        wide = array.astype(np.float64, copy=False)
        require((wide >= low) & (wide <= high) & (wide == np.rint(wide)), array, field, rule, error)
    elif array.size and not low <= int(array.min()) <= int(array.max()) <= high:
        require((array >= low) & (array <= high), array, field, rule, error)
    return array.astype(dtype, copy=False)


def as_float32(array: Array) -> Array:
    """Values too large for float32 become infinite, for the caller to refuse."""
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(np.float32, copy=False)


def contiguous_float32(array: Array) -> Array:
    return np.ascontiguousarray(array if array.dtype == np.float32 else as_float32(array))


def finite_floats(value: Any, field: str, error: Raises) -> Array:
    array = numbers(value, field, error)
    floats = as_float32(array)
    require(np.isfinite(floats), array, field, "a finite float32", error)
    return floats


def scales(value: Any, field: str, error: Raises) -> Array:
    array = numbers(value, field, error)
    floats = as_float32(array)
    require(is_scale(floats), array, field, SCALE_RULE, error)
    return floats


def is_scale(floats: Array) -> Array:
    return np.asarray((floats >= SMALLEST_NORMAL) & (floats <= LARGEST_FLOAT))


def single(value: Any, field: str, error: Raises) -> Array:
    """`value` as an array of rank 0. An array of one element passes, as PyTorch saves these."""
    array = numbers(value, field, error)
    if array.size != 1 or isinstance(value, list | tuple | Mapping):
        raise error(f"{field} is {shown(value)}; it must be one number")
    return array.reshape(())


def integer(value: Any, field: str, low: int, high: int, error: Raises) -> int:
    if type(value) is int:
        if low <= value <= high:
            return value
        raise error(f"{field} is {shown(value)}; it must be an integer from {low} to {high}")
    return int(integers(single(value, field, error), field, np.int64, error, (low, high)))


def scale(value: Any, field: str, error: Raises) -> float:
    """One scale, rounded to float32."""
    if type(value) is float and SMALLEST_NORMAL <= value <= LARGEST_FLOAT:
        return float(np.float32(value))
    if type(value) is int and value.bit_length() > 63:
        value = float(value) if value.bit_length() < 1000 else math.inf
    return float(scales(single(value, field, error), field, error))


def boolean(value: Any, field: str, error: Raises) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise error(f"{field} is {shown(value)}; it must be true or false")
    return bool(value)


def choice(value: Any, field: str, allowed: Collection[str], error: Raises) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise error(f"{field} is {shown(value)}; it must be one of {', '.join(allowed)}")
    return value
