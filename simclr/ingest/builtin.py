from simclr.ingest.arrays import BUNDLED  # noqa: F401  # SHIM
