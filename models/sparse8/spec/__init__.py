"""What a model and a call are: validated definitions. Nothing here compiles or packs."""

from sparse8.spec import values
from sparse8.spec.activations import ACTIVATIONS
from sparse8.spec.density_map import density
from sparse8.spec.metadata import Metadata
from sparse8.spec.model import ChainState, ModelState
from sparse8.spec.parameters import PARAMETERS
from sparse8.spec.state import BOUND_FIELDS, LayerState
from sparse8.spec.values import Array

__all__ = [
    "ACTIVATIONS",
    "BOUND_FIELDS",
    "PARAMETERS",
    "Array",
    "ChainState",
    "LayerState",
    "Metadata",
    "ModelState",
    "density",
    "values",
]
