"""SimCLR pretraining. The names in `__all__` are the public API; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simclr._loss import NTXentLoss
    from simclr._models.loading import load_encoder
    from simclr._models.network import ResNetSimCLR
    from simclr._pretraining.api import pretrain

__version__ = "0.1.0"
__all__ = ["NTXentLoss", "ResNetSimCLR", "load_encoder", "pretrain"]

_HOMES = {
    "NTXentLoss": "simclr._loss",
    "ResNetSimCLR": "simclr._models.network",
    "load_encoder": "simclr._models.loading",
    "pretrain": "simclr._pretraining.api",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'simclr' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
