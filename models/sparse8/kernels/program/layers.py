"""The instructions that have weights: int8 and float layers, and layer norm."""

import numpy as np

from sparse8.kernels import driver
from sparse8.kernels.compiler.jit import Stage, inlined
from sparse8.kernels.compiler.pointers import (
    Floats,
    aligned_zeros,
    invoke,
    local,
    local_record,
    record_at,
    retyped,
)
from sparse8.kernels.compiler.vector import load, store, store_first
from sparse8.kernels.constants import FP32, MAX_TILE, OK, WIDE
from sparse8.kernels.operators.float_panels import SPARE_ROWS, TILE, multiply_panel
from sparse8.kernels.operators.layer_norm import NormJob, normalize_rows
from sparse8.kernels.packed_layer import FLIP_UINT8, PackedLayer
from sparse8.kernels.program.instructions import Operation, Task, bytes_of, floats_of, width_of
from sparse8.kernels.stages.activations import NONE, RELU
from sparse8.kernels.stages.dynamic_quantization import QuantizeJob, each_row
from sparse8.kernels.structs import LayerRecord, RowQuantization
from sparse8.spec.values import Array

_new_quantize_job, _new_norm_job = local_record(QuantizeJob), local_record(NormJob)
_as_layer, _as_quantization = record_at(LayerRecord), record_at(RowQuantization)
_PRODUCT_FLOATS = (MAX_TILE + SPARE_ROWS) * TILE
_SECONDS_A_FLOAT_WEIGHT = 25e-12
#: They stay in the first-level cache until they are quantized.
_SMOOTHED_ROWS = 8


def quantize(template: Array, options: int, features: int) -> Operation:
    """x, and perhaps SmoothQuant's shifts and gains -> bytes, and a `RowQuantization` for each row.

    Those are like `template`, but for the input's scale and zero point.
    """
    return Operation(
        "quantize",
        _quantize,
        (each_row.address,),
        options,
        constants=(template,),
        scratch_bytes=lambda _: 4 * _SMOOTHED_ROWS * features,
    )


@inlined
def _smooth(x: Floats, rows: int, width: int, shifts: Floats, gains: Floats, out: Floats) -> None:
    whole = width & -WIDE
    for row in range(0, rows * width, width):
        for at in range(0, whole, WIDE):
            centred = load(x + (row + at), WIDE) - load(shifts + at, WIDE)
            store(out + (row + at), centred * load(gains + at, WIDE))
        for at in range(whole, width):
            out[row + at] = (x[row + at] - shifts[at]) * gains[at]


@Stage
def _quantize(tasks: Task) -> int:
    task, instruction, jobs = tasks[0], tasks[0].instruction[0], _new_quantize_job()
    job, last, width = jobs[0], instruction.operand_count - 1, width_of(tasks, 1)
    job.options, job.features = instruction.code, width
    job.template, is_smoothed = _as_quantization(bytes_of(tasks, 0)), last > 3
    at_once, status = _SMOOTHED_ROWS if is_smoothed else task.rows, OK
    for first in range(0, task.rows, at_once):
        job.claimed, job.rows = 0, min(at_once, task.rows - first)
        job.x = floats_of(tasks, 1) + first * width
        if is_smoothed:
            smoothed = retyped(task.scratch, np.float32)
            _smooth(job.x, job.rows, width, floats_of(tasks, 2), floats_of(tasks, 3), smoothed)
            job.x = smoothed
        job.out = bytes_of(tasks, last - 1) + first * width
        job.chosen = _as_quantization(bytes_of(tasks, last)) + first
        status |= invoke(instruction.helpers[0], jobs)
    return status


def linear(layer: PackedLayer) -> Operation:
    """The two outputs of `quantize` -> floats. The caller keeps the layer alive."""
    area = layer.scratch_bytes
    return Operation(
        "layer",
        _linear,
        (area, layer.too_few_to_split),
        constants=(layer.record,),
        scratch_bytes=lambda _: area if area > driver.STACK_BYTES else 0,
        seconds_a_row=layer.cost(MAX_TILE) / MAX_TILE,
    )


@Stage
def _linear(tasks: Task) -> int:
    task, helpers = tasks[0], tasks[0].instruction[0].helpers
    threads = task.threads if task.rows > helpers[1] else 1
    return driver.multiply_rows(
        _as_layer(bytes_of(tasks, 0)),
        bytes_of(tasks, 1),
        task.rows,
        FLIP_UINT8,
        _as_quantization(bytes_of(tasks, 2)),
        1,
        FP32,
        bytes_of(tasks, 3),
        task.scratch,
        helpers[0],
        task.mailbox,
        threads,
        1 if threads > 1 else 0,
    )


def float_linear(weights: Array) -> Operation:
    """x -> x @ weights"""
    features, channels = weights.shape
    panels = aligned_zeros((-(-channels // TILE), features, TILE), np.float32)
    for panel, first in zip(panels, range(0, channels, TILE), strict=True):
        panel[:, : channels - first] = weights[:, first : first + TILE]
    return Operation(
        "float layer",
        _float_linear,
        constants=(panels,),
        owns_constants=True,
        seconds_a_row=panels.size * _SECONDS_A_FLOAT_WEIGHT,
    )


@Stage
def _float_linear(tasks: Task) -> int:
    panels, x, out = floats_of(tasks, 0), floats_of(tasks, 1), floats_of(tasks, 2)
    rows, features, channels = tasks[0].rows, width_of(tasks, 1), width_of(tasks, 2)
    product = local(np.float32, _PRODUCT_FLOATS)
    for first in range(0, channels, TILE):
        multiply_panel(x, (features, 1), rows, features, panels + first * features, product)
        for row in range(rows):
            sums = load(product + row * TILE, TILE)
            store_first(out + (row * channels + first), sums, channels - first)
    return OK


def layer_norm(gains: Array, shifts: Array, epsilon: float, subtracts_mean: bool) -> Operation:
    """x, and perhaps a residual to add to it -> the normalized rows"""
    helpers = normalize_rows.address, subtracts_mean
    return Operation("layer norm", _layer_norm, helpers, NONE, epsilon, (gains, shifts))


def with_relu(norm: Operation) -> Operation:
    return norm._replace(code=RELU)


@Stage
def _layer_norm(tasks: Task) -> int:
    instruction, jobs = tasks[0].instruction[0], _new_norm_job()
    job, last = jobs[0], instruction.operand_count - 1
    job.claimed, job.rows, job.width = 0, tasks[0].rows, width_of(tasks, last)
    job.epsilon, job.subtracts_mean = instruction.number, instruction.helpers[1]
    job.least = 0 if instruction.code == RELU else -np.inf
    job.gains, job.shifts, job.x = floats_of(tasks, 0), floats_of(tasks, 1), floats_of(tasks, 2)
    job.has_residual, job.residual = last > 3, floats_of(tasks, 3)
    job.sums = job.out = floats_of(tasks, last)
    return int(invoke(instruction.helpers[0], jobs))
