"""Finds a backbone's blocks, to freeze them or to adapt them."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from simclr.io.errors import UserError
from simclr.models.inspection import State, in_eval_mode, state_of

# Matches the class names of the repeated blocks in torchvision, timm and transformers.
_BLOCK = re.compile(r".*(Block|Bottleneck|Layer|Residual)(V\d)?")
Layer = nn.Linear | nn.Conv2d
_ADAPTED_FRACTION = 0.75  # of the blocks get adapters. The earlier ones need no backward pass
_CONV_OPTIONS = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
DEFAULT_ADAPTER_RANK = 8


def freeze_all_but(backbone: nn.Module, count: int, example: Tensor) -> list[str]:
    """Freezes everything before the last `count` blocks. Returns the frozen modules' names."""
    order, blocks = in_running_order(backbone, example), blocks_in_order(backbone, example)
    if count > len(blocks):
        raise UserError(
            f"model.train_blocks is {count}, and the backbone has {len(blocks)} blocks. Lower it, "
            "or set it to all."
        )
    later = order[order.index(blocks[-count]) :]
    trained = {inner for part in later for inner in part.modules()}
    frozen = {name: part for name, part in backbone.named_modules() if part not in trained}
    for part in frozen.values():
        for weight in part.parameters(recurse=False):
            weight.requires_grad_(False)
    return list(frozen)


def blocks_in_order(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    """A backbone's repeated blocks, in execution order."""
    candidates = set(_blocks(backbone)) or set(_layers(backbone))
    return [part for part in in_running_order(backbone, example) if part in candidates]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for part in filter(_has_weights, module.children()):
        yield from [part] if _BLOCK.fullmatch(type(part).__name__) else _blocks(part)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The child modules to treat as blocks, if no class name identifies any."""
    parts = list(filter(_has_weights, module.children()))
    for part in parts:
        is_wrapper = isinstance(part, nn.ModuleList) or (len(parts) == 1 and any(part.children()))
        yield from _layers(part) if is_wrapper else [part]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def in_running_order(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    """The modules that a forward pass calls, in order."""
    order: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad(), in_eval_mode(backbone):
        for part in backbone.modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda ran, _: order.append(ran)))
        backbone(example)
    return list(dict.fromkeys(order))


class Adapters(nn.ModuleList):
    """Freezes a backbone, and adds low-rank adapters (LoRA; Hu et al., 2022) to later blocks."""

    def __init__(self, backbone: nn.Module, rank: int, example: Tensor) -> None:
        blocks, ran = blocks_in_order(backbone, example), set(in_running_order(backbone, example))
        adapted = blocks[-round(_ADAPTED_FRACTION * len(blocks)) :]
        later = ran & {part for block in adapted for part in block.modules()}
        # Subclasses are skipped: they may transform their weight, which would break the merge.
        self._names = [
            name
            for name, part in backbone.named_modules()
            if part in later
            and type(part) in (nn.Linear, nn.Conv2d)
            and getattr(part, "groups", 1) == 1
        ]
        layers: list[Any] = [backbone.get_submodule(name) for name in self._names]
        super().__init__(_Adapter(layer, rank) for layer in layers)
        backbone.requires_grad_(False)
        for layer, adapter in zip(layers, self, strict=True):
            layer.register_forward_hook(adapter)

    @torch.no_grad()
    def merged_into(self, backbone: nn.Module) -> State:
        """Returns the backbone's state dict with the adapters added to its weights."""
        merged = copy.deepcopy(backbone).float()
        for name, adapter in zip(self._names, self, strict=True):
            weight = merged.get_parameter(f"{name}.weight")
            up, down = (adapter.get_parameter(f"{x}.weight").flatten(1) for x in ("up", "down"))
            weight.add_((up.float() @ down.float()).view(weight.shape))
        return state_of(merged)


class _Adapter(nn.Module):
    """A forward hook that adds a low-rank function of the layer's input, initially zero."""

    down: Layer
    up: Layer

    def __init__(self, layer: Layer, rank: int) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape[:2]
        if isinstance(layer, nn.Linear):
            self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        else:
            window = {key: getattr(layer, key) for key in _CONV_OPTIONS}
            self.down = nn.Conv2d(inputs, rank, bias=False, **window)
            self.up = nn.Conv2d(rank, outputs, 1, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, _: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self.up(self.down(inputs[0]))
