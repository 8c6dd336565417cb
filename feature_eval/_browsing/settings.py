"""The settings of pick and similar. docs/settings.md is made from this file."""

from typing import Annotated

from pydantic import Field

from feature_eval._shared.settings import FrozenSettings
from simclr._config.fields import Count


class PickSettings(FrozenSettings):
    count: Annotated[Count, Field(le=10_000)] = 100
    """How many images to pick."""


class SimilarSettings(FrozenSettings):
    top_k: Annotated[Count, Field(le=1000)] = 1
    """How many neighbours to give for each image."""
