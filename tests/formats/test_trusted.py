import numpy as np
import pytest

from sparse8 import formats
from sparse8.spec import LayerState
from tests.layers import PAIRS, assert_same, random_state


@pytest.mark.parametrize("changes", [{}, {"bias": None}, PAIRS | {"activation": "gelu"}])
@pytest.mark.parametrize("block", [(1, 4), (3, 5), (8, 1)])
def test_reading_back_gives_what_a_checked_read_gives(block, changes):
    chain = [random_state(13, 13, block, seed=seed, zero_points=True) for seed in range(11)]
    data = formats.write([LayerState.parse(fields | changes) for fields in chain], "safetensors")
    checked_states = formats.read(data, "safetensors")
    for trusted, checked in zip(formats.read_back(data), checked_states, strict=True):
        for field, expected in checked:
            value = getattr(trusted, field)
            assert type(value) is type(expected)
            assert_same(value, expected)
            if isinstance(value, np.ndarray):
                assert value.flags.aligned
                assert value.flags.c_contiguous
