"""PyTorch's `.pt` files, read without PyTorch. Nothing that a pickle names is imported or run."""

from sparse8.errors import FormatError, NotQuantizedError
from sparse8.formats.contents import COMPRESS_HINT, Contents
from sparse8.formats.limits import Limits
from sparse8.formats.pytorch.archive import Archive
from sparse8.formats.pytorch.module_tree import walk
from sparse8.formats.pytorch.quantized_model import QuantizedModel


def scan(data: bytes, limits: Limits) -> Contents:
    archive = Archive(data, limits)
    modules = list(walk(archive.load(), archive.most_steps))
    if any(module.packed for module in modules):
        return QuantizedModel(archive, modules).contents()
    if archive.has("constants.pkl"):
        constants = list(walk({"constants": archive.load("constants")}, archive.most_steps))
        if any(module.packed for module in constants):
            obstacle = "the module is frozen, so its operators and scales are only in its code"
            return Contents(QuantizedModel(archive, constants).entries(obstacle), obstacle)
    problem = "the file holds no quantized linear layer"
    if any(module.tensor_names for module in modules):
        raise NotQuantizedError(f"{problem}. If it is a float model, {COMPRESS_HINT}")
    raise FormatError(problem)
