"""SimCLR pretraining. The names in `__all__` are the public API.

To read the method, open method.py, then augment/views.py, model.py, loss.py and training/loop.py.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simclr.version import __version__ as __version__

if TYPE_CHECKING:
    from simclr.augment.views import PairedViews as PairedViews
    from simclr.engine.method import Method as Method
    from simclr.loss import NTXentLoss as NTXentLoss
    from simclr.method import SimCLR as SimCLR
    from simclr.model import ResNetSimCLR as ResNetSimCLR
    from simclr.models.encoder import Encoder as Encoder
    from simclr.models.loading import load_encoder as load_encoder
    from simclr.optim import LARS as LARS
    from simclr.optim import Muon as Muon
    from simclr.optim import WarmupCosine as WarmupCosine
    from simclr.training.loop import pretrain as pretrain

_MODULES = {
    "pretrain": "simclr.training.loop",
    "load_encoder": "simclr.models.loading",
    "Encoder": "simclr.models.encoder",
    "PairedViews": "simclr.augment.views",
    "ResNetSimCLR": "simclr.model",
    "NTXentLoss": "simclr.loss",
    "LARS": "simclr.optim",
    "Muon": "simclr.optim",
    "WarmupCosine": "simclr.optim",
    "Method": "simclr.engine.method",
    "SimCLR": "simclr.method",
}
__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'simclr' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
