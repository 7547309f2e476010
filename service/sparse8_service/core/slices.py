"""Runs a large call on a chain a slice of rows at a time, which bounds its working memory."""

import numpy as np

from sparse8.errors import TensorError
from sparse8.runtime import Model, Plan
from sparse8.spec import Array

SLICE_BYTES = 2**24


def rows_a_slice(model: Model, plan: Plan, bytes_a_row: int) -> int:
    """0 if a layer chooses one pair from all the rows, so that they must run together."""
    if all(layer.call.input_qparams or layer.call.by_row for layer in plan.layers):
        return max(1, SLICE_BYTES // (bytes_a_row + 4 * model.out_features))
    return 0


def execute_in_slices(model: Model, x: Array, plan: Plan, step: int) -> Array:
    """What `model.execute` gives."""
    flat = x.reshape(-1, model.in_features)
    y = np.empty((len(flat), model.out_features), plan.output_dtype)
    for start in range(0, len(flat), step):
        try:
            y[start : start + step] = model.execute(flat[start : start + step], plan)
        except TensorError as error:
            raise TensorError(f"counting from row {start}, {error}") from None
    return y.reshape(*x.shape[:-1], model.out_features)
