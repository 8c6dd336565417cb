from simclr.models.inspection import *  # noqa: F403  # SHIM
