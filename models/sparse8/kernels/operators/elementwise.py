"""Dequantize, add a bias, activate and quantize in one pass, as ONNX rounds. Each is optional."""

import numpy as np

from sparse8.kernels.compiler.jit import Kernel, Stage
from sparse8.kernels.compiler.pointers import Bytes, Float32, Floats, Struct, claim, retyped
from sparse8.kernels.compiler.vector import any_nan, broadcast, convert, load_first, store_first
from sparse8.kernels.constants import INPUT_NOT_FINITE, OK, WIDE
from sparse8.kernels.stages.activations import CODES, activate
from sparse8.kernels.stages.rounding import to_bytes
from sparse8.kernels.threads import THREAD_POOL
from sparse8.spec.network import TensorQuantization
from sparse8.spec.values import Array

_SET_BY_EACH_CALL = "claimed", "count", "x", "out"
#: With no bias, the values are cut into rows of this many.
_PLAIN_WIDTH = 1024
_ROWS_A_CLAIM = 4
_SECONDS_A_VALUE = 0.25e-9


class ElementwiseJob(Struct):
    #: First, so that the record's address is the counter's.
    claimed: int
    count: int
    width: int
    #: A scale of 0 means floats. `flip` turns int8 into uint8, as the zero point already is.
    input_scale: Float32
    input_zero_point: int
    input_flip: int
    output_scale: Float32
    output_zero_point: int
    output_flip: int
    has_bias: int
    bias: Floats
    activation: int
    x: Bytes
    out: Bytes


@Stage
def map_values(jobs: ElementwiseJob) -> int:
    job, counter = jobs[0], retyped(jobs, np.int64)
    x, out, bias, activation = job.x, job.out, job.bias, job.activation
    input_scale, input_zero_point = job.input_scale, job.input_zero_point
    output_scale, output_zero_point = job.output_scale, job.output_zero_point
    input_flip, output_flip, has_bias = job.input_flip, job.output_flip, job.has_bias
    poison, claimed = broadcast(np.float32(0), WIDE), _ROWS_A_CLAIM * job.width
    first = claim(counter, claimed)
    while first < job.count:
        for row in range(first, min(first + claimed, job.count), job.width):
            length = min(job.width, job.count - row)
            for column in range(0, length, WIDE):
                at, left = row + column, length - column
                if input_scale:
                    steps = convert(load_first(x + at, WIDE, left) ^ input_flip, np.int32)
                    real = convert(steps - input_zero_point, np.float32) * input_scale
                else:
                    real = load_first(retyped(x, np.float32) + at, WIDE, left)
                if has_bias:
                    real = real + load_first(bias + column, WIDE, left)
                poison = poison + real * 0.0
                real = activate(real, activation)
                if output_scale:
                    coded = to_bytes(real / output_scale, output_zero_point, 0, 0)
                    store_first(out + at, coded ^ output_flip, left)
                else:
                    store_first(retyped(out, np.float32) + at, real, left)
        first = claim(counter, claimed)
    return INPUT_NOT_FINITE if any_nan(poison) else OK


@Kernel
def _describe_elementwise(jobs: ElementwiseJob, count: int, x: Bytes, out: Bytes) -> None:
    job = jobs[0]
    job.count, job.x, job.out = count, x, out


def _fields(side: str, quantization: TensorQuantization | None) -> dict[str, float]:
    scale, zero_point, dtype = quantization or (0, 0, None)
    flip = 128 if dtype == np.int8 else 0
    return {f"{side}_scale": scale, f"{side}_zero_point": zero_point + flip, f"{side}_flip": flip}


class ElementwiseKernel:
    def __init__(
        self,
        takes: TensorQuantization | None,
        bias: Array | None,
        activation: str,
        gives: TensorQuantization | None,
    ) -> None:
        self._kept_alive = bias
        self.dtype = gives.dtype if gives else np.dtype(np.float32)
        self._template = ElementwiseJob.new(
            width=_PLAIN_WIDTH if bias is None else len(bias),
            has_bias=bias is not None,
            bias=0 if bias is None else bias,
            activation=CODES[activation],
            **_fields("input", takes),
            **_fields("output", gives),
            **dict.fromkeys(_SET_BY_EACH_CALL, 0),
        ).view(np.int64)
        self._describe = _describe_elementwise.call
        map_values.load()

    def apply(self, x: Array) -> Array | None:
        """`x` is contiguous, in rows as long as the bias. None if a value is not finite."""
        job, out = self._template.copy(), np.empty(x.shape, self.dtype)
        self._describe(job, x.size, x, out)
        failed = THREAD_POOL.run_parallel(
            map_values, job, THREAD_POOL.threads_for(x.size * _SECONDS_A_VALUE)
        )
        return None if failed else out
