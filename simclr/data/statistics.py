from simclr.data.auto_preprocessing import sample_facts, typical_image  # noqa: F401  # SHIM
