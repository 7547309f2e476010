"""How an error is answered over gRPC."""

from grpc import StatusCode

from sparse8.errors import Sparse8Error
from sparse8_service.errors import as_query

#: By error code. Any other is bad input, INVALID_ARGUMENT.
_STATUSES = {
    "unauthorized": StatusCode.UNAUTHENTICATED,
    "forbidden": StatusCode.PERMISSION_DENIED,
    "unknown_model": StatusCode.NOT_FOUND,
    "too_large": StatusCode.RESOURCE_EXHAUSTED,
    "too_slow": StatusCode.RESOURCE_EXHAUSTED,
    "abandoned": StatusCode.CANCELLED,
    "damaged_model": StatusCode.DATA_LOSS,
    "internal_error": StatusCode.INTERNAL,
    "overloaded": StatusCode.UNAVAILABLE,
    "store_unavailable": StatusCode.UNAVAILABLE,
}
# Clients take 8 KB of metadata in all, and escaping may triple a message.
_MESSAGE_BYTES = 2400


def status_of(error: Sparse8Error) -> StatusCode:
    return _STATUSES.get(error.code, StatusCode.INVALID_ARGUMENT)


def message_of(error: Sparse8Error) -> str:
    encoded = error.spelled(as_query).encode(errors="replace")
    return encoded[:_MESSAGE_BYTES].decode(errors="ignore")
