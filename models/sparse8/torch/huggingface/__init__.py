"""A Hugging Face text model as an ONNX graph and text settings. No repository's code runs.

repository                    the files of a folder or a hub id
sentence_transformers_config  the modules around the encoder, from modules.json
pooling                       its pooling modes
slow_tokenizer_adapter        for the few tokenizers that no file can carry
export                        traces the whole, and checks the trace against PyTorch
model                         `HuggingFaceModel`, which reads the settings and drives the rest
"""

from sparse8.torch.huggingface.model import HuggingFaceModel

__all__ = ["HuggingFaceModel"]
