"""Gives freed memory back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps what was freed below a live block, as much of a file is after loading."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
