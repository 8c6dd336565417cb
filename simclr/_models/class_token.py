"""Where the features are the class token, most of the last block's work on the others is lost."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from simclr._models.blocks import blocks_in_order, has_weights
from simclr._models.network import in_eval_mode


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
    """Inside, these parts work on the first token, and give its result for all."""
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
    """NaN in the part's other tokens would reach the features by any path, however faint."""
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
