"""The outermost fields of a protobuf message.

protobuf copies a tensor's bytes twice each way, and builds all that a message holds before its size
can be judged. So tensors are cut out and joined on here, and protobuf gets only the rest.
"""

from sparse8_service.errors import RequestError

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def tag_of(number: int) -> int:
    """The byte that starts a string, bytes or message field whose number is below 16."""
    return number << 3 | _SIZED


def prefix(tag: int, size: int) -> bytes:
    """What comes before a field's `size` bytes."""
    encoded = [tag]
    while size > 127:
        encoded.append(size & 127 | 128)
        size >>= 7
    return bytes([*encoded, size])


def fields(message: bytes, most: int) -> list[tuple[int, int, int, int]]:
    """Each field's tag, where it starts, where its value starts, and where it ends."""
    found: list[tuple[int, int, int, int]] = []
    end, length = 0, len(message)
    try:
        while end < length and len(found) < most:
            start = end
            tag, size = message[start], message[start + 1]
            if tag & 0x87 == _SIZED and size < 128:  # by far the commonest
                at = start + 2
                end = at + size
            else:
                tag, at, end = _field(message, start)
            found.append((tag, start, at, end))
    except (IndexError, KeyError):
        raise malformed() from None
    if end > length:
        raise malformed()
    if end < length:
        raise RequestError(f"the message has more than {most} inputs, outputs and parameters")
    return found


def malformed() -> RequestError:
    return RequestError("the message is not valid protobuf of the type that this call takes")


def _field(message: bytes, start: int) -> tuple[int, int, int]:
    tag, at = _varint(message, start)
    if tag & 7 == _VARINT:
        return tag, at, _varint(message, at)[1]
    if tag & 7 == _SIZED:
        size, at = _varint(message, at)
        return tag, at, at + size
    return tag, at, at + _FIXED_BYTES[tag & 7]


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise malformed()
