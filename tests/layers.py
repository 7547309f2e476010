"""Random layers and inputs for tests."""

import numpy as np

from sparse8.spec.dense import state_from_dense

PAIRS = {
    "input_scale": 0.02,
    "input_zero_point": 120,
    "output_scale": 0.9,
    "output_zero_point": 131,
}


def random_state(
    out_features,
    in_features,
    block=(1, 4),
    sparsity=0.7,
    *,
    seed=0,
    zero_points=False,
    spread=None,
    **defaults,
):
    """The fields of a per-channel layer with a bias.

    Its weights are uniform over int8, or bell-shaped with `spread` as their deviation.
    """
    rng = np.random.default_rng(seed)
    shape = out_features, in_features
    kept = rng.random((-(-out_features // block[0]), -(-in_features // block[1]))) >= sparsity
    kept = kept.repeat(block[0], 0).repeat(block[1], 1)[:out_features, :in_features]
    zeros = rng.integers(-128, 128, out_features) * zero_points
    if spread is None:
        drawn = rng.integers(-128, 128, shape)
    else:
        drawn = (rng.normal(0, spread, shape).round().astype(int) + zeros[:, None]).clip(-128, 127)
    weight = np.where(kept, drawn, zeros[:, None])
    scales, bias = rng.uniform(0.005, 0.02, out_features), rng.normal(size=out_features)
    return state_from_dense(weight, scales, zeros, bias, block, **defaults).to_fields()


def random_input(*shape, dtype=np.uint8, seed=1):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0.3, 1.5, shape).astype(dtype)
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
