import numpy as np

from sparse8.compression.evaluate.judging import Judge
from tests.compression.whole.models import model_of, relative


def test_onnx_runtimes_int8_is_right_where_eight_bit_weights_would_saturate():
    text = "sums (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, weights) }"
    runner, _ = Judge(model_of(text, weights=np.ones((64, 32)))).int8
    (found,) = runner({"x": np.ones((4, 64), np.float32)})
    assert relative(found, np.full((4, 32), 64)) < 0.01
