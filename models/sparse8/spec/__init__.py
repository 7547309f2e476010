"""What a model and a call are: validated definitions. Nothing here compiles or packs."""

from sparse8.spec import values
from sparse8.spec.activations import ACTIVATIONS
from sparse8.spec.parameters import PARAMETERS
from sparse8.spec.state import LayerState
from sparse8.spec.values import Array

__all__ = ["ACTIVATIONS", "PARAMETERS", "Array", "LayerState", "values"]
