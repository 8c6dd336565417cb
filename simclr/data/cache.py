from simclr.data.store import Decoder, NothingReadableError  # noqa: F401  # SHIM
