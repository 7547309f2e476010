"""Float PyTorch models, the ways to save them, and what `compress` makes of the files."""

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from sparse8 import formats
from sparse8.advice import recorded_warnings
from sparse8.spec import ACTIVATIONS


def _lightning(net, path):
    """The keys of a Lightning checkpoint whose model is at `self.net`."""
    optimizer = torch.optim.Adam(net.parameters())
    for parameter in net.parameters():
        optimizer.state[parameter] = {"exp_avg": torch.zeros_like(parameter)}
    checkpoint = {
        "epoch": 3,
        "state_dict": nn.ModuleDict({"net": net}).state_dict(),
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_score": torch.ones(())}},
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": {"loss": nn.MSELoss()},
    }
    torch.save(checkpoint, path)


ROUTES = {
    "module.pt": torch.save,
    "state.pt": lambda net, path: torch.save(net.state_dict(), path),
    "plain.tar": lambda net, path: torch.save(dict(net.state_dict()), path),
    "state.safetensors": lambda net, path: save_file(net.state_dict(), path),
    "lightning.ckpt": _lightning,
    "parallel.pth.tar": lambda net, path: torch.save(
        {"model": nn.DataParallel(net).state_dict()}, path
    ),
}


def trained(net):
    """With norms far from the identity that they start as."""
    with torch.no_grad():
        for module in net.modules():
            if isinstance(module, nn.BatchNorm1d | nn.LayerNorm):
                for tensor in module.state_dict().values():
                    if tensor.is_floating_point():
                        tensor.uniform_(0.3, 2)
    return net.eval()


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def read(path, *picks, **options):
    """The float chain that `compress` starts from, and its warnings."""
    with recorded_warnings(quiet=True) as warnings:
        return formats.find_layers(formats.read_checkpoint(path), picks, **options), warnings


def gap(layers, net):
    """The largest difference between the chain's outputs and the module's."""
    x = torch.randn(8, layers[0].in_features, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = net(x).numpy()
    found = x.numpy()
    for layer in layers:
        product = found @ layer.weight.T + (0 if layer.bias is None else layer.bias)
        found = ACTIVATIONS[layer.activation].function(product)
    return np.abs(found - expected).max() / (np.abs(expected).max() or 1)
