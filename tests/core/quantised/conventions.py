"""Each scaled convention written and read with torch alone, as its own tools do it."""

import json
from typing import NamedTuple

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def text_tensor(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


class Convention(NamedTuple):
    scale: str
    dtype: torch.dtype = E4M3
    block: tuple[int, int] | None = None
    scale_shape: tuple[int, ...] | None = None
    scale_type: torch.dtype = torch.float32
    beside: dict | None = None
    marker: torch.Tensor | None = None
    codes: str = "weight"
    has_zero: bool = False

    def _spread(self, grid, shape):
        height, width = map(min, self.block or shape, shape)
        grid = grid.double().reshape(-(-shape[0] // height), -1)
        return grid.repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]

    def encode(self, module, weight):
        weight = weight.float()
        block = tuple(map(min, self.block or weight.shape, weight.shape))

        def largest(values):
            return torch.max_pool2d(values[None], block, ceil_mode=True)[0].clamp(min=0)

        top = 127 if self.dtype is torch.int8 else torch.finfo(self.dtype).max
        scale, zero = largest(weight.abs()) / top, 0
        if self.has_zero:
            scale = (largest(weight) + largest(-weight)) / 255
            zero = (largest(-weight) / scale).round() - 128
        if self.scale_type is torch.uint8:
            scale = scale.log2().ceil() + 127
        stored = (1 / scale if self.codes == "float8_data" else scale).to(self.scale_type)
        stored = stored if self.scale_shape is None else stored.reshape(self.scale_shape)
        layer = {self.scale: stored, **{k: v.clone() for k, v in (self.beside or {}).items()}}
        codes = weight / self._spread(self._multiplier(stored), weight.shape)
        if self.has_zero:
            layer["weight_zero_point"] = zero.to(torch.int8)
            codes += self._spread(zero, weight.shape)
        codes = codes.round() if self.dtype is torch.int8 else codes
        layer[self.codes] = codes.clamp(-top - self.has_zero, top).float().to(self.dtype)
        if self.codes == "float8_data":
            layer |= {"scale_reciprocal": 1 / stored, "weight": torch.zeros(1).bfloat16()}
        return {f"{module}.{name}": tensor for name, tensor in layer.items()}

    def _multiplier(self, stored):
        if stored.dtype is torch.uint8:
            return 2.0 ** (stored.double() - 127)
        return 1 / stored.double() if self.codes == "float8_data" else stored

    def decode(self, tensors, module):
        codes = tensors[f"{module}.{self.codes}"].double()
        if self.has_zero:
            codes = codes - self._spread(tensors[f"{module}.weight_zero_point"], codes.shape)
        scales = self._multiplier(tensors[f"{module}.{self.scale}"])
        return codes * self._spread(scales, codes.shape)

    def quantise(self, weights, prefix=""):
        """The state dict with every matrix in a block quantised."""
        tensors = {} if self.marker is None else {f"{prefix}scaled_fp8": self.marker}
        for key, weight in weights.items():
            if weight.dim() == 2 and "blocks." in key:
                tensors |= self.encode(prefix + key.removesuffix(".weight"), weight)
            else:
                tensors[prefix + key] = weight
        return tensors


ROW = (1, 1 << 30)
_INPUT = torch.tensor(0.37)
CONVENTIONS = {
    "comfy-old": Convention(
        "scale_weight",
        scale_shape=(),
        beside={"scale_input": _INPUT},
        marker=torch.zeros(2).to(E4M3),
    ),
    "comfy-old-e5m2": Convention("scale_weight", E5M2, None, (), marker=torch.zeros(0).to(E5M2)),
    "comfy-new": Convention(
        "weight_scale",
        scale_shape=(),
        beside={"input_scale": _INPUT, "comfy_quant": text_tensor({"format": "float8_e4m3fn"})},
    ),
    "comfy-int8": Convention(
        "weight_scale",
        torch.int8,
        scale_shape=(),
        beside={"comfy_quant": text_tensor({"format": "int8_tensorwise"})},
    ),
    "flux-fp8-api": Convention(
        "scale",
        scale_shape=(),
        beside={"input_scale": _INPUT, "input_scale_reciprocal": 1 / _INPUT},
        codes="float8_data",
    ),
    "deepseek": Convention("weight_scale_inv", block=(128, 128)),
    "deepseek-powers": Convention("weight_scale_inv", block=(128, 128), scale_type=torch.uint8),
    "compressed-tensor": Convention("weight_scale", scale_shape=(1,), scale_type=torch.bfloat16),
    "compressed-groups": Convention("weight_scale", block=(1, 32), scale_type=torch.float16),
    "compressed-zeros": Convention("weight_scale", torch.int8, ROW, has_zero=True),
    "lightx2v": Convention("weight_scale", block=ROW),
    "lightx2v-int8": Convention("weight_scale", torch.int8, ROW),
    "musubi": Convention("scale_weight", block=ROW, scale_shape=(-1, 1, 1)),
}
