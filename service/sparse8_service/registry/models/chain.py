"""A chain of layers, as the service runs it."""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sparse8.errors import TensorError, shown
from sparse8.runtime import Model, Plan
from sparse8.spec import Array, ChainState
from sparse8_service.process.settings import Settings
from sparse8_service.registry.models.interface import CallPlan, PackedModel, Tensors
from sparse8_service.registry.signature import DATATYPE_OF, DTYPES, INPUT, OUTPUT
from sparse8_service.registry.summaries import LayerSummary

#: The datatypes that a chain takes, and the seconds that one value's cast to float32 takes.
_CAST_SECONDS = {"UINT8": 0.0, "INT8": 0.0, "FP16": 4e-9, "FP32": 0.0, "FP64": 2e-9}
_CAST_SECONDS_BY_DTYPE = {DTYPES[datatype]: each for datatype, each in _CAST_SECONDS.items()}
#: A call that needs more working memory runs in slices of rows.
_SLICE_BYTES = 2**24
_QPARAMS_BYTES = 24


class PackedChain(PackedModel):
    has_exact_cost = True

    def __init__(self, state: ChainState, _: Settings) -> None:
        super().__init__(state)
        self._model = model = Model.from_state(state)
        self.nbytes = model.nbytes
        self.layers = [
            LayerSummary.of(layer, packed.nbytes)
            for layer, packed in zip(state, model.layers, strict=True)
        ]
        hidden = [layer.out_features for layer in state.layers[:-1]]
        self._hidden_row_bytes = 4 * max(hidden, default=0)
        # A layer holds its input as floats and as bytes, each row's qparams, and its output.
        inputs = [model.in_features, *(5 * features for features in hidden)]
        self._row_bytes = _QPARAMS_BYTES + max(
            size + 4 * features for size, features in zip(inputs, [*hidden, 0], strict=True)
        )

    def plan(
        self, inputs: Mapping[str, Array], parameters: Mapping[str, Any], outputs: Collection[str]
    ) -> CallPlan:
        x = self._checked_input(inputs)
        if outputs:
            self._check_outputs(outputs)
        return self._plan(x, self._model.plan(x.dtype, **parameters))

    def _plan(self, x: Array, checked: Plan) -> CallPlan:
        rows = x.size // self._model.in_features
        working_bytes = rows * self._working_row_bytes(x)
        if working_bytes > _SLICE_BYTES and _has_independent_rows(checked):
            working_bytes = _SLICE_BYTES
        return CallPlan(
            {INPUT: x},
            checked,
            x.shape[:-1],
            rows,
            merge_key=True if working_bytes < _SLICE_BYTES else None,
            output_bytes=rows * self._model.out_features * checked.output_dtype.itemsize,
            working_bytes=working_bytes,
            hidden_bytes=rows * self._hidden_row_bytes,
            output_qparams={OUTPUT: checked.output_qparams} if checked.output_qparams else {},
        )

    def cost(self, plans: Sequence[CallPlan]) -> float:
        rows, cast_seconds = 0, 0.0
        for plan in plans:
            x = plan.inputs[INPUT]
            rows += plan.rows
            cast_seconds += _CAST_SECONDS_BY_DTYPE[x.dtype] * x.size
        return self._model.cost(rows) + cast_seconds

    def slice_rows(self, plan: CallPlan, share: float) -> int:
        """Only memory decides: each slice reads all the weights again."""
        if plan.working_bytes < _SLICE_BYTES or not _has_independent_rows(plan.checked):
            return plan.rows
        row_bytes = self._working_row_bytes(plan.inputs[INPUT]) + 4 * self._model.out_features
        return max(1, _SLICE_BYTES // row_bytes)

    def slice(self, plan: CallPlan, start: int, stop: int) -> CallPlan:
        x = plan.inputs[INPUT].reshape(-1, self._model.in_features)
        return self._plan(x[start:stop], plan.checked)

    def run(
        self, plans: Sequence[CallPlan], seconds: float, cancelled: threading.Event | None
    ) -> Sequence[Tensors | Exception]:
        if len(plans) == 1:
            return [{OUTPUT: self._model.execute(plans[0].inputs[INPUT], plans[0].checked)}]
        merged = self._model.execute_merged([(plan.inputs[INPUT], plan.checked) for plan in plans])
        return [y if isinstance(y, Exception) else {OUTPUT: y} for y in merged]

    def _working_row_bytes(self, x: Array) -> int:
        is_cast = _CAST_SECONDS_BY_DTYPE[x.dtype]
        return self._row_bytes + (4 * self._model.in_features if is_cast else 0)

    def _checked_input(self, inputs: Mapping[str, Array]) -> Array:
        if len(inputs) != 1:
            raise TensorError(f"the inputs are {shown(list(inputs))}; the model takes [{INPUT!r}]")
        x = inputs.get(INPUT)
        if x is None:
            raise TensorError(f"inputs[0].name is {shown(*inputs)}; it must be {INPUT!r}")
        if x.dtype not in _CAST_SECONDS_BY_DTYPE:
            raise TensorError(
                f"inputs[0].datatype is {shown(DATATYPE_OF.get(x.dtype, x.dtype.name))}; "
                f"it must be one of {', '.join(_CAST_SECONDS)}"
            )
        if not x.ndim or x.shape[-1] != self._model.in_features:
            raise TensorError(
                f"inputs[0].shape is {list(x.shape)}; "
                f"its last size must be {self._model.in_features}, the model's in_features"
            )
        return x


def _has_independent_rows(checked: Plan) -> bool:
    """False if a layer chooses one scale from all the rows."""
    return all(layer.call.input_qparams or layer.call.by_row for layer in checked.layers)
