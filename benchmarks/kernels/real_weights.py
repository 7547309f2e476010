"""Error against speed for each block shape, on two of DistilBERT's layers, pruned with calibration.

The errors are those on tokens that calibration never saw.
"""

from functools import partial

import numpy as np

import sparse8
from benchmarks.kernels import peers, timing
from benchmarks.kernels.cases import Case
from benchmarks.kernels.cells import DENSE, OURS

LAYERS = "transformer.layer.2.attention.v_lin", "transformer.layer.2.ffn.lin1"
BLOCKS = [(1, 4), (4, 1), (2, 4), (4, 4), (8, 1), (2, 1), (1, 1)]
SPARSITIES = [0.5, 0.7, 0.8, 0.9]
CALIBRATION_ROWS, HELD_OUT_ROWS, TIMED_ROWS = 4096, 1024, 128


def real_weights():
    from transformers import AutoModelForSequenceClassification

    from benchmarks.accuracy.layers import MODEL, layer_inputs, paragraphs

    model = AutoModelForSequenceClassification.from_pretrained(MODEL).base_model.eval()
    modules, texts = {name: model.get_submodule(name) for name in LAYERS}, paragraphs()
    cut = len(texts) * 4 // 5
    calibration = layer_inputs(model, modules, texts[:cut], CALIBRATION_ROWS)
    held_out = layer_inputs(model, modules, texts[cut:], HELD_OUT_ROWS)
    for name, module in modules.items():
        weight, bias = module.weight.detach().numpy(), module.bias.detach().numpy()
        compress = partial(sparse8.compress, weight, bias, calibration=calibration[name])
        kinds = [((1, 4), 0.0), *((block, each) for block in BLOCKS for each in SPARSITIES)]
        layers = {(block, each): compress(each, block=block) for block, each in kinds}
        x, exact = held_out[name][:TIMED_ROWS], held_out[name] @ weight.T + bias
        rivals = peers.dense_peers(Case(weight.shape, 0), dynamic=True)
        calls = {kind: partial(layer, x, dynamic="row") for kind, layer in layers.items()}
        seconds = timing.medians(calls | {peer: bind(x) for peer, bind in rivals.items()})
        for (block, sparsity), layer in layers.items():
            wrong = layer(held_out[name], dynamic="row") - exact
            yield {
                "block": block,
                "sparsity": sparsity,
                "error": float(np.linalg.norm(wrong) / np.linalg.norm(exact - exact.mean(0))),
                "seconds": {OURS: seconds[block, sparsity]} | {p: seconds[p] for p in DENSE},
            }
