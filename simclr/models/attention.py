"""Attention as two matrix products. In bf16, a CPU does those far sooner than the fused kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MOST_TOKENS = 600  # the weights of all pairs are held in memory


class PlainAttention(TorchFunctionMode):
    """A context in which attention under a CPU's autocast is two matrix products, where it can."""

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
            is_short = args[1].shape[-2] <= _MOST_TOKENS
            if is_plain and is_short and torch.is_autocast_enabled("cpu"):
                queries, keys, values = args
                scale = queries.shape[-1] ** -0.5 if scale is None else scale
                return (scale * queries @ keys.mT).softmax(dim=-1) @ values
        return func(*args, **kwargs or {})
