"""A packed sparse int8 linear layer, and the call."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np

from sparse8.errors import TensorError
from sparse8.kernels import constants
from sparse8.kernels.packed_layer import FLIP_INT8, FLIP_UINT8, PackedLayer
from sparse8.kernels.planner import ALONE, Usage
from sparse8.kernels.stages import dynamic_quantization, quantize
from sparse8.kernels.threads import THREAD_POOL
from sparse8.runtime import quantization
from sparse8.runtime.immutable import Immutable
from sparse8.runtime.plans import LayerPlan, PlanCache
from sparse8.spec import values
from sparse8.spec.dense import state_from_dense
from sparse8.spec.state import BOUND_FIELDS, WEIGHT_OFFSET, LayerState
from sparse8.spec.values import Array


class SparseLinear(Immutable):
    """`x @ weight.T + bias` for pruned int8 weights, packed once. Threads may share one."""

    __module__ = "sparse8"  # the name that pickles keep

    def __init__(self, state: Any, *, _usage: Usage = ALONE) -> None:
        state = LayerState.parse(state)
        self.in_features, self.out_features = state.in_features, state.out_features
        self.block, self.sparsity = state.block, state.sparsity
        self.defaults = state.defaults
        self._grid, self._row_shape = state.grid, (state.out_features,)
        self._per_tensor, self._has_bias = state.per_tensor, state.bias is not None
        self._zero_points: Array = state.weight_zero_points.copy()
        self._bounds = deepcopy({name: getattr(state, name) for name in BOUND_FIELDS})
        self._plans = PlanCache([self.defaults])
        self.packed = PackedLayer(state, usage=_usage)

    @classmethod
    def from_state(cls, state: Any) -> Self:
        """From a mapping of the state's fields, or PyTorch's 12-tuple."""
        return cls(state)

    @classmethod
    def from_dense(
        cls,
        weight_int8: Any,
        scales: Any,
        zero_points: Any = 0,
        bias: Any = None,
        block: tuple[int, int] = (1, 4),
        **defaults: Any,
    ) -> Self:
        """From an int8 `[out, in]` matrix. Blocks that hold only the zero point are dropped."""
        return cls(state_from_dense(weight_int8, scales, zero_points, bias, block, **defaults))

    def __call__(self, x: Any, /, **parameters: Any) -> Array:
        """Apply it to `[..., in_features]`. docs/reference/library.md has the parameters."""
        if type(x) is not np.ndarray:
            x = values.numbers(x, "the input", TensorError)
        return self.execute(x, self._plans.plan(x.dtype, parameters).layers[0])

    def execute(self, x: Array, plan: LayerPlan) -> Array:
        """The call, with its parameters already resolved for `x`'s type."""
        data, table, rows = self._quantized(x, plan)
        return self._multiply(data, table, plan, x.shape[:-1] + self._row_shape, rows)

    @staticmethod
    def execute_together(
        x: Array, layers: Sequence["SparseLinear"], plans: Sequence[LayerPlan]
    ) -> list[Array]:
        """Layers that read one input. Neighbours that quantize it alike do so once."""
        outputs, last_key = [], None
        for layer, plan in zip(layers, plans, strict=True):
            if (layer.in_features, plan.input_key) != last_key:
                data, table, rows = layer._quantized(x, plan)
                last_key = layer.in_features, plan.input_key
            given = table if plan.is_dynamic else plan.quantization
            outputs.append(
                layer._multiply(data, given, plan, x.shape[:-1] + layer._row_shape, rows)
            )
        return outputs

    def execute_merged(self, inputs: Sequence[Array], plans: Sequence[LayerPlan]) -> list[Array]:
        """Several calls as one. Their plans must agree on the input and output types."""
        data, tables, counts = zip(*map(self._quantized, inputs, plans), strict=True)
        rows = sum(counts)
        # Joining records as bytes spares NumPy a slow comparison of their types.
        table = b"".join(
            each.tobytes() * (count // len(each))
            for each, count in zip(tables, counts, strict=True)
        )
        if table == tables[0][:1].tobytes() * rows:
            table = table[: tables[0].itemsize]
        merged = self._multiply(
            np.concatenate(data, axis=None),
            np.frombuffer(table, tables[0].dtype),
            plans[0],
            (rows, self.out_features),
            rows,
        )
        outputs, start = [], 0
        for x, count in zip(inputs, counts, strict=True):
            outputs.append(merged[start : start + count].reshape(*x.shape[:-1], self.out_features))
            start += count
        return outputs

    def _quantized(self, x: Array, plan: LayerPlan) -> tuple[Array, Array, int]:
        """The input as contiguous bytes, its quantization (one record, or one a row), its rows."""
        if not x.ndim or x.shape[-1] != self.in_features:
            raise TensorError(
                f"the input has shape {list(x.shape)}; its last dimension must be "
                f"{self.in_features}, the layer's in_features"
            )
        rows = x.size // self.in_features
        if plan.call.input_dtype is not np.float32:
            return np.ascontiguousarray(x), plan.quantization, rows

        real, table = values.contiguous_float32(x), plan.quantization
        data = np.empty(x.size, np.uint8)
        if not rows:
            return data, table, rows
        if plan.call.input_qparams:
            failed = quantize.quantize.call(real, x.size, *plan.call.input_qparams, 0, data)
        else:
            by_row, threads = (
                plan.call.by_row,
                THREAD_POOL.threads_for(x.size * dynamic_quantization.SECONDS_A_VALUE),
            )
            table = np.empty(rows if by_row else 1, table.dtype)
            failed = dynamic_quantization.quantizer()(
                real, rows, self.in_features, by_row, plan.call.options, plan.quantization, table,
                data, THREAD_POOL.mailbox, threads,
            )  # fmt: skip
        if failed:
            values.finite_floats(x, "input", TensorError)
        return data, table, rows

    def _multiply(
        self, data: Array, table: Array, plan: LayerPlan, shape: tuple[int, ...], rows: int
    ) -> Array:
        out = np.empty(shape, plan.call.output_dtype)
        flip = FLIP_INT8 if plan.call.input_dtype is np.int8 else FLIP_UINT8
        if rows and (status := self.packed.multiply(data, flip, table, plan.datatype, out, rows)):
            self._raise_for_status(status, table, plan, out)
        return out

    def _raise_for_status(self, status: int, table: Array, plan: LayerPlan, out: Array) -> None:
        if status == constants.OUTPUT_NOT_FINITE:
            rule = "finite, but these scales and biases overflow float32"
            values.require(np.isfinite(out), out, "output", rule, TensorError)
            return  # only padding overflowed, and nothing reads that
        for row in table:
            output_scale = row["output_scale"] if plan.datatype < constants.FP32 else None
            quantization.requantization_scales(row["input_scale"], self._scales, output_scale)
        raise AssertionError(f"the kernel's status {status} has no cause")

    @property
    def _scales(self) -> Array:
        return self.packed.scales[: len(self._zero_points)]

    @property
    def nbytes(self) -> int:
        """The memory that the packed layer takes, all layouts counted."""
        return self.packed.nbytes + self._zero_points.nbytes

    def cost(self, rows: int) -> float:
        """Roughly how many seconds one thread needs for `rows` rows, with float input and GELU."""
        return self.packed.cost(rows)

    def to_dense(self) -> Array:
        """The int8 `[out, in]` matrix. Absent blocks hold their row's zero point."""
        dense = np.empty((self.out_features, self.in_features), np.int8)
        dense[:] = self._zero_points[:, None]
        for channels, features, weights in self.packed.entries(1):
            np.add.at(dense.reshape(-1), channels * self.in_features + features, weights)
        return dense

    def to_state(self) -> dict[str, Any]:
        """The state's fields, with blocks in order and those that are all real zero dropped."""
        (height, width), (block_rows, block_columns) = self.block, self._grid
        zeros = np.zeros((block_rows, height, 1), np.uint8)
        zeros.reshape(-1)[: self.out_features] = self._zero_points.view(np.uint8) ^ WEIGHT_OFFSET
        places, blocks = [], []
        for channels, features, weights in self.packed.entries(height):
            place = channels // height * block_columns + features // width
            kept, block = np.unique(place, return_inverse=True)
            stored = np.repeat(zeros[kept // block_columns], width, axis=2).reshape(-1)
            slot = (block * height + channels % height) * width + features % width
            np.add.at(stored, slot, weights.view(np.uint8))
            places.append(kept)
            blocks.append(stored)
        rows, columns = np.divmod(np.concatenate(places), block_columns)
        optional = self.defaults._asdict() | deepcopy(self._bounds)
        return {
            "serialization_version": 2,
            "bias": self.packed.biases[: self.out_features].copy() if self._has_bias else None,
            "out_features_block_size": height,
            "in_features_block_size": width,
            "weight_scales": self._scales.copy(),
            "weight_zero_points": self._zero_points.copy(),
            "per_tensor": self._per_tensor,
            "row_block_indices": np.searchsorted(rows, np.arange(block_rows + 1)).astype(np.int32),
            "col_block_indices": columns.astype(np.int32),
            "weight_values": np.concatenate(blocks),
            "out_features": self.out_features,
            "in_features": self.in_features,
        } | {name: value for name, value in optional.items() if value is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        # The packed form holds addresses, so copies and pickles go by way of the state.
        return type(self).from_state, (self.to_state(),)

    def __repr__(self) -> str:
        return (
            f"SparseLinear(in_features={self.in_features}, out_features={self.out_features}, "
            f"block={self.block}, sparsity={self.sparsity:.3f})"
        )
