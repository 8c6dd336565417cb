"""Mixed precision behind one interface: torch.amp, or NVIDIA apex."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from simclr.engine.devices import autocast
from simclr.io.errors import UserError, first_line


class Precision:
    """Mixed precision with torch.amp: autocast, and loss scaling in fp16."""

    def __init__(self, optimizer: Optimizer, device: torch.device, precision: str) -> None:
        self._optimizer, self._device, self._precision = optimizer, device, precision
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self._device, self._precision)

    def cast(self, inputs: Tensor) -> Tensor:
        """The inputs in the type that the network takes."""
        return inputs

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Accumulates gradients. After the last micro-batch of a step, they are unscaled."""
        self._scaler.scale(loss).backward()
        if is_last:
            self._scaler.unscale_(self._optimizer)

    def weights(self) -> Iterable[Tensor]:
        """The weights that the optimizer updates."""
        return (weight for group in self._optimizer.param_groups for weight in group["params"])

    def step(self) -> None:
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # empty if the run began in another precision
            self._scaler.load_state_dict(state)


class ApexPrecision(Precision):
    """NVIDIA apex's amp, at one of its opt levels."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, device: torch.device, opt_level: str
    ) -> None:
        amp = find_apex_amp(device)
        # apex accepts this option only at the levels that cast the weights.
        options = {"keep_batchnorm_fp32": True} if opt_level in ("O2", "O3") else {}
        _, self._optimizer = amp.initialize(model, optimizer, opt_level=opt_level, **options)
        self._amp, self._patches_torch, self._uncast = amp, opt_level == "O1", ExitStack()
        self._dtype = next(model.parameters()).dtype
        self._stop_casting()

    def cast(self, inputs: Tensor) -> Tensor:
        """apex casts the inputs of the network's `forward`, but not those of its other methods."""
        return inputs.to(self._dtype) if inputs.is_floating_point() else inputs

    def _stop_casting(self) -> None:
        """Turns off O1's casts, which would otherwise apply to every matrix product."""
        if self._patches_torch:
            self._uncast.enter_context(self._amp.disable_casts())

    @contextmanager
    def autocast(self) -> Iterator[None]:
        self._uncast.close()
        try:
            yield
        finally:
            self._stop_casting()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        with self._amp.scale_loss(loss, self._optimizer, delay_unscale=not is_last) as scaled:
            scaled.backward()

    def weights(self) -> Iterable[Tensor]:
        return iter(self._amp.master_params(self._optimizer))

    def step(self) -> None:
        with self.autocast():  # O1's step always ends with the casts turned on
            self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._amp.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._amp.load_state_dict(state)


def find_apex_amp(device: torch.device) -> Any:
    """`apex.amp`, or an error that says which of the usual things is wrong."""
    remedy = "Set amp_backend=native, which needs no apex, or"
    build = "build NVIDIA/apex at the tag 25.04, the last with amp"
    try:
        amp = import_module("apex.amp")
    except Exception as error:  # the unrelated package fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "apex":
            raise UserError(f"apex is not installed. {remedy} {build}.") from error
        if _is_web_toolkit():
            raise UserError(
                "the installed apex is the unrelated web toolkit from PyPI, not NVIDIA's. "
                f"{remedy} run `pip uninstall apex` and {build}."
            ) from error
        if isinstance(error, ModuleNotFoundError) and error.name == "apex.amp":
            raise UserError(f"this version of apex has no amp. {remedy} {build}.") from error
        raise UserError(f"apex fails to load: {first_line(error)}. {remedy} {build}.") from error
    if device.type != "cuda":
        raise UserError(f"apex needs CUDA, and the device is {device}. {remedy} use a GPU.")
    return amp


def _is_web_toolkit() -> bool:
    """Whether the installed apex is PyPI's web toolkit. Importing it to ask could fail."""
    spec = PathFinder.find_spec("apex")
    return bool(spec and spec.origin and b"pyramid" in Path(spec.origin).read_bytes().lower())
