"""A Hugging Face text model as an ONNX graph and text settings. No repository's code runs.

repository         the files of a folder or a hub id
pipeline           what sentence-transformers puts around the encoder, from modules.json
pooling            its pooling modes
python_tokenizer   for the few tokenizers that no file can carry
export             traces the whole, and checks the trace against PyTorch
model              `HuggingFaceModel`, which reads the settings and drives the rest
"""

from sparse8.torch.huggingface.model import HuggingFaceModel

__all__ = ["HuggingFaceModel"]
