"""Real models as ONNX files: float, pruned, and quantized by ONNX Runtime. Each is built once.

They are kept in the folder that SPARSE8_MODELS names, or else in build/models.
"""

import logging
import os
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from sparse8.pruning.blocks import largest_blocks

FOLDER = Path(os.environ.get("SPARSE8_MODELS") or Path(__file__).parents[2] / "build" / "models")
#: Each model's name on the Hugging Face hub, its class in `transformers`, and its output.
MODELS = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "logits",
    ),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "last_hidden_state"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", "logits"),
}
STATIC_FORMS = {
    "qdq": quantization.QuantFormat.QDQ,
    "qoperator": quantization.QuantFormat.QOperator,
}


def cached(name, build):
    """The file of this name, which `build(path)` writes if it is not there."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = FOLDER / f"{name}.{os.getpid()}.partial.onnx"
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            build(partial)
        partial.replace(path)
    return path


def exported(model, attention="sdpa"):
    """The float model, with free batch and sequence dimensions."""
    return cached(f"{model}-{attention}", lambda path: _export(model, attention, path))


def pruned(model, sparsity, block=(1, 4), attention="sdpa"):
    """The float model, with that share of each encoder layer's blocks set to zero."""
    source = exported(model, attention)
    if not sparsity:
        return source
    name = f"{source.stem}-{round(100 * sparsity)}-{block[0]}x{block[1]}"
    return cached(name, lambda path: _prune(source, sparsity, block, path))


def quantized(model, sparsity=0, block=(1, 4), form="dynamic", attention="sdpa"):
    """The int8 model. `form` is dynamic, qdq or qoperator."""
    source = pruned(model, sparsity, block, attention)
    return cached(f"{source.stem}-{form}", lambda path: quantize(model, source, form, path))


def quantize(model, source, form, path):
    if form == "dynamic":
        # ONNX Runtime has no ConvInteger for int8 weights, so a ViT's one Conv stays float.
        operators = ["MatMul", "Gather", "Attention", "EmbedLayerNormalization"]
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            source, path, operators, per_channel=True, extra_options=options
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
    """Inputs of one sample each: paragraphs of Python's language reference, or noise images."""
    if model == "vit":
        images = np.random.default_rng(0).uniform(-1, 1, (8, 1, 3, 224, 224))
        return [{"pixel_values": image.astype(np.float32)} for image in images]
    from transformers import AutoTokenizer

    from benchmarks.accuracy import paragraphs

    tokenizer = AutoTokenizer.from_pretrained(MODELS[model][0])
    options = {"truncation": True, "max_length": 128, "return_token_type_ids": model == "minilm"}
    return [dict(tokenizer([text], return_tensors="np", **options)) for text in paragraphs()]


def _export(model, attention, path):
    import torch
    import transformers

    hub_name, kind, output = MODELS[model]
    module = getattr(transformers, kind).from_pretrained(hub_name, attn_implementation=attention)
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
        | {output: {0: "batch"} if output == "logits" else free},
        opset_version=17,
        dynamo=False,
    )


def _prune(source, sparsity, block, path):
    model = onnx.load(source)
    # The encoder's layers are the MatMuls. A classifier's are Gemms, and stay whole.
    names = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for tensor in model.graph.initializer:
        if tensor.name in names:
            weight = numpy_helper.to_array(tensor).T
            kept = weight * largest_blocks(weight, block, sparsity)
            tensor.CopyFrom(numpy_helper.from_array(kept.T, tensor.name))
    onnx.save(model, path)
