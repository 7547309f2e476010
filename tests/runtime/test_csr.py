import numpy as np
import pytest
import scipy.sparse

from sparse8 import CsrMatrix, Sparse8Error
from tests.layers import assert_same, random_input

WEIGHT = (
    random_input(23, 31, dtype="f4") * (random_input(23, 31) < 60) * (np.arange(23) != 4)[:, None]
)


def test_dense_comes_back():
    matrix = CsrMatrix.from_dense(WEIGHT)
    assert_same(matrix.to_dense(), WEIGHT)
    assert (matrix.shape, matrix.nnz) == (WEIGHT.shape, np.count_nonzero(WEIGHT))


@pytest.mark.parametrize("width", [0, 1, 7, 8, 17, 33, 64, 65, 128, 200])
def test_the_product_matches_scipy(width):
    matrix, x = CsrMatrix.from_dense(WEIGHT), random_input(width, 31, dtype="f4").T
    expected = scipy.sparse.csr_array(WEIGHT) @ x
    np.testing.assert_allclose(matrix @ x, expected, atol=1e-5, strict=True)
    out = np.full_like(expected, 3, order="C")
    assert matrix.matmul(x, out, accumulate=True) is out
    np.testing.assert_allclose(out, expected + 3, atol=1e-5)
    np.testing.assert_allclose(matrix.matmul(x, out), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((30, 2)),), r"must be \[31, n\]"),
        ((np.ones((31, 2)), np.ones((23, 2))), "float32"),
        ((np.ones((31, 2)), np.ones((2, 23), "f4").T), "contiguous"),
        ((np.ones((31, 2)), None, True), "out is absent"),
    ],
)
def test_bad_operands_are_refused(arguments, message):
    with pytest.raises(Sparse8Error, match=message):
        CsrMatrix.from_dense(WEIGHT).matmul(*arguments)
