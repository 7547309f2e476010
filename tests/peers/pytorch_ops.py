"""PyTorch's sparse operators as an oracle.

`python -m tests.peers.pytorch_ops` records the golden cases that `make test` replays.
"""

import itertools
import json
from pathlib import Path

import numpy as np
import torch

from tests import reference
from tests.layers import PAIRS, random_input, random_state

GOLDEN = Path(__file__).parents[1] / "library" / "golden.json"


def pack(state, engine):
    torch.backends.quantized.engine = engine
    weight = torch.from_numpy(reference.dense(state))
    scales = torch.tensor(state["weight_scales"], dtype=torch.float64)
    zeros = torch.tensor(state["weight_zero_points"], dtype=torch.int64)
    if state["per_tensor"]:
        weight = torch._make_per_tensor_quantized_tensor(weight, scales.item(), zeros.item())
    else:
        weight = torch._make_per_channel_quantized_tensor(weight, scales, zeros, 0)
    block = state["out_features_block_size"], state["in_features_block_size"]
    return torch.ops.sparse.qlinear_prepack(weight, torch.tensor(state["bias"]), *block)


def serialized(packed):
    return packed.__getstate__()[0]


def static(packed, x, activation="none"):
    op = torch.ops.sparse.qlinear_relu if activation == "relu" else torch.ops.sparse.qlinear
    scale, zero_point, *output = PAIRS.values()
    q = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x), scale, zero_point)
    return op(q, packed, *output).int_repr().numpy()


def dynamic(state, x):
    # A packed object keeps the scale of its last call, so each call gets a fresh one.
    return torch.ops.sparse.qlinear_dynamic(torch.from_numpy(x), pack(state, "qnnpack")).numpy()


def choose_qparams(bounds, reduce_range):
    torch.backends.quantized.engine = "fbgemm"  # QNNPACK ignores reduce_range
    return torch._choose_qparams_per_tensor(torch.tensor(bounds), reduce_range)


def per_tensor(state):
    first = {name: state[name][:1] for name in ("weight_scales", "weight_zero_points")}
    return state | first | {"per_tensor": True}


def record():
    def case(packed, x, parameters, output):
        state = [each.tolist() if torch.is_tensor(each) else each for each in serialized(packed)]
        call = {"input": x.tolist(), "dtype": x.dtype.name, "parameters": parameters}
        return {"state": state, **call, "output": output.tolist()}

    calls = []
    for seed, (scheme, activation) in enumerate(
        itertools.product([dict, per_tensor], ["none", "relu"])
    ):
        packed, x = pack(scheme(random_state(6, 16, seed=seed)), "fbgemm"), random_input(3, 16) // 2
        parameters = PAIRS | {"activation": activation}
        calls.append(case(packed, x, parameters, static(packed, x, activation)))
    for scheme in (dict, per_tensor):
        state = scheme(random_state(6, 16, zero_points=True))
        x = random_input(3, 16, dtype=np.float32)
        calls.append(case(pack(state, "qnnpack"), x, {}, dynamic(state, x)))
    choices = [
        [*bounds, reduced, *choose_qparams(bounds, reduced)]
        for bounds in [
            (0.0, 0.0),
            (-1.5, 7.25),
            (2.0, 3.0),
            (-9.0, -1.0),
            (-1e-4, 3e-4),
            (0.0, 1e-6),
        ]
        for reduced in (False, True)
    ]
    GOLDEN.write_text(
        json.dumps({"torch": torch.__version__, "calls": calls, "choices": choices}) + "\n"
    )


if __name__ == "__main__":
    record()
