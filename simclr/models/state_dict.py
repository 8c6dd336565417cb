"""Helpers to copy, compare and strictly load state dicts."""

from collections.abc import Mapping

from torch import Tensor, nn

from simclr.io.console import some
from simclr.io.errors import UserError

State = dict[str, Tensor]


def state_of(module: nn.Module) -> State:
    """A module's state dict in float32, even under mixed precision."""
    state = module.state_dict()
    return {
        key: value.float() if value.is_floating_point() else value for key, value in state.items()
    }


def differences(
    expected: Mapping[str, Tensor], found: Mapping[str, Tensor]
) -> dict[str, list[str]]:
    """The keys that are missing, unexpected or of another shape."""
    # Older files lack BatchNorm's step counts, which no output depends on.
    wanted, given = (
        {key for key in keys if not key.endswith("_tracked")} for keys in (expected, found)
    )
    return {
        "missing": sorted(wanted - given),
        "unexpected": sorted(given - wanted),
        "of another shape": sorted(
            k for k in wanted & given if expected[k].shape != found[k].shape
        ),
    }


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
