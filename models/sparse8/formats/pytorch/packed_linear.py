"""One PyTorch linear module as a layer state."""

from dataclasses import dataclass
from typing import Any

from sparse8.errors import FormatError, shown
from sparse8.formats.contents import COMPRESS_HINT
from sparse8.formats.pytorch.archive import Archive, PickledTensor
from sparse8.formats.pytorch.module_tree import Module
from sparse8.formats.pytorch.unpickle import Instance, Name
from sparse8.formats.weights import Weights, qparams_fields
from sparse8.spec.activations import RELU
from sparse8.spec.state import PYTORCH_FIELDS, LayerState
from sparse8.spec.values import Array, single

_DYNAMIC_VERSION = 4  # a state dict's only sign of a dynamic Linear; a static one has 3


@dataclass
class PackedLinear:
    archive: Archive
    module: Module
    packed: tuple[Any, ...]
    input_qparams: tuple[Any, Any] | None

    @property
    def shape(self) -> tuple[Any, ...]:
        weight = PickledTensor.of(self.packed[0])
        return weight.shape if weight else self.packed[-2:]

    def decode(self) -> LayerState:
        defaults = self._defaults()
        if weight := PickledTensor.of(self.packed[0]):
            bias = self._plain(self.packed[1], "bias")
            return self._weights(weight).to_state(bias, self._block(), **defaults)
        fields = dict(zip(PYTORCH_FIELDS, self.packed, strict=True))
        return LayerState.parse(self._plain_fields(fields) | defaults)

    def _defaults(self) -> dict[str, Any]:
        module, fields = self.module, {}
        if module.is_fused:
            if module.class_name != "LinearReLU":
                raise FormatError(
                    f"{module.label} fuses an operator that sparse8 can't run; only ReLU is allowed"
                )
            fields["activation"] = RELU
        output = self._plain_fields(qparams_fields("output", qparams_of(module)))
        if self._is_dynamic(output):
            return fields
        if self._may_hide_relu(output):
            fields["activation"] = RELU
        return fields | output | self._plain_fields(qparams_fields("input", self.input_qparams))

    def _is_dynamic(self, output: dict[str, Any]) -> bool:
        """A dynamic module has output qparams too, left at (1.0, 0) and never used."""
        version = self.module.attributes.get("version")
        if self.module.kind or version is not None:
            return ".dynamic." in self.module.kind or version == _DYNAMIC_VERSION
        return [single(value, name, FormatError) for name, value in output.items()] == [1, 0]

    def _may_hide_relu(self, output: dict[str, Any]) -> bool:
        """A state dict doesn't name a fused ReLU, but a calibrated range from zero acts as one."""
        if self.module.kind or not output or not PickledTensor.of(self.packed[0]):
            return False
        scale, zero_point = (single(value, name, FormatError) for name, value in output.items())
        return bool(zero_point == 0 and scale != 1)

    def _weights(self, weight: PickledTensor) -> Weights:
        match weight.quantizer:
            case (Name("torch.per_tensor_affine"), scales, zero_points):
                axis = 0
            case (Name("torch.per_channel_affine"), scales, zero_points, int(axis)):
                pass
            case None:
                raise FormatError(f"the weight is not quantized; {COMPRESS_HINT}")
            case other:
                raise FormatError(
                    f"the weight's quantizer is {shown(other)}; "
                    "it must be per_tensor_affine or per_channel_affine"
                )
        scales, zero_points = self._plain(scales, "scales"), self._plain(zero_points, "zero_points")
        return Weights(self.archive.array(weight), scales, zero_points, axis)

    def _block(self) -> tuple[int, int]:
        match self.packed[2:]:
            case (
                (int(height), int(width), *_)
                | ([int(height), int(width)],)
                | (Instance(args=([int(height), int(width)],)),)
            ) if not isinstance(height, bool):
                return height, width
        return 1, 4

    def _plain_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self._plain(value, name) for name, value in fields.items()}

    def _plain(self, value: Any, field: str) -> Array | float | None:
        if tensor := PickledTensor.of(value):
            return self.archive.array(tensor)
        if value is None or isinstance(value, int | float):
            return value
        raise FormatError(f"{field} is {shown(value)}; it must be a tensor or a number")


def qparams_of(module: Module) -> tuple[Any, Any] | None:
    scale, zero_point = module.attributes.get("scale"), module.attributes.get("zero_point")
    return None if scale is None or zero_point is None else (scale, zero_point)
