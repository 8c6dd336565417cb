"""Dynamically quantised int8 linear layers, for frozen transformers on CPUs without fast bf16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_INT8_MAX = 127


class Int8Linears(TorchFunctionMode):
    """A context in which linear layers run in int8. Their weights must not change."""

    def __init__(self) -> None:
        super().__init__()
        self._quantized: dict[nn.Parameter, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and len(args) == 3 and isinstance(args[1], nn.Parameter):
            return self._linear(*args)
        return func(*args, **kwargs or {})

    def _linear(self, inputs: Tensor, weight: nn.Parameter, bias: Tensor | None) -> Tensor:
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
