"""Finds a backbone's blocks, freezes the early ones, and splits the network between two."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from simclr.io.errors import UserError
from simclr.models.inspection import in_eval_mode

# Matches the class names of the repeated blocks in torchvision, timm and transformers.
_BLOCK = re.compile(r".*(Block|Bottleneck|Layer|Residual)(V\d)?")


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


class _Reached(Exception):
    """Ends a forward pass at the cut."""


@dataclass(frozen=True)
class Cut:
    """A backbone split in two before one of its blocks. It uses hooks, so any model works."""

    backbone: nn.Module
    block: nn.Module  # the first block of the second half
    blank: Tensor  # a dummy image, which takes the forward pass up to the cut

    @classmethod
    @torch.no_grad()
    def before_last(cls, count: int, backbone: nn.Module, example: Tensor) -> Self | None:
        """Splits before the last `count` blocks. Returns None if a skip connection crosses."""
        block = blocks_in_order(backbone, example)[-count]
        cut = cls(backbone, block, torch.zeros_like(example[:1]))
        with in_eval_mode(backbone), suppress(RuntimeError, IndexError):
            whole, halves = backbone(example), cut.back(cut.front(example))
            if halves.shape == whole.shape and halves.allclose(whole, rtol=1e-4, atol=1e-6):
                return cut
        return None

    def front(self, images: Tensor) -> Tensor:
        """Runs the first half, and returns the input of the second."""
        taken: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            taken.append(inputs[0])
            raise _Reached

        with self.block.register_forward_pre_hook(stop), suppress(_Reached):
            self.backbone(images)
        return taken[0]

    def back(self, middle: Tensor) -> Tensor:
        """Runs the second half, and returns the features."""
        with self.entering(middle):
            features: Tensor = self.backbone(self.blank)
        return features

    def entering(self, middle: Tensor) -> RemovableHandle:
        """A context in which a forward pass on `blank` continues from `middle` at the cut."""
        return self.block.register_forward_pre_hook(lambda _, inputs: (middle, *inputs[1:]))


@torch.no_grad()
def class_token_parts(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    """The parts of the last block that the features need for the first token alone."""

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for part in filter(_has_weights, module.children()):
            yield from [part] if _needs_first_token_only(part, backbone, example) else within(part)

    with in_eval_mode(backbone):
        return [
            part
            for last in blocks_in_order(backbone, example)[-1:]
            if _gives_tokens(last, backbone, example)
            for part in within(last)
        ]


@contextmanager
def first_token_only(parts: Sequence[nn.Module]) -> Iterator[None]:
    """A context in which these parts work on the first token, and give its result for all."""
    counts: list[int] = []

    def narrow(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        counts.append(inputs[0].shape[1])
        return (inputs[0][:, :1],)

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.expand(-1, counts.pop(), -1)

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(narrow))
            hooks.enter_context(part.register_forward_hook(widen))
        yield


def _is_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3


def _gives_tokens(block: nn.Module, backbone: nn.Module, example: Tensor) -> bool:
    inputs: list[Any] = []
    with block.register_forward_pre_hook(lambda _, given: inputs.extend(given[:1])):
        backbone(example)
    return any(map(_is_tokens, inputs))


def _needs_first_token_only(part: nn.Module, backbone: nn.Module, example: Tensor) -> bool:
    """Whether the features depend on this part through its first token alone.

    NaN in the part's other tokens would reach the features by any path, however faint.
    """
    fits: list[bool] = []

    def spoil(_: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        fits.append(len(inputs) == 1 and not named and _is_tokens(inputs[0]))
        fits[-1] = fits[-1] and inputs[0].shape[1] > 1  # else that axis may be the images'
        return ((_spoilt(inputs[0]),), named) if fits[-1] else None

    def check(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        fits[-1] = fits[-1] and _is_tokens(output) and output.shape[:2] == inputs[0].shape[:2]
        return _spoilt(output) if fits[-1] else None

    with (
        part.register_forward_pre_hook(spoil, with_kwargs=True),
        part.register_forward_hook(check),
    ):
        features = backbone(example)
    return fits == [True] and bool(features.isfinite().all())


def _spoilt(tokens: Tensor) -> Tensor:
    return torch.cat([tokens[:, :1], tokens[:, 1:] * torch.nan], dim=1)
