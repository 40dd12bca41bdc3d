"""Linear layers and convolutions in 8-bit integers, for detection on an x86 CPU.

Weights are rounded once, with a scale for each output channel. Each input is rounded as it comes,
over its own range, so nothing is calibrated. Outputs are float32.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.utils.compilation import compile_kernel

Array = np.ndarray
MIN_FAN_IN = 128  # With fewer inputs for each output, rounding them costs what the product saves.
# AVX2 adds two products in 16 bits, where 2 * 255 * 63 fits and 2 * 255 * 127 would saturate.
MAX_WEIGHT = 63
NO_ACTIVATION = "none", (), ""
FLOAT_OUTPUT = 1.0, 0, torch.float32  # These are the output's scale, zero point and type.


def replace_with_int8(network: nn.Module) -> None:
    """Subclasses of the two layers, such as a `Predictor`, stay as they are."""
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.in_features >= MIN_FAN_IN:
            layer.__class__ = Int8Linear
        elif type(layer) is nn.Conv2d and layer.weight[0].numel() >= MIN_FAN_IN:
            is_plain = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
            if is_plain and layer.groups == 1 and layer.in_channels > 3:  # The image stays exact.
                layer.__class__ = Int8Conv2d
        elif type(layer) is nn.GroupNorm:
            # With channels last, its sums depend on the thread count, and rounding amplifies that.
            layer.register_forward_pre_hook(_make_input_contiguous)


def _make_input_contiguous(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].contiguous()


class _Int8Layer(nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        """Packed weights cannot be copied or pickled, so a copy packs its own."""
        return {name: value for name, value in vars(self).items() if name != "packed_weight"}


class Int8Linear(_Int8Layer, nn.Linear):
    """Each input row has its own range, as a few of a ViT's tokens are far larger than the rest.

    With row = scale * integers + low, the output is scale * (integers @ W^T) + low * sum(W) + bias.
    """

    @cached_property
    def packed_weight(self) -> tuple[Tensor, ...]:
        weight, scales, zero_points = quantize_weight(self.weight)
        packed = torch.ops.onednn.qlinear_prepack(weight, None)
        return packed, scales, zero_points, scales * weight.sum(dim=1)

    def forward(self, features: Tensor) -> Tensor:
        if features.numel() == 0:
            return super().forward(features)
        rows = features.reshape(-1, self.in_features).contiguous()
        lows = rows.amin(dim=1)
        scales = (rows.amax(dim=1) - lows).clamp_(min=1e-12) / 255
        integers, (*weight, weight_sums) = _round_rows(rows, lows, scales), self.packed_weight
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, 0, *weight, None, *FLOAT_OUTPUT, *NO_ACTIVATION
        )
        bias = torch.zeros_like(weight_sums) if self.bias is None else self.bias
        _rescale_rows(*(tensor.numpy() for tensor in (outputs, lows, scales, weight_sums, bias)))
        return outputs.view(*features.shape[:-1], self.out_features)


class Int8Conv2d(_Int8Layer, nn.Conv2d):
    @cached_property
    def packed_weight(self) -> tuple[Tensor, Tensor, Tensor]:
        weight, scales, zero_points = quantize_weight(self.weight)
        packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, *self._geometry, None)
        return packed, scales, zero_points

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.groups

    def forward(self, features: Tensor) -> Tensor:
        if features.numel() == 0 or features.ndim != 4:
            return super().forward(features)
        cells = features.permute(0, 2, 3, 1).contiguous()
        low, high = map(float, torch.aminmax(cells))
        # Zero, which the padding is made of, must be an integer. That costs one of the 255 steps.
        scale = (max(high, 1e-12) - min(low, 0)) / 254
        zero_point = math.ceil(-min(low, 0) / scale)
        lows, scales = torch.tensor([[-zero_point * scale], [scale]])
        integers = _round_rows(cells.view(1, -1), lows, scales).view_as(cells)
        outputs: Tensor = torch.ops.onednn.qconv_pointwise(
            *(integers.permute(0, 3, 1, 2), scale, zero_point),
            *(*self.packed_weight, self.bias, *self._geometry),
            *(*FLOAT_OUTPUT, *NO_ACTIVATION),
        )
        return outputs


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The integers, and each output channel's scale and zero point."""
    scales = weight.flatten(1).abs().amax(dim=1).clamp(min=1e-12) / MAX_WEIGHT
    integers = (weight / scales.view(-1, *[1] * (weight.ndim - 1))).round().to(torch.int8)
    return integers.contiguous(), scales, torch.zeros_like(scales, dtype=torch.int64)


def _round_rows(rows: Tensor, lows: Tensor, scales: Tensor) -> Tensor:
    """The uint8 integers for which row = scale * integers + low."""
    integers = torch.empty_like(rows, dtype=torch.uint8)
    _fill_integers(*(tensor.numpy() for tensor in (rows, lows, scales, integers)))
    return integers


@compile_kernel(fastmath=True)
def _fill_integers(rows: Array, lows: Array, scales: Array, integers: Array) -> None:
    for i in range(len(rows)):
        factor, low = np.float32(1) / scales[i], lows[i]
        for j in range(rows.shape[1]):
            integers[i, j] = np.int32((rows[i, j] - low) * factor + np.float32(0.5))


@compile_kernel(fastmath=True)
def _rescale_rows(outputs: Array, lows: Array, scales: Array, sums: Array, bias: Array) -> None:
    for i in range(len(outputs)):
        scale, low = scales[i], lows[i]
        for j in range(outputs.shape[1]):
            outputs[i, j] = scale * outputs[i, j] + low * sums[j] + bias[j]
