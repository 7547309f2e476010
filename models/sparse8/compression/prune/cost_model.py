"""What a layer or an attention takes on a CPU path. `make cost-table` measures costs.json."""

from functools import cache
from importlib.resources import files

import numpy as np
import orjson

from sparse8.compression.float_graph.attention_blocks import HeadShape
from sparse8.spec.activations import GELU
from sparse8.spec.values import Array

Block = tuple[int, int]
#: The sparsities that a layer may have.
SPARSITIES = np.arange(100) / 100
#: The blocks that are timed, and that a layer chooses from.
BLOCKS = (1, 4), (2, 4), (4, 4), (4, 1), (2, 1), (1, 1)
#: For each CPU path, the one whose prices it has: its own, or those of the most alike.
PRICED_AS = {
    "avx512vnni": "avx512vnni",
    "avxvnni": "avxvnni",
    "avx512": "avx2",
    "avx2": "avx2",
    "neon": "avxvnni",
    "portable": "avx2",
}
#: Pruning that leaves more than this share of the time is not worth its error.
_WORTHWHILE = 0.95


class CostModel:
    """Its times are nanoseconds for one row, and are only good for comparing."""

    def __init__(self, cpu_path: str) -> None:
        table = orjson.loads(files(__package__).joinpath("costs.json").read_bytes())
        self._prices = table[PRICED_AS[cpu_path]]
        self._a_weight = cache(self._price_a_weight)

    def layer(self, shape: tuple[int, ...], activation: str, block: Block) -> Array:
        """At each of `SPARSITIES`."""
        (channels, features), prices = shape, self._prices
        a_channel = prices["channel_with_gelu" if activation == GELU else "channel"]
        around = channels * a_channel + features * prices["feature"]
        return np.asarray(channels * features * self._a_weight(block) + around)

    def attention(self, shape: HeadShape, keys: float) -> float:
        width = shape.key_width + shape.value_width
        return shape.heads * float(np.dot(self._prices["head"], [1, width, keys, keys * width]))

    def _price_a_weight(self, block: Block) -> Array:
        """A block that was not timed runs as the quickest of those that tile it."""
        timed = self._prices["weight"]
        tiling = [timed[f"{h}x{w}"] for h, w in BLOCKS if block[0] % h == block[1] % w == 0]
        prices = np.minimum.accumulate(np.min(tiling, axis=0))
        found = np.interp(SPARSITIES, self._prices["sparsities"], prices)
        found[-1] *= 0.99  # so that a high enough price of time reaches any sparsity
        found[found > _WORTHWHILE * prices[0]] = prices[0]
        return np.asarray(found)
