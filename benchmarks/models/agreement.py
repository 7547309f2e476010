"""How far our answers are from ONNX Runtime's, and how far its own are from each other.

One last bit can move a value to the next 8-bit step, and that spreads through all later layers. So
a call agrees either to float rounding or to the noise of 8 bits. ONNX Runtime's levels share most
of their float code, and meet that noise less often than another runtime must. A nudge to the last
bit of the file's floats shows its size.
"""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

import sparse8
from benchmarks.models import zoo

#: Two draws of one noise differ.
NOISE_RATIO = 1.5
FLOAT_ROUNDING = 1e-5
COMPUTED = "it has no constant weight"


class Distance(NamedTuple):
    """Root mean square differences, over the root mean square of all answers."""

    overall: float
    worst_call: float
    best_call: float


class Agreement(NamedTuple):
    layers: int
    #: Linear layers with constant weights that are not ours.
    missed: list[str]
    #: Each from ONNX Runtime with all its optimizations: ours, its own with none, its own nudged.
    ours: Distance
    levels: Distance
    nudged: Distance

    @property
    def holds(self):
        noise = max(self.levels.overall, self.nudged.overall)
        return not self.missed and self.ours.overall <= NOISE_RATIO * noise + FLOAT_ROUNDING


def cases():
    """Each file's title, its path, and the model whose samples it takes."""
    yield "MiniLM, by Xenova", zoo.xenova(), "minilm"
    for form, title in zoo.FORMS.items():
        yield f"DistilBERT, {title}", zoo.quantized("distilbert", form=form), "distilbert"
    yield "ViT-Base, dynamic", zoo.quantized("vit"), "vit"
    for form, title in zoo.FORMS.items():
        yield f"Residual MLP, {title}", zoo.quantized("mlp", form=form), "mlp"


def measure(path, samples):
    network, model = sparse8.load(path), onnx.load(path)
    levels = onnxruntime.GraphOptimizationLevel
    del model.graph.value_info[:]
    # Without VNNI, ONNX Runtime's sums saturate unless the weights are unsigned.
    _change(model, TensorProto.INT8, lambda x: x.view(np.uint8) ^ 128)
    expected = _answers(model, levels.ORT_ENABLE_ALL, samples)
    plain = _answers(model, levels.ORT_DISABLE_ALL, samples)
    _change(model, TensorProto.FLOAT, lambda x: np.nextafter(x, 0) if x.size > 1 else x)
    nudged = _answers(model, levels.ORT_ENABLE_ALL, samples)
    ours = [_joined(network(inputs).values()) for inputs in samples]
    return Agreement(
        len(network.layers),
        [name for name, reason in network.left_out.items() if not reason.startswith(COMPUTED)],
        *(_distance(answers, expected) for answers in (ours, plain, nudged)),
    )


def _change(model, element_type, change):
    for tensor in model.graph.initializer:
        if tensor.data_type == element_type:
            changed = np.asarray(change(numpy_helper.to_array(tensor)))
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))


def _answers(model, level, samples):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [_joined(session.run(None, inputs)) for inputs in samples]


def _joined(outputs):
    return np.concatenate(list(outputs), None, dtype=np.float64)


def _distance(answers, expected):
    errors = [np.mean((x - y) ** 2) for x, y in zip(answers, expected, strict=True)]
    relative = np.array(errors) / np.mean([np.mean(y**2) for y in expected])
    return Distance(*np.sqrt([relative.mean(), relative.max(), relative.min()]).tolist())
