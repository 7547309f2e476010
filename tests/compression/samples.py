"""Float layers and inputs that behave like trained ones."""

import numpy as np

from sparse8.formats.checkpoints import float_chain
from sparse8.formats.checkpoints.checkpoint import Checkpoint
from sparse8.formats.lazy_tensor import LazyTensor


def find_layers(arrays, *arguments, **keywords):
    checkpoint = Checkpoint.of({name: LazyTensor.of(array) for name, array in arrays.items()})
    return float_chain.find_layers(checkpoint, *arguments, **keywords)


def float_layer(out_features=48, in_features=64, seed=0):
    random = np.random.default_rng(seed)
    weight = random.standard_normal((out_features, in_features), np.float32) / in_features**0.5
    return weight, random.standard_normal(out_features, np.float32) / 10


def activations(rows=1000, features=64, seed=1):
    """Correlated, unevenly scaled and off centre. Every seed draws from one distribution."""
    fixed, random = np.random.default_rng(features), np.random.default_rng(seed)
    x = random.standard_normal((rows, 12)) @ fixed.standard_normal((12, features))
    x += random.standard_normal((rows, features)) / 2 + fixed.standard_normal(features)
    return (x * fixed.lognormal(0, 0.5, features)).astype(np.float32)


def real_weights(layer):
    return layer.to_dense() * layer.to_state()["weight_scales"][:, None]


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)
