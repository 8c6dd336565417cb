from simclr.io.console import Notes  # noqa: F401  # SHIM
