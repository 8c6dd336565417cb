"""Inspects any backbone (its device, features and input), and compares and loads state dicts."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from simclr.io.console import some
from simclr.io.errors import UserError, first_line
from simclr.models.architecture import SMALL, TORCHVISION, Architecture

State = dict[str, Tensor]


def count_features(backbone: nn.Module, architecture: Architecture, size: tuple[int, ...]) -> int:
    """Counts a backbone's features by running it once.

    Refuses a size that the backbone cannot take, and a backbone whose output is not [N, D].
    """
    images = torch.zeros(2, architecture.bands, size[0], size[1], device=device_of(backbone))
    try:
        with torch.no_grad(), in_eval_mode(backbone):
            features = backbone(images)
    except (RuntimeError, ValueError, AssertionError) as error:
        has_stems = architecture.base_model in (SMALL, *TORCHVISION)
        remedy = ", or try model.stem=small" if has_stems else ""
        raise UserError(
            f"{architecture} cannot take images of {size[0]} x {size[1]} x {architecture.bands} "
            f"({first_line(error)}). Change dataset.input_shape or augment.view_scale{remedy}."
        ) from error
    if not isinstance(features, Tensor) or features.shape[:-1] != (len(images),):
        given = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"{architecture} gives {given} for {len(images)} images, but must give a tensor "
            "[N, D]. End it with a pooling and nn.Flatten()."
        )
    return features.shape[1]


def example_for(backbone: nn.Module, channels: int, size: tuple[int, ...]) -> Tensor:
    """A batch of two noise images. It does not use the global random generator."""
    noise = torch.randn(2, channels, *size[:2], generator=torch.Generator().manual_seed(0))
    return noise.to(device_of(backbone))


def device_of(module: nn.Module) -> torch.device:
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Temporarily sets eval mode. A module already in it is left alone, which threads rely on."""
    modes = {part: part.training for part in module.modules()}
    if not any(modes.values()):
        yield
        return
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def state_of(module: nn.Module) -> State:
    """A module's state dict in float32, even under mixed precision."""
    state = module.state_dict()
    return {key: x.float() if x.is_floating_point() else x for key, x in state.items()}


def differences(expected: State, found: State) -> dict[str, list[str]]:
    """The keys that are missing, unexpected or of another shape."""
    # Older files lack BatchNorm's step counts, which no output depends on.
    wanted, given = ({k for k in x if not k.endswith("_tracked")} for x in (expected, found))
    reshaped = [key for key in wanted & given if expected[key].shape != found[key].shape]
    faults = {"missing": wanted - given, "unexpected": given - wanted, "of another shape": reshaped}
    return {fault: sorted(keys) for fault, keys in faults.items()}


def refuse_differences(found: dict[str, list[str]], problem: str) -> None:
    """Raises an error that lists any keys in a result of `differences`."""
    if faults := [f"{kind}: {some(keys)}" for kind, keys in found.items() if keys]:
        raise UserError(f"{problem} ({'; '.join(faults)}). Give the whole weights of one network.")


def load_exactly(module: nn.Module, state: State, problem: str) -> None:
    """Loads a state dict, and refuses one that does not fit or is not finite."""
    own = module.state_dict()
    refuse_differences(differences(own, state), problem)
    if broken := [key for key, tensor in state.items() if not tensor.isfinite().all()]:
        raise UserError(
            f"{problem}: {some(broken)} hold NaN or infinity. Use an earlier checkpoint."
        )
    module.load_state_dict({key: state.get(key, tensor) for key, tensor in own.items()})


def under(prefix: str, state: State) -> State:
    """The tensors whose keys start with a prefix, without it."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def with_shared_copies(state: State) -> State:
    """Makes equal matrices share one tensor, so that a file stores them once."""
    distinct: dict[tuple[object, ...], list[Tensor]] = {}

    def first_equal(tensor: Tensor) -> Tensor:
        alike = distinct.setdefault((tensor.shape, tensor.dtype, *tensor.ravel()[:4].tolist()), [])
        alike.append(tensor)
        return next((each for each in alike if each.equal(tensor)), tensor)

    return {key: first_equal(x) if x.ndim > 1 else x for key, x in state.items()}
