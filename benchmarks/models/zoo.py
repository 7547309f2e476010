"""Real models as ONNX files: float, pruned, and quantized by ONNX Runtime. Each is built once.

They are kept in the folder that SPARSE8_MODELS names, or else in build/models.
"""

import logging
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from sparse8.compression.prune.blocks import largest_blocks

FOLDER = Path(os.environ.get("SPARSE8_MODELS") or Path(__file__).parents[2] / "build" / "models")


class HubModel(NamedTuple):
    hub_id: str
    #: A key of `CLASSES`.
    task: str

    @property
    def output(self):
        return "last_hidden_state" if self.task == "embed" else "logits"


#: In `transformers`.
CLASSES = {
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "rerank": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "classify images": "AutoModelForImageClassification",
}
MODELS = {
    "distilbert": HubModel(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify"
    ),
    "minilm": HubModel("sentence-transformers/all-MiniLM-L6-v2", "embed"),
    "e5": HubModel("intfloat/e5-small-v2", "embed"),
    "ner": HubModel("dslim/bert-base-NER", "tag"),
    "reranker": HubModel("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
    "vit": HubModel("google/vit-base-patch16-224", "classify images"),
}
FORMS = {"dynamic": "dynamic", "qdq": "QDQ", "qoperator": "QOperator"}
#: The heads and the width, which ONNX Runtime's optimizer can't tell from these graphs.
ENCODER_SIZES = {
    **dict.fromkeys(("distilbert", "ner"), (12, 768)),
    **dict.fromkeys(("minilm", "e5", "reranker"), (12, 384)),
}
STATIC_FORMS = {
    "qdq": quantization.QuantFormat.QDQ,
    "qoperator": quantization.QuantFormat.QOperator,
}


def cached(name, build, suffix=".onnx"):
    """The file or folder of this name, which `build(path)` writes if it is not there."""
    path = FOLDER / f"{name}{suffix}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = FOLDER / f"{name}.{os.getpid()}.partial{suffix}"
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            build(partial)
        partial.replace(path)
    return path


def exported(model, attention="sdpa"):
    """The float model, with free batch and sequence dimensions."""
    if model == "mlp":
        return cached(model, _write_mlp)
    return cached(f"{model}-{attention}", lambda path: _export(model, attention, path))


def pruned(model, sparsity):
    """The float model, with that share of each encoder layer's 1x4 blocks set to zero."""
    source = exported(model)
    if not sparsity:
        return source
    name = f"{source.stem}-{round(100 * sparsity)}"
    return cached(name, lambda path: _prune(source, sparsity, path))


def quantized(model, sparsity=0, form="dynamic"):
    """The int8 model. `form` is dynamic, qdq or qoperator."""
    source = pruned(model, sparsity)
    return cached(f"{source.stem}-{form}", lambda path: quantize(model, source, form, path))


def fused(model):
    """The float model after ONNX Runtime's transformer optimizer, which needs `eager` attention."""
    source = exported(model, "eager")

    def build(path):
        heads, width = ENCODER_SIZES[model]
        optimized = optimizer.optimize_model(str(source), "bert", heads, width, opt_level=0).model
        if all(each.domain != "com.microsoft" for each in optimized.opset_import):
            optimized.opset_import.add(domain="com.microsoft", version=1)
        onnx.save(optimized, path)

    return cached(f"{source.stem}-fused", build)


def xenova():
    """MiniLM as Xenova quantized it for Transformers.js."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def quantize(model, source, form, path, reduce_range=False):
    if form == "dynamic":
        # ONNX Runtime has no ConvInteger for int8 weights, so a ViT's one Conv stays float.
        operators = ["MatMul", "Gather", "Attention", "EmbedLayerNormalization"]
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            source,
            path,
            operators,
            per_channel=True,
            reduce_range=reduce_range,
            extra_options=options,
        )
        return
    quantization.quantize_static(
        source,
        path,
        _Calibration(samples(model)[:8]),
        STATIC_FORMS[form],
        op_types_to_quantize=["MatMul", "Gemm"],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True},
    )


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self._inputs = iter(inputs)

    def get_next(self):
        return next(self._inputs, None)


def samples(model):
    """Inputs for one call each: paragraphs of Python's language reference, or noise."""
    if model == "mlp":
        pairs = np.random.default_rng(0).standard_normal((16, 2, 32, 128), np.float32)
        return [{"x": x, "context": context} for x, context in pairs]
    if model == "vit":
        images = np.random.default_rng(0).uniform(-1, 1, (8, 1, 3, 224, 224))
        return [{"pixel_values": image.astype(np.float32)} for image in images]
    from transformers import AutoTokenizer

    from benchmarks.accuracy.layers import paragraphs

    tokenizer = AutoTokenizer.from_pretrained(MODELS[model].hub_id)
    options = {
        "truncation": True,
        "max_length": 128,
        "return_token_type_ids": model != "distilbert",
    }
    return [dict(tokenizer([text], return_tensors="np", **options)) for text in paragraphs()]


def pretrained(model, **options):
    import transformers

    hub_id, task = MODELS[model]
    return getattr(transformers, CLASSES[task]).from_pretrained(hub_id, **options)


def _export(model, attention, path):
    import torch

    module, output = pretrained(model, attn_implementation=attention), MODELS[model].output
    example = {
        name: torch.from_numpy(np.concatenate([array, array]))
        for name, array in samples(model)[0].items()
    }
    if "attention_mask" in example:
        example["attention_mask"][1, -3:] = 0  # or tracing may drop the mask

    class ByPosition(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *tensors):
            return self.model(**dict(zip(example, tensors, strict=True)))[output]

    free = {0: "batch"} if model == "vit" else {0: "batch", 1: "sequence"}
    torch.onnx.export(
        ByPosition().eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=[output],
        dynamic_axes=dict.fromkeys(example, free)
        | {output: free if MODELS[model].task in ("embed", "tag") else {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def _write_mlp(path):
    """Two inputs, two residual blocks and two outputs, with random weights."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
    mlp (float[rows, 128] x, float[rows, 128] context)
        => (float[rows, 128] state, float[rows, 128] gate) {
        p0 = MatMul(x, w0)       a0 = Add(p0, b0)   h0 = Relu(a0)
        p1 = MatMul(h0, w1)      a1 = Add(p1, b1)   first = Add(a1, x)
        p2 = MatMul(context, w2) a2 = Add(p2, b2)   mixed = Add(a2, first)
        p3 = MatMul(mixed, w3)   a3 = Add(p3, b3)   h3 = Tanh(a3)
        p4 = MatMul(h3, w4)      a4 = Add(p4, b4)   state = Add(a4, mixed)
        p5 = MatMul(state, w5)   a5 = Add(p5, b5)   gate = Sigmoid(a5)
    }""")
    for at, values in enumerate(np.random.default_rng(1).normal(0, 0.1, (6, 129, 128))):
        for name, part in ((f"w{at}", values[1:]), (f"b{at}", values[0])):
            model.graph.initializer.append(numpy_helper.from_array(np.float32(part), name))
    onnx.save(model, path)


def _prune(source, sparsity, path):
    model = onnx.load(source)
    # The encoder's layers are the MatMuls. A classifier's are Gemms, and stay whole.
    names = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for tensor in model.graph.initializer:
        if tensor.name in names:
            weight = numpy_helper.to_array(tensor).T
            kept = weight * largest_blocks(weight, (1, 4), sparsity)
            tensor.CopyFrom(numpy_helper.from_array(kept.T, tensor.name))
    onnx.save(model, path)
