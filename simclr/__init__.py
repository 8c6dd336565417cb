"""SimCLR pretraining. The names in `__all__` are the public API; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simclr.loss import NTXentLoss
    from simclr.model import ResNetSimCLR
    from simclr.models.loading import load_encoder
    from simclr.training.api import pretrain

__version__ = "0.1.0"
__all__ = ["NTXentLoss", "ResNetSimCLR", "load_encoder", "pretrain"]

_HOMES = {
    "NTXentLoss": "simclr.loss",
    "ResNetSimCLR": "simclr.model",
    "load_encoder": "simclr.models.loading",
    "pretrain": "simclr.training.api",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'simclr' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
