"""The HTTP client of a sparse8 server: NumPy in and out, binary on the wire."""

from sparse8_client.client import AsyncClient, Client
from sparse8_client.errors import ClientError, ServerError, ServerWarning, TransportError
from sparse8_client.tensors import Inference

__all__ = [
    "AsyncClient",
    "Client",
    "ClientError",
    "Inference",
    "ServerError",
    "ServerWarning",
    "TransportError",
]
