"""A layer's map of blocks as an image inside the page."""

import base64
import struct
import zlib

import numpy as np

from sparse8.spec import Array

_EMPTY, _FULL = (244, 247, 251), (12, 60, 130)
_PALETTE = np.linspace(_EMPTY, _FULL, 256).round().astype(np.uint8).tobytes()


def picture(shades: Array) -> str:
    """A data URL of a PNG. `shades` is a uint8 matrix, in which 255 is a cell with every block."""
    height, width = shades.shape
    rows = np.pad(shades, ((0, 0), (1, 0)))  # each starts with its filter: none
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
        b"PLTE" + _PALETTE,
        b"IDAT" + zlib.compress(rows.tobytes(), 1),
        b"IEND",
    )
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    return "data:image/png;base64," + base64.b64encode(png).decode()
