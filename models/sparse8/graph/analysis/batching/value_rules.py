"""Operators that compute. Along the tokens, each may ignore only padding of a certain value."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from sparse8.graph.analysis.batching.facts import (
    BATCH,
    TOKENS,
    Facts,
    Operands,
    Rule,
    Shape,
    Size,
    Symbol,
    UnprovableError,
    bare,
    constant_size,
    each_symbol,
    product,
    symbols_of,
)
from sparse8.graph.node import Linear

Known = float | None
#: Scores this low get no attention, and BERT's first masks used no lower one.
_MASKED = -1e4
#: No real activation is this low.
_LOWEST = -1e9
#: From this opset on, Softmax has one axis and not all from its own on.
_ONE_AXIS_OPSET = 13


def _is_masked(value: Known) -> bool:
    return value is not None and value <= _MASKED


def _add(first: Known, second: Known) -> Known:
    if first is not None and second is not None:
        return first + second
    return -math.inf if _is_masked(first) or _is_masked(second) else None


def _if_all_known(function: Callable[..., float]) -> Callable[..., Known]:
    return lambda *values: None if None in values else float(function(*values))


def _if_finite(function: Callable[..., float]) -> Callable[..., Known]:
    """An infinity may stand for any masked score."""
    known = _if_all_known(function)
    return lambda *values: None if -math.inf in values else known(*values)


#: The value at padding, from the operands' values there.
_AT_PADDING: dict[str, Callable[..., Known]] = {
    "Add": _add,
    "Sub": _if_finite(operator.sub),
    "Mul": lambda a, b: 0.0 if 0 in (a, b) else _if_finite(operator.mul)(a, b),
    "And": lambda a, b: 0.0 if 0 in (a, b) else _if_all_known(min)(a, b),
    "Or": lambda a, b: 1.0 if 1 in (a, b) else _if_all_known(max)(a, b),
    "Not": _if_all_known(operator.not_),
    "Neg": _if_finite(operator.neg),
    "IsNaN": _if_all_known(math.isnan),
    "Where": lambda condition, a, b: None if condition is None else a if condition else b,
    "Equal": _if_finite(operator.eq),
    "Greater": _if_finite(operator.gt),
    "GreaterOrEqual": _if_finite(operator.ge),
    "Less": _if_finite(operator.lt),
    "LessOrEqual": _if_finite(operator.le),
}
_OTHER_ELEMENTWISE = (
    *("Abs", "Ceil", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
    *("HardSwish", "IsInf", "LeakyRelu", "Log", "Max", "Min", "Mish", "Mod", "Pow", "PRelu"),
    *("Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign"),
    *("Sqrt", "Sum", "Swish", "Tanh", "Xor"),
    *(f"com.microsoft.{name}" for name in ("BiasGelu", "FastGelu", "QuickGelu")),
    *(f"com.microsoft.QLinear{name}" for name in ("Add", "Mul", "Sigmoid", "LeakyRelu")),
)
#: Each works on the items of its first input's axis 0, one at a time.
_BY_SAMPLE = (
    *("AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization"),
    *("InstanceNormalization", "MaxPool"),
    "ai.onnx.ml.OneHotEncoder",
)


def _combined(operands: Operands, parts: Sequence[Facts], value: Callable[..., Known]) -> Facts:
    """Broadcast together. `value` gives an entry from the parts', which may be unknown."""
    shape = list(operands.broadcast(*(each.shape for each in parts)))
    for axis in range(-len(shape), 0):
        if shape[axis].count(TOKENS) == 1:
            padding = value(*(_at_padding(each, axis) for each in parts))
            (shape[axis],) = each_symbol([shape[axis]], partial(_padded_with, padding))
    sees_padding = any(each.sees_padding for each in parts)
    return Facts(tuple(shape), sees_padding, value(*(each.fill for each in parts)))


def _padded_with(padding: Known, symbol: Symbol) -> Symbol:
    return replace(symbol, padding=padding) if symbol == TOKENS else symbol


def _at_padding(x: Facts, axis: int) -> Known:
    tokens = [each for each in symbols_of(x.shape[axis:][:1]) if each == TOKENS]
    has_axis = len(x.shape) >= -axis and len(tokens) == 1
    return tokens[0].padding if has_axis and x.fill is None else x.fill


def _unknown(*values: Known) -> Known:
    return None


def _elementwise(operands: Operands) -> Facts:
    given = [each for each in operands.facts if each]
    if any(each.depends_on_batch for each in given):
        # Exporters take the shape of such a result, to broadcast indices.
        return Facts(operands.broadcast(*(each.shape for each in given)), is_opaque=True)
    value = _AT_PADDING.get(operands.node.operator, _unknown)
    # Arithmetic on narrow integers wraps around.
    if operands.graph.dtype(operands.node.writes[0]).startswith(("uint", "int8", "int16")):
        value = _unknown
    return _combined(operands, operands.data(), value)


def _cast(operands: Operands) -> Facts:
    dtype = operands.graph.dtype(operands.node.writes[0])

    def value(x: Known) -> Known:
        if x is not None and dtype == "bool":
            return float(bool(x))
        return x if x in (0, 1) or (dtype.startswith("float") and _is_masked(x)) else None

    return _combined(operands, operands.data(), value)


def _with_constants(operands: Operands) -> Facts:
    """The first input's shape, for an operator whose others are the same for every sample."""
    x, *others = operands.data()
    if any(each.symbols for each in others) or operands.node.attribute("training_mode", 0):
        raise UnprovableError
    return Facts(bare(x.shape), any(each.sees_padding for each in (x, *others)))


def _across(x: Facts, axes: Iterable[int], ignores: Callable[[Known], bool] | None = None) -> bool:
    """For an operator that mixes values along these axes: whether it sees padding."""
    symbols = symbols_of(x.shape[axis] for axis in axes)
    if BATCH in symbols:
        raise UnprovableError
    tokens = (each for each in symbols if each == TOKENS)
    return x.sees_padding or not all(ignores and ignores(each.padding) for each in tokens)


def _linear(operands: Operands) -> Facts:
    node, (x,) = operands.node, operands.data()
    if not isinstance(node, Linear):
        raise UnprovableError
    return Facts((*bare(x.shape[:-1]), constant_size(node.out_features)), _across(x, [-1]))


def _matmul(operands: Operands) -> Facts:
    return _product(operands, *operands.data())


def _product(operands: Operands, left: Facts, right: Facts) -> Facts:
    if len(left.shape) < 2 or len(right.shape) < 2:
        raise UnprovableError
    # Zeros on either side keep padding out of the sums.
    crossings = _across(left, [-1], _is_zero), _across(right, [-2], _is_zero)
    mixes_padding = all(crossings) if left.shape[-1] == right.shape[-2] else any(crossings)
    leading = operands.broadcast(left.shape[:-2], right.shape[:-2])
    shape = *leading, *bare([left.shape[-2], right.shape[-1]])
    return Facts(shape, left.sees_padding or right.sees_padding or mixes_padding)


def _gemm(operands: Operands) -> Facts:
    left, right, *addend = operands.data()
    left = replace(left, shape=left.shape[:: -1 if operands.node.attribute("transA", 0) else 1])
    right = replace(right, shape=right.shape[:: -1 if operands.node.attribute("transB", 0) else 1])
    return _combined(operands, [_product(operands, left, right), *addend], _unknown)


def _is_zero(value: Known) -> bool:
    return value == 0


def _is_lowest(value: Known) -> bool:
    return value is not None and value <= _LOWEST


def _softmax(operands: Operands) -> Facts:
    (x,), has_one_axis = operands.data(), operands.graph.opset >= _ONE_AXIS_OPSET
    first = operands.axis(len(x.shape), -1 if has_one_axis else 1)
    axes = range(first, first + 1 if has_one_axis else len(x.shape))
    found = _weights(x, axes)
    return found if operands.node.operator == "Softmax" else replace(found, shape=bare(x.shape))


def _weights(scores: Facts, axes: Sequence[int]) -> Facts:
    sees_padding, shape = _across(scores, axes, _is_masked), list(bare(scores.shape))
    for axis in () if sees_padding else axes:
        (shape[axis],) = each_symbol([shape[axis]], partial(_padded_with, 0.0))
    return Facts(tuple(shape), sees_padding)


def _attention(operands: Operands) -> Facts:
    """ONNX's operator, with four axes and no cache."""
    queries, keys, values, *mask = operands.data()
    if len(mask) > operands.has(3) or len(queries.shape) != 4 or operands.node.writes[1:]:
        raise UnprovableError
    keys = replace(keys, shape=(*keys.shape[:2], *keys.shape[:1:-1]))
    scores = _product(operands, queries, keys)
    is_condition = operands.graph.dtype(operands.node.operands(4)[3]) == "bool"
    if mask:
        masked = (lambda _, kept: -math.inf if kept == 0 else None) if is_condition else _add
        scores = _combined(operands, [scores, *mask], masked)
    found = _product(operands, _weights(scores, [-1]), values)
    is_plain = operands.graph.has_defaults(operands.node, but=["scale"])
    return replace(found, sees_padding=found.sees_padding or not is_plain)


def _normalization(operands: Operands) -> Facts:
    x = _with_constants(operands)
    axes = range(operands.axis(len(x.shape), -1), len(x.shape))
    return replace(x, sees_padding=_across(x, axes))


def _cumulative_sum(operands: Operands) -> Facts:
    """Padding comes last, so only a sum from the end meets it first."""
    x, is_reversed = operands[0].as_data(), operands.node.attribute("reverse", 0)
    (axis,) = operands.numbers(1)
    is_safe = not is_reversed and x.shape[axis] == (TOKENS,)
    return Facts(bare(x.shape), _across(x, [axis], lambda _: is_safe))


def _reduction(ignores: Callable[[Known], bool] | None, operands: Operands) -> Facts:
    x, node = operands[0].as_data(), operands.node
    every = range(len(x.shape))
    if node.operator.startswith("Arg"):
        axes = [operands.axis(len(x.shape))]
    else:
        axes = [every[axis] for axis in operands.numbers(1, "axes")]
        axes = axes or ([] if node.attribute("noop_with_empty_axes", 0) else list(every))
    sizes: list[Size] = [() if axis in axes else x.shape[axis] for axis in every]
    kept = [sizes[axis] for axis in every if node.attribute("keepdims", 1) or axis not in axes]
    return Facts(bare(kept), _across(x, axes, ignores))


def _by_sample(operands: Operands) -> Facts:
    node, parts = operands.node, operands.data()
    x, declared = _with_constants(operands), operands.graph.shape(node.writes[0])
    if x.shape[:1] != ((BATCH,),) or len(x.shape) < 2 or not declared:
        raise UnprovableError
    shape: Shape = tuple(
        constant_size(size) if isinstance(size, int) else operands.unknown_size(axis)
        for axis, size in enumerate(declared[1:])
    )
    return Facts(((BATCH,), *shape), _across(parts[0], range(1, len(x.shape))) or x.sees_padding)


def _pick_features(operands: Operands) -> Facts:
    """scikit-learn's classifiers pick each label from a constant, into one row."""
    classes, index = operands.data()
    if len(classes.shape) == 1 and not classes.symbols:
        return Facts(((), product(*bare(index.shape))), index.sees_padding)
    return _by_sample(operands)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_AT_PADDING, *_OTHER_ELEMENTWISE), _elementwise),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "BatchNormalization"), _with_constants),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "LpNormalization"), _normalization),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2"), partial(_reduction, _is_zero)),
    **dict.fromkeys(("ReduceMean", "ReduceMin", "ArgMax", "ArgMin"), partial(_reduction, None)),
    **dict.fromkeys(_BY_SAMPLE, _by_sample),
    **{f"ai.onnx.ml.{name}": _with_constants for name in ("Binarizer", "Imputer", "Scaler")},
    "ai.onnx.ml.Normalizer": _normalization,
    "ai.onnx.ml.ArrayFeatureExtractor": _pick_features,
    "ReduceMax": partial(_reduction, _is_lowest),
    "Cast": _cast,
    "CumSum": _cumulative_sum,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Attention": _attention,
    "sparse8.Linear": _linear,
}
