"""Contexts that replace some of torch's operations with ones that are faster on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MAX_TOKENS = 600  # the whole attention matrix is held in memory
_INT8_MAX = 127


class PlainAttention(TorchFunctionMode):
    """Computes short, unmasked attention as two matrix products, which is faster in CPU bf16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func is F.multi_head_attention_forward:
            # On transposed inputs, torch would copy the weights for each token: 460 MB in SigLIP.
            args = (*(each.contiguous() for each in args[:3]), *args[3:])
        if func is F.scaled_dot_product_attention and len(args) == 3:
            scale = options.pop("scale", None)
            is_plain = not any(isinstance(value, Tensor) or value for value in options.values())
            is_short = args[1].shape[-2] <= _MAX_TOKENS
            if is_plain and is_short and torch.is_autocast_enabled("cpu"):
                queries, keys, values = args
                scale = queries.shape[-1] ** -0.5 if scale is None else scale
                return (scale * queries @ keys.mT).softmax(dim=-1) @ values
        return func(*args, **kwargs or {})


class Int8Linears(TorchFunctionMode):
    """Runs frozen linear layers in int8, for transformers on CPUs without fast bf16."""

    def __init__(self) -> None:
        super().__init__()
        self._quantized: dict[nn.Parameter, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func is F.linear and len(args) == 3 and isinstance(args[1], nn.Parameter)):
            return func(*args, **kwargs or {})
        inputs, weight, bias = args
        if weight not in self._quantized:
            self._quantized[weight] = _quantize_rows(weight.detach())
        matrix, matrix_scales = self._quantized[weight]
        rows, row_scales = _quantize_rows(inputs.reshape(-1, inputs.shape[-1]))
        outputs = torch._int_mm(rows, matrix.T).float().mul_(row_scales)
        shift = outputs.new_zeros(()) if bias is None else bias
        torch.addcmul(shift, outputs, matrix_scales.T, out=outputs)
        return outputs.view(*inputs.shape[:-1], -1)


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises each row with its own scale, so one token's outliers do not affect others."""
    largest = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    scales = largest.clamp(min=1e-20) / _INT8_MAX
    return (rows * scales.reciprocal()).round_().to(torch.int8), scales
