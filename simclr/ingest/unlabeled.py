from simclr.ingest.merging import WithUnlabeled  # noqa: F401  # SHIM
