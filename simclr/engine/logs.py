from simclr.io.run_folder import read_metrics  # noqa: F401  # SHIM
