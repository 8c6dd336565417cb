"""The settings of pick and similar. docs/settings.md is made from this file."""

from typing import Annotated

from pydantic import Field

from simclr._interface.settings import CommonSettings, Count


class PickSettings(CommonSettings):
    count: Annotated[Count, Field(le=10_000)] = 100
    """How many images to pick."""


class SimilarSettings(CommonSettings):
    top_k: Annotated[Count, Field(le=1000)] = 1
    """How many neighbours to give for each image."""
