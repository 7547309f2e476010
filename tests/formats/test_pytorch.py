"""What a PyTorch file may not do. tests/peers reads files that PyTorch writes live."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from sparse8 import Sparse8Error, formats
from sparse8.formats.limits import DEFAULT_LIMITS
from sparse8.formats.pytorch.archive import Archive, PickledTensor
from tests.formats.samples import zipped


def view(offset, shape, strides):
    """A tensor over a storage that holds 0 to 11."""
    members = {"a/data.pkl": b"", "a/data/0": np.arange(12, dtype="<i4").tobytes()}
    tensor = PickledTensor("torch.IntStorage", "0", offset, shape, strides, None)
    return Archive(zipped(members), DEFAULT_LIMITS).array(tensor)


def test_offsets_and_strides_are_honoured():
    assert view(1, (2, 3), (1, 4)).tolist() == [[1, 5, 9], [2, 6, 10]]
    assert view(11, (2,), (0,)).tolist() == [11, 11]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ((12, (1,), (1,)), "outside its storage of 12"),
        ((3, (2, 3), (1, 4)), "outside its storage of 12"),
        ((5, (2,), (-1,)), "whole numbers from 0"),
        ((0, (2**20, 2**20), (0, 0)), "repeat its storage"),
    ],
)
def test_a_view_is_checked_against_its_storage(layout, message):
    with pytest.raises(Sparse8Error, match=message):
        view(*layout)


def test_a_zip_that_inflates_too_far_names_its_limit():
    data = zipped({"a/data.pkl": bytes(2000)})
    with pytest.raises(Sparse8Error, match="max_inflated_bytes"):
        formats.read(data, "pytorch", limits=formats.Limits(max_inflated_bytes=1000))


def test_deep_nesting_is_refused():
    nested = b"\x80\x02" + b"]" * 10_000 + b"a" * 9_999 + b"."
    with pytest.raises(Sparse8Error, match="nested too deep"):
        formats.read(zipped({"a/data.pkl": nested}), "pytorch")


def test_nothing_in_a_pickle_is_called(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(Sparse8Error, match="no quantized"):
        formats.read(zipped({"a/data.pkl": pickle.dumps(Touch())}), "pytorch")
    assert not list(tmp_path.iterdir())
