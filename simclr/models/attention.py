from simclr.models.kernels import PlainAttention  # noqa: F401  # SHIM
