"""Times layers and attention on this CPU path, and rewrites its prices in prune/costs.json."""

import json
from functools import partial
from importlib.resources import files
from itertools import product
from random import Random
from statistics import median
from timeit import timeit

import numpy as np
from scipy.optimize import nnls

import sparse8
from benchmarks.figures import CPU_TITLE
from benchmarks.overload.encoder import encoder, tokens
from sparse8.compression.prune.cost_model import BLOCKS
from sparse8.runtime import Network, SparseLinear, Usage, cpu_path
from sparse8.spec.dense import state_from_dense

SPARSITIES = 0, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.99
CHANNELS, FEATURES = 768, 768
#: How much a call of each size counts: a tile of a batch, and a query.
ROWS = {64: 0.75, 16: 0.25}
#: So many layers take turns that, as in a model, their weights come from the outer cache.
COPIES, ROUNDS = 4, 40
HEADS, HEAD_WIDTHS, LENGTHS = 8, (16, 32, 64), (32, 128, 256)


def layer_timer(weight, activation=None):
    """Each call gives nanoseconds a row."""
    state = state_from_dense(weight.astype(np.int8), 1.0, activation=activation, dynamic="row")
    layers = [SparseLinear(state, _usage=Usage(on_sequences=True)) for _ in range(COPIES)]
    x = np.random.default_rng(0).standard_normal((max(ROWS), weight.shape[1]), np.float32)

    def a_row(rows):
        return timeit(lambda: [layer(x[:rows]) for layer in layers], number=1) / COPIES / rows

    return lambda: 1e9 * sum(share * a_row(rows) for rows, share in ROWS.items())


def head_timer(width, length):
    """Each call gives nanoseconds for a token and a head."""
    state = encoder(HEADS * width, 2, width)  # the last block has only one query
    metadata = state.metadata.model_copy(update={"int8_attention": True})
    profile = partial(Network(state.replace(metadata=metadata)).profile, tokens(1, length))
    return lambda: (
        1e9 * next(x for x in profile() if x.kind == "attention").seconds / length / HEADS
    )


def pruned(block, sparsity):
    random = np.random.default_rng(0)
    weight = random.normal(0, 30, (CHANNELS, FEATURES)).clip(-127, 127)
    draws = random.random(weight.shape).repeat(block[0], 0).repeat(block[1], 1)
    return weight * (draws[:CHANNELS, :FEATURES] >= sparsity)


def median_times(timers):
    """They take turns in changing orders, so that all meet the same noise."""
    orders = (Random(seed).sample(list(timers), len(timers)) for seed in range(ROUNDS))
    rounds = [{key: min(timers[key]() for _ in range(3)) for key in order} for order in orders]
    return {key: median(each[key] for each in rounds) for key in timers}


def prices():
    empty = pruned((2, 4), 0.99)  # with no weights at all, it would get another layout
    heads = list(product(HEAD_WIDTHS, LENGTHS))
    times = median_times(
        {
            "empty": layer_timer(empty),
            "gelu": layer_timer(empty, "gelu"),
            "shorter": layer_timer(empty[: CHANNELS // 3]),
            "wider": layer_timer(np.hstack([empty, 0 * empty])),
            **{each: layer_timer(pruned(*each)) for each in product(BLOCKS, SPARSITIES)},
            **{each: head_timer(*each) for each in heads},
        }
    )
    more = {key: max(time - times["empty"], 1) for key, time in times.items()}
    a_channel = (times["empty"] - times["shorter"]) / (CHANNELS - CHANNELS // 3)
    # A head takes time alone, for each feature, for each key, and for each of both.
    terms = [np.array([1, 2 * w, keys, 2 * w * keys]) / times[w, keys] for w, keys in heads]
    return {
        "measured_on": CPU_TITLE,
        "channel": a_channel,
        "channel_with_gelu": a_channel + more["gelu"] / CHANNELS,
        "feature": more["wider"] / FEATURES,
        "head": nnls(terms, np.ones(len(terms)))[0].tolist(),
        "sparsities": SPARSITIES,
        "weight": {
            f"{h}x{w}": [more[(h, w), each] / CHANNELS / FEATURES for each in SPARSITIES]
            for h, w in BLOCKS
        },
    }


def main():
    sparse8.set_num_threads(1)
    path = files("sparse8.compression.prune") / "costs.json"
    rounded = json.loads(json.dumps(prices()), parse_float=lambda text: float(f"{float(text):.3g}"))
    table = json.loads(path.read_text()) | {cpu_path(): rounded}
    lines = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(table.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(json.dumps(rounded))


main()
