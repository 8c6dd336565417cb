from simclr.data.image_set import number_classes  # noqa: F401  # SHIM
