"""The settings of fit. docs/settings.md is made from this file."""

from typing import Annotated, Literal

from feature_eval._shared.settings import FrozenSettings, LabelSettings
from simclr._config.fields import NoneIsAWord, Positive, Text


class FitSettings(LabelSettings, FrozenSettings):
    max_minutes: Positive = 10.0
    """The time for everything, on the wall clock."""
    precision: Literal["fp32", "bf16", "auto"] = "auto"
    """Of the encoders, in training and frozen. `auto` is the fastest that the device has."""
    public: Annotated[Text, NoneIsAWord] = "auto"
    """The public encoder to try, or `none`. `auto` is DINOv2-small. `--ckpt` takes its place."""
    views: Literal["auto", "photos", "satellite", "pathology"] = "auto"
    """The views to pretrain on. `auto` is `satellite` for images without an up and a down."""
