"""A parameter as the model uses it, from the tensors that a tool stored in its place."""

import re
from collections.abc import Mapping

import numpy as np

from sparse8.errors import FormatError, shown
from sparse8.formats.lazy_tensor import LazyTensor
from sparse8.spec import values
from sparse8.spec.values import Array

_STORED_WEIGHT = re.compile(
    r"(?:(?P<layer>.*?)\.)??(?:base_layer\.|parametrizations\.)?"
    r"(?:(?P<name>weight|kernel)(?:_orig|_v|_v_orig|_packed|\.original1?|\.bitmask|\._data)?"
    r"|bitmask|qweight)"
)
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original\d?$")


def layer_of(key: str, tensors: Mapping[str, LazyTensor]) -> tuple[str, str] | None:
    """If `key` stores a linear layer's weight: the layer's name, and the weight's key in use."""
    match = _STORED_WEIGHT.fullmatch(key)
    if not match or len(tensors[key].shape) != 2:
        return None
    layer, name = match["layer"], match["name"] or "weight"
    return (layer, f"{layer}.{name}") if layer else (name, name)


def name_in_use(key: str, tensors: Mapping[str, LazyTensor]) -> str:
    """The parameter that `key` helps to store, such as an attention's `in_proj_weight`."""
    for ending, companions in ("_orig", ("_mask", "_u")), ("_v", ("_g",)):
        stem = key.removesuffix(ending)
        if any(stem + companion in tensors for companion in companions):
            key = stem
    return _PARAMETRIZED.sub(r"\1", key)


class EffectiveWeights:
    """Reads parameters, and remembers which tensors that took."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._tensors = tensors
        self.used: set[str] = set()
        self.grid: tuple[Array, Array] | None = None
        """The scales and zero points of the last int8 weight read, if each spans whole rows."""

    def has(self, key: str) -> bool:
        return self._main(key) is not None

    def describe(self, key: str) -> tuple[tuple[int, ...], str]:
        """The shape and stored type, without reading the values."""
        main = self._main(key)
        assert main
        if main.endswith("bitmask"):
            stem = main.removesuffix("bitmask")
            shape = tuple(map(int, self._take(f"{stem}shape").ravel()))
            return shape, self._tensors.get(f"{stem}compressed", self._tensors[main]).dtype
        return self._tensors[main].shape, self._tensors[main].dtype

    def read(self, key: str) -> Array:
        """As float32."""
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            array = self._computed(key)
            is_quantized = array.dtype == np.int8 or "float8" in self.describe(key)[1]
            if is_quantized and f"{key}_scale" in self._tensors:
                return self._dequantized(array, key)
        if array.dtype.kind != "f":
            raise FormatError(
                f"{shown(key)} holds {array.dtype}; it must hold floats, "
                f"or int8 with {shown(f'{key}_scale')} beside it"
            )
        return values.as_float32(array)

    def _main(self, key: str) -> str | None:
        """The stored tensor that tells the form. A saved module's plain one may be stale."""
        owner, dot, name = key.rpartition(".")
        parametrized = f"{owner}{dot}parametrizations.{name}"
        forms = [f"{parametrized}.original", f"{parametrized}.original1", f"{key}_orig"]
        forms += [f"{key}_v_orig", f"{key}_v"] if f"{key}_g" in self._tensors else []
        forms += [f"{key}.bitmask", key, f"{key}_packed", f"{owner}{dot}base_layer.{name}"]
        if name == "weight":
            forms += [f"{owner}{dot}bitmask", f"{owner}{dot}qweight", f"{key}._data"]
        forms += [f"{key}_v", f"{key}_v_orig"] if name in ("weight", "kernel") else []
        return next((form for form in forms if form in self._tensors), None)

    def _computed(self, key: str) -> Array:
        main = self._main(key)
        self.used.add(key)
        if main is None or main == key:
            return self._take(key)
        stem, _, ending = main.rpartition(".")
        if ending == "bitmask":
            return self._unmasked(main.removesuffix(ending))
        if ending == "original1":
            return _weight_norm(self._take(f"{stem}.original0"), self._take(main), key)
        if ending == "original" and f"{stem}.0._u" in self._tensors:
            u, v = self._take(f"{stem}.0._u"), self._take(f"{stem}.0._v")
            return _spectral_norm(self._take(main), u, v, key)
        if main in (f"{key}_v", f"{key}_v_orig"):
            return _weight_norm(self._take(f"{key}_g"), self._computed(f"{key}_v"), key)
        if main == f"{key}_orig" and f"{key}_u" in self._tensors:
            u, v = self._take(f"{key}_u"), self._take(f"{key}_v")
            return _spectral_norm(self._take(main), u, v, key)
        if main == f"{key}_orig":
            unpruned, mask = self._take(main), self._take(f"{key}_mask")
            _require(mask.shape == unpruned.shape, key)
            return np.asarray(unpruned * mask)
        if ending == "original":
            advice = "call the sparsifier's squash_mask(), or remove_parametrizations"
        elif stem.endswith("base_layer"):
            advice = "merge the adapter, as with merge_and_unload()"
        else:
            advice = "unpack it to floats or to int8"
        raise FormatError(
            f"{shown(main)} is not the weight that the model uses; before saving, {advice}"
        )

    def _take(self, key: str) -> Array:
        if key not in self._tensors:
            raise FormatError(f"the file lacks {shown(key)}, which the tensors beside it need")
        self.used.add(key)
        array = self._tensors[key].read()
        return values.as_float32(array) if array.dtype.kind == "f" else array

    def _unmasked(self, stem: str) -> Array:
        """compressed-tensors keeps a bit for each weight, and the values whose bits are set."""
        shape = tuple(map(int, self._take(f"{stem}shape").ravel()))
        bits, kept = self._take(f"{stem}bitmask"), self._take(f"{stem}compressed")
        self.used.add(f"{stem}row_offsets")  # the bits imply them
        is_packed = len(shape) == 2 and bits.shape == (shape[0], (shape[1] + 7) // 8)
        _require(is_packed and bits.dtype == np.uint8 and shape[1] > 0, f"{stem}bitmask")
        mask = np.unpackbits(bits, axis=1, count=shape[1], bitorder="little").view(bool)
        _require(np.count_nonzero(mask) == kept.size, f"{stem}bitmask")
        dense = np.zeros(shape, kept.dtype)
        dense[mask] = kept.ravel()
        return dense

    def _dequantized(self, weight: Array, key: str) -> Array:
        """One scale serves the tensor, a row, or an equal share of a row."""
        scales, zero_key = self._take(f"{key}_scale"), f"{key}_zero_point"
        zeros = self._take(zero_key) if zero_key in self._tensors else np.zeros_like(scales)
        _require(weight.ndim == 2 and zeros.size == scales.size > 0, key)
        rows = 1 if scales.size == 1 else len(weight)
        _require(scales.size == 1 or len(scales) == rows, key)
        scales, zeros = scales.reshape(rows, -1, 1), zeros.reshape(rows, -1, 1)
        groups = scales.shape[1]
        _require(weight.size > 0 and weight.shape[1] % groups == 0, key)
        if groups == 1 and weight.dtype == np.int8:
            self.grid = scales.ravel(), zeros.ravel()
        grouped = weight.reshape(len(weight), groups, -1).astype(np.float32)
        return values.as_float32((grouped - zeros) * scales).reshape(weight.shape)


def _weight_norm(length: Array, direction: Array, key: str) -> Array:
    """The norm runs over each axis on which `length` has one value."""
    shape = length.shape or (1,) * direction.ndim
    _require(len(shape) == direction.ndim and sum(size > 1 for size in shape) <= 1, key)
    _require(all(size in (1, full) for size, full in zip(shape, direction.shape, strict=True)), key)
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    squares = np.square(direction, dtype=np.float64).sum(axis=axes, keepdims=True)
    return np.asarray(direction * (length / np.sqrt(squares)))


def _spectral_norm(weight: Array, u: Array, v: Array, key: str) -> Array:
    matrix = weight if weight.shape == u.shape + v.shape else weight.T
    _require(matrix.shape == u.shape + v.shape and u.ndim == v.ndim == 1, key)
    return np.asarray(weight / (u @ matrix @ v))


def _require(fits: object, key: str) -> None:
    if not fits:
        raise FormatError(f"the tensors that make up {shown(key)} don't fit together in shape")
