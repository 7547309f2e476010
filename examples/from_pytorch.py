"""Two ways from PyTorch to a served layer. Start `sparse8 serve` first."""

import os

import numpy as np
import torch

import sparse8
from sparse8_client import Client

URL = os.environ.get("SPARSE8_URL", "http://127.0.0.1:8000")


def from_a_float_layer(client):
    """Hand `compress` a layer's tensors and some of its inputs."""
    linear = torch.nn.Linear(256, 512)
    # Like real activations, these vary along fewer directions than they have features.
    inputs = torch.randn(1100, 16) @ torch.randn(16, 256)
    samples, x = inputs[:1000], inputs[1000:]

    layer = sparse8.compress(linear.weight, linear.bias, sparsity=0.8, calibration=samples)
    client.upload("from-float", layer)

    served, exact = client.infer("from-float", x), linear(x).detach().numpy()
    error = np.linalg.norm(served - exact) / np.linalg.norm(exact)
    print(f"float layer: {layer.sparsity:.0%} sparse, relative error {error:.3f}")


def from_a_packed_layer(client):
    """A layer that PyTorch has already pruned, quantized and packed goes up as it is."""
    torch.backends.quantized.engine = "fbgemm"
    kept = (torch.rand(512, 64) > 0.8).repeat_interleave(4, dim=1)
    weight = torch.quantize_per_tensor(torch.randn(512, 256) * kept, 0.03, 0, torch.qint8)
    packed = torch.ops.sparse.qlinear_prepack(weight, torch.randn(512), 1, 4)
    client.upload("from-packed", packed.__getstate__())

    # PyTorch's own kernel can saturate on inputs above 127, so compare below that.
    x = torch.quantize_per_tensor(torch.rand(100, 256), 1 / 127, 0, torch.quint8)
    served = client.infer(
        "from-packed",
        x.int_repr(),
        input_scale=x.q_scale(),
        input_zero_point=x.q_zero_point(),
        output_scale=0.1,
        output_zero_point=128,
    )
    theirs = torch.ops.sparse.qlinear(x, packed, 0.1, 128).int_repr().numpy()
    print(f"packed layer: {np.count_nonzero(served != theirs)} of {served.size} outputs differ")


if __name__ == "__main__":
    torch.manual_seed(0)
    with Client(URL, os.environ.get("SPARSE8_API_KEY")) as client:
        from_a_float_layer(client)
        from_a_packed_layer(client)
