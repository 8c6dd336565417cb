"""A backbone's blocks in running order: freezing the first ones, and running them apart."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from simclr.io.errors import UserError
from simclr.models.inspection import in_eval_mode

# What torchvision, timm and transformers call the classes of their repeated units.
_BLOCK = re.compile(r".*(Block|Bottleneck|Layer|Residual)(V\d)?")


def freeze_all_but(backbone: nn.Module, count: int, example: Tensor) -> list[str]:
    """Freezes all that runs before the last `count` blocks, and names the frozen modules."""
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
    """A backbone's repeated units, in the order in which they run."""
    candidates = set(_blocks(backbone)) or set(_layers(backbone))
    return [part for part in in_running_order(backbone, example) if part in candidates]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for part in filter(has_weights, module.children()):
        yield from [part] if _BLOCK.fullmatch(type(part).__name__) else _blocks(part)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The children that serve as blocks, for a network whose class names show none."""
    parts = list(filter(has_weights, module.children()))
    for part in parts:
        is_wrapper = isinstance(part, nn.ModuleList) or (len(parts) == 1 and any(part.children()))
        yield from _layers(part) if is_wrapper else [part]


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def in_running_order(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    """The modules that a forward pass calls."""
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
    """A backbone split before one of its blocks. Hooks do that, so any library's model serves."""

    backbone: nn.Module
    block: nn.Module  # the first of the second half
    blank: Tensor  # one image, which carries the forward pass up to the cut

    @classmethod
    def before_last(cls, count: int, backbone: nn.Module, example: Tensor) -> Self | None:
        """Splits a backbone before its last `count` blocks.

        None if the second half takes more from the first than that block's input.
        """
        block = blocks_in_order(backbone, example)[-count]
        cut = cls(backbone, block, torch.zeros_like(example[:1]))
        return cut if cut.completes(cut, example) else None

    @torch.no_grad()
    def completes(self, first: "Cut", example: Tensor) -> bool:
        """Whether this second half, after the other's first, gives this backbone's features."""
        with (
            in_eval_mode(self.backbone),
            in_eval_mode(first.backbone),
            suppress(RuntimeError, IndexError),
        ):
            whole, halves = self.backbone(example), self.back(first.front(example))
            return halves.shape == whole.shape and halves.allclose(whole, rtol=1e-4, atol=1e-6)
        return False

    def front(self, images: Tensor) -> Tensor:
        """Runs the first half, and gives the input of the second."""
        taken: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            taken.append(inputs[0])
            raise _Reached

        with self.block.register_forward_pre_hook(stop), suppress(_Reached):
            self.backbone(images)
        return taken[0]

    def back(self, middle: Tensor) -> Tensor:
        """Runs the second half, and gives the features."""
        with self.entering(middle):
            features: Tensor = self.backbone(self.blank)
        return features

    @contextmanager
    def entering(self, middle: Tensor) -> Iterator[None]:
        """A context in which a forward pass on `blank` goes on from `middle`."""
        with self.block.register_forward_pre_hook(lambda _, inputs: (middle, *inputs[1:])):
            yield

    @contextmanager
    def passing(self) -> Iterator[list[Tensor]]:
        """A context in which each forward pass adds what it had at the cut to the yielded list."""
        taken: list[Tensor] = []
        with self.block.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
            yield taken


@torch.no_grad()
def class_token_parts(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    """The parts of the last block that the features need for the first token alone."""

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for part in filter(has_weights, module.children()):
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
