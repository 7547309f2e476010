"""PyTorch's sparse operator as an MLServer model. This runs in MLServer's own environment."""

import numpy as np
import torch
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class SparseLinear(MLModel):
    async def load(self):
        torch.set_num_threads(1)
        torch.backends.quantized.engine = "fbgemm"
        saved = np.load(self.settings.parameters.uri)
        weight, scales, bias = (
            torch.from_numpy(saved[key]) for key in ("weight", "scales", "bias")
        )
        zero_points = torch.zeros(len(scales), dtype=torch.int64)
        weight = torch._make_per_channel_quantized_tensor(weight, scales.double(), zero_points, 0)
        self._packed = torch.ops.sparse.qlinear_prepack(weight, bias, 1, 4)
        return True

    async def predict(self, request):
        given = request.parameters
        x = torch.from_numpy(NumpyCodec.decode_input(request.inputs[0]))
        x = torch._make_per_tensor_quantized_tensor(x, given.input_scale, given.input_zero_point)
        y = torch.ops.sparse.qlinear(x, self._packed, given.output_scale, given.output_zero_point)
        output = NumpyCodec.encode_output("output", y.int_repr().numpy())
        return InferenceResponse(model_name=self.name, outputs=[output])
