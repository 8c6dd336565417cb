"""Freezes all of a backbone but its last blocks. It goes by the order in which the parts run."""

import re
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from simclr._errors import UserError
from simclr._models.network import in_eval_mode

# What torchvision, timm and transformers call the classes of their repeated units.
_BLOCK = re.compile(r".*(Block|Bottleneck|Layer|Residual)(V\d)?")


def freeze_all_but(backbone: nn.Module, count: int, example: Tensor) -> list[str]:
    """What follows those blocks, such as a last norm, is trained too. Names the frozen modules."""
    order, blocks = _in_running_order(backbone, example), blocks_in_order(backbone, example)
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
    candidates = set(_blocks(backbone)) or set(_layers(backbone))
    return [part for part in _in_running_order(backbone, example) if part in candidates]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for part in filter(has_weights, module.children()):
        yield from [part] if _BLOCK.fullmatch(type(part).__name__) else _blocks(part)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """For a network whose classes do not say."""
    parts = list(filter(has_weights, module.children()))
    for part in parts:
        is_wrapper = isinstance(part, nn.ModuleList) or (len(parts) == 1 and any(part.children()))
        yield from _layers(part) if is_wrapper else [part]


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _in_running_order(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    order: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad(), in_eval_mode(backbone):
        for part in backbone.modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda ran, _: order.append(ran)))
        backbone(example)
    return list(dict.fromkeys(order))
