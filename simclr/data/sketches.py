from simclr.data.history import WORDS, resembles  # noqa: F401  # SHIM
