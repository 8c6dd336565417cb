"""Downloads a model's files from the Hugging Face hub, and gives up on a hub that is silent."""

from simclr.io.errors import UserError


class HubUnreachableError(UserError):
    """A download failed, though the model may exist. A default model may then be replaced."""
