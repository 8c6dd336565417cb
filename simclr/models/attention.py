"""Attention as two matrix products, which in bf16 on a CPU is faster than the fused kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MAX_TOKENS = 600  # the whole attention matrix is held in memory


class PlainAttention(TorchFunctionMode):
    """A context that computes short, unmasked attention under CPU autocast in that way."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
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
