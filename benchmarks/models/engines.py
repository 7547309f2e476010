"""sparse8 and its peers, each in its own best int8 form and on one thread.

An engine is a function from a batch of texts' token ids to their logits or unit embeddings. A
tagger's logits have a row for each token.
"""

import ctranslate2
import numpy as np
import onnxruntime
import openvino

import sparse8
from benchmarks.models import workloads, zoo
from benchmarks.models.cases import compressed
from sparse8.kernels import ISA

onnxruntime.disable_telemetry_events()

#: Without VNNI the peers' sums saturate on 8-bit weights. Seven bits cost them no speed.
SEVEN_BITS = ISA.saturates
_NNCF_SAMPLES = 64


def ours(case):
    network = sparse8.load(compressed(case))
    names = [each.name for each in network.inputs]

    def run(token_ids):
        inputs = workloads.padded(token_ids, names)
        (output,) = network(inputs).values()
        return output[inputs["attention_mask"] == 1] if case.task == "tag" else output

    return run


def peers(case):
    """Each peer's engines, by the form of the model that they run."""
    return {
        "ONNX Runtime": {
            "plain": onnx_runtime(case, onnx_runtime_int8(case.model, fused=False)),
            "fused": onnx_runtime(case, onnx_runtime_int8(case.model, fused=True)),
        },
        "OpenVINO": {"NNCF": open_vino(case)},
        "CTranslate2": {"int8": c_translate2(case)},
    }


def float_model(case):
    return onnx_runtime(case, zoo.exported(case.model, "eager"))


def _embeddings(hidden, mask):
    """Mean pooling, and then unit length, as both embedders' repositories ask."""
    sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def _from_graph(case, input_names, infer):
    def run(token_ids):
        inputs = workloads.padded(token_ids, input_names)
        output, mask = infer(inputs), inputs["attention_mask"]
        if case.task == "embed":
            return _embeddings(output, mask)
        return output[mask == 1] if case.task == "tag" else output

    return run


def onnx_runtime_int8(model, fused):
    """Quantized dynamically. Its transformer optimizer fuses attention only before that."""
    source = zoo.fused(model) if fused else zoo.exported(model, "eager")
    return zoo.cached(
        f"{source.stem}-dynamic{'-7bit' * SEVEN_BITS}",
        lambda path: zoo.quantize(model, source, "dynamic", path, reduce_range=SEVEN_BITS),
    )


def onnx_runtime(case, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return _from_graph(case, names, lambda inputs: session.run(None, inputs)[0])


def _quantize_with_nncf(case, path):
    import nncf

    model = openvino.Core().read_model(zoo.exported(case.model, "sdpa"))
    names = [each.any_name for each in model.inputs]
    token_ids = case.tokenize(workloads.calibration()[:_NNCF_SAMPLES])
    overflow_fix = nncf.OverflowFix.ENABLE if SEVEN_BITS else nncf.OverflowFix.DISABLE
    quantized = nncf.quantize(
        model,
        nncf.Dataset([workloads.padded([ids], names) for ids in token_ids]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=_NNCF_SAMPLES,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    path.mkdir()
    openvino.save_model(quantized, path / "model.xml", compress_to_fp16=False)


def open_vino(case):
    name = f"{case.model}-nncf{'-7bit' * SEVEN_BITS}"
    folder = zoo.cached(name, lambda path: _quantize_with_nncf(case, path), suffix="")
    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(folder / "model.xml", "CPU", settings)
    request = model.create_infer_request()
    names = [each.any_name for each in model.inputs]
    return _from_graph(case, names, lambda inputs: request.infer(inputs, share_inputs=True)[0])


def _convert_to_ctranslate2(case, path):
    converter = ctranslate2.converters.TransformersConverter(case.hub_id)
    converter.convert(str(path), quantization="int8")
    # It converts only the encoder, so a head runs in NumPy.
    weights = zoo.pretrained(case.model).state_dict()
    np.savez(path / "head.npz", **{k: v for k, v in weights.items() if "classifier" in k})


def c_translate2(case):
    name = f"{case.model}-ctranslate2"
    folder = zoo.cached(name, lambda path: _convert_to_ctranslate2(case, path), suffix="")
    encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=1)
    head = dict(np.load(folder / "head.npz"))

    def linear(name, x):
        return x @ head[f"{name}.weight"].T + head[f"{name}.bias"]

    def run(token_ids):
        mask, types = workloads.padded(token_ids, ["attention_mask", "token_type_ids"]).values()
        if case.task == "rerank":
            types = [row[: len(ids)] for row, ids in zip(types.tolist(), token_ids, strict=True)]
            output = encoder.forward_batch(token_ids, token_type_ids=types)
            return linear("classifier", np.asarray(output.pooler_output))
        hidden = np.asarray(encoder.forward_batch(token_ids).last_hidden_state)
        if case.task == "classify":
            return linear("classifier", np.maximum(linear("pre_classifier", hidden[:, 0]), 0))
        if case.task == "tag":
            return linear("classifier", hidden[mask == 1])
        return _embeddings(hidden, mask)

    return run
