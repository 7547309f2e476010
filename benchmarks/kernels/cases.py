"""The layers that are measured."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import sparse8

INPUT_SCALE, INPUT_ZERO_POINT, OUTPUT_ZERO_POINT = 0.02, 60, 128


@dataclass
class Case:
    """A layer of random blocks whose weights are uniform over -127 to 127.

    If it `is_bell_shaped`, its weights are made as a model's are: they are drawn from a normal
    distribution, the smallest blocks are dropped, and each channel's largest weight becomes 127.
    """

    shape: tuple[int, int]
    sparsity: float
    block: tuple[int, int] = (1, 4)
    is_bell_shaped: bool = False

    def __post_init__(self):
        rng = np.random.default_rng(0)
        (rows, columns), (height, width) = self.shape, self.block
        grid = -(-rows // height), -(-columns // width)
        if self.is_bell_shaped:
            blocks = rng.standard_normal((grid[0], height, grid[1], width), np.float32)
            sizes = np.square(blocks).sum((1, 3))
            kept = self._spread(sizes >= np.quantile(sizes, self.sparsity))
            real = blocks.reshape(grid[0] * height, -1)[:rows, :columns] * kept
            largest = np.abs(real).max(1, keepdims=True, initial=1e-9)
            self.weight = np.rint(real * 127 / largest).astype(np.int8)
        else:
            kept = self._spread(rng.random(grid) >= self.sparsity)
            self.weight = rng.integers(-127, 128, self.shape, np.int8) * kept
        self.stored = int(kept.sum())
        self.scales = rng.uniform(0.005, 0.01, rows).astype(np.float32)
        self.bias = rng.normal(size=rows).astype(np.float32)
        # About 40 output steps to a standard deviation, so that few outputs clip.
        self.output_scale = float(np.float32(0.01 * np.sqrt(self.stored / rows)))

    def _spread(self, blocks):
        (rows, columns), (height, width) = self.shape, self.block
        return blocks.repeat(height, 0).repeat(width, 1)[:rows, :columns]

    def pack(self):
        return sparse8.SparseLinear.from_dense(self.weight, self.scales, 0, self.bias, self.block)

    @cached_property
    def layer(self):
        return self.pack()

    @cached_property
    def parameters(self):
        return {
            "input_scale": INPUT_SCALE,
            "input_zero_point": INPUT_ZERO_POINT,
            "output_scale": self.output_scale,
            "output_zero_point": OUTPUT_ZERO_POINT,
        }
