"""The float chain read from random `Sequential`s is right, unless refused or misstated."""

import random
from collections import Counter

import torch
from torch import nn
from torch.nn.utils import prune

import sparse8
from tests.peers.checkpoints import ROUTES, Residual, gap, read, trained

MODELS = 500
USUAL = (
    lambda width: nn.ReLU(),
    lambda width: nn.ReLU(),
    lambda width: nn.GELU(),
    lambda width: nn.Dropout(),
    lambda width: nn.BatchNorm1d(width),
    lambda width: nn.BatchNorm1d(width, affine=False),
)
ODD = (
    lambda width: nn.Tanh(),
    lambda width: nn.LeakyReLU(0.3),
    lambda width: nn.Identity(),
    lambda width: nn.PReLU(),
    lambda width: nn.LayerNorm(width),
    lambda width: nn.LayerNorm(width, elementwise_affine=False),
    lambda width: nn.BatchNorm1d(width, track_running_stats=False),
    lambda width: nn.Sequential(nn.BatchNorm1d(width), nn.ReLU()),
    lambda width: Residual(nn.ReLU()),
    lambda width: Residual(nn.BatchNorm1d(width)),
)
NAMES = {nn.ReLU: "relu", nn.GELU: "gelu", nn.Dropout: "none", nn.Identity: "none"}


def random_model(rng):
    def steps(width, counts):
        kinds = (USUAL if rng.random() < 0.85 else ODD for _ in range(rng.choice(counts)))
        return [rng.choice(kind)(width) for kind in kinds]

    width = rng.choice([8, 12])
    modules = steps(width, [0] * 9 + [1])
    for remaining in reversed(range(rng.randint(1, 3))):
        layer = nn.Linear(width, width := rng.choice([8, 12]), bias=rng.random() < 0.8)
        if rng.random() < 0.15:
            prune.random_unstructured(layer, "weight", 0.3)
            layer.weight_orig.data.mul_(2)  # which leaves `weight` stale
        modules += layer, *steps(width, [0, 1, 1, 2, 2, 3] if remaining else [0, 0, 0, 1, 2])
        if remaining and rng.random() < 0.03:
            modules.append(Residual(nn.Linear(width, width)))
    return trained(nn.Sequential(*modules))


def picks_of(net, is_stated, is_blind):
    """Each layer's name, with an activation that follows it.

    Other modules may follow too. The user overlooks them, unless the file keeps no trace of them.
    """
    places = [place for place, module in enumerate(net) if isinstance(module, nn.Linear)]
    picks = []
    for place, end in zip(places, [*places[1:], len(net)], strict=True):
        inside = (inner for module in net[place + 1 : end] for inner in module.modules())
        names = {NAMES[type(module)] for module in inside if type(module) in NAMES}
        name = max(names, key=["none", "gelu", "relu"].index, default=None)
        is_traceless = is_blind and any(
            isinstance(module, Residual) and not module.state_dict() for module in net[place:end]
        )
        picks.append(f"{place}:{name}" if name and is_stated and not is_traceless else str(place))
    return picks


def test_random_sequentials(tmp_path):
    outcomes = Counter()
    for seed in range(MODELS):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        net = random_model(rng)
        route = rng.choice(["module.pt", "module.pt", *ROUTES])
        ROUTES[route](net, tmp_path / route)
        is_blind = route in ("plain.tar", "state.safetensors")  # to modules without tensors
        is_whole = route == "module.pt" and rng.random() < 0.5
        is_stated = route != "module.pt" or rng.random() < 0.5
        picks = [] if is_whole else picks_of(net, is_stated, is_blind)
        try:
            layers, warnings = read(tmp_path / route, *picks, norm_eps=1e-5)
        except sparse8.Sparse8Error:
            outcomes["refused"] += 1
            continue
        if is_blind:
            net = without_unseen_end(net, picks[-1])
        is_right = gap(layers, net) < 1e-4
        assert not is_whole or (is_right and not warnings), (seed, warnings, net)
        if not is_right:
            # Only a statement that the file can't contradict gets this far.
            assert is_stated, seed
            assert route != "module.pt" or "Residual" in str(net), seed
            assert any("computes exactly" in warning for warning in warnings), (seed, picks, net)
            outcomes["misstated, with a warning"] += 1
            continue
        outcomes["right"] += 1
    print(outcomes)
    assert outcomes["right"] > MODELS * 0.4, outcomes


def without_unseen_end(net, last_pick):
    """The modules up to the last that has tensors, then the activation that the user stated."""
    place, _, name = last_pick.partition(":")
    end = 1 + max(at for at, module in enumerate(net) if module.state_dict())
    is_inside = any(NAMES.get(type(module)) == name for module in net[int(place) : end])
    stated = {"relu": [nn.ReLU()], "gelu": [nn.GELU()]}.get(name, [])
    return nn.Sequential(*net[:end], *([] if is_inside else stated))
