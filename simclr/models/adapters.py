from simclr.models.blocks import USUAL_RANK, Adapters  # noqa: F401  # SHIM
