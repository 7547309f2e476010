import numpy as np

from sparse8.spec.dense import state_from_dense
from tests import reference

PARAMETERS = {
    "input_scale": 0.02,
    "input_zero_point": 64,
    "output_scale": 0.03,
    "output_zero_point": 128,
}


def random_state(out_features, in_features, sparsity):
    """A layer in 1x4 blocks with one scale per channel, as PyTorch's fbgemm engine takes it."""
    rng = np.random.default_rng(0)
    weight = rng.integers(-127, 128, (out_features, in_features // 4, 4), np.int8)
    weight[rng.random(weight.shape[:2], np.float32) < sparsity] = 0
    scales = rng.uniform(0.001, 0.002, out_features)
    return state_from_dense(
        weight.reshape(out_features, -1), scales, 0, rng.normal(size=len(scales))
    )


def save_weights(path, state):
    """For a peer, which runs in another environment."""
    weight = reference.dense(state.to_fields()).astype(np.int8)
    np.savez(path, weight=weight, scales=state.weight_scales, bias=state.bias)
