"""The settings of fine-tuning. docs/settings.md is made from this file."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from feature_eval._shared.settings import LabelSettings
from simclr._config.dataset import DatasetSettings
from simclr._config.fields import (
    Auto,
    Count,
    Fraction,
    FractionInterval,
    Positive,
    Probability,
    SettingError,
)
from simclr._config.schema import AugmentSettings, SettledTraining, TrainingSettings


class LightAugmentSettings(AugmentSettings):
    views: Annotated[Count, Field(le=1)] = 1
    """Fine-tuning takes one view of each image."""
    view_scale: Auto | Fraction = 1.0
    """A view's side, as a share of the input's."""
    crop_scale: Auto | FractionInterval = "auto"
    """The least and the most of the area in a crop. `auto` is 0.6 to 1, or all of a tiny image."""
    jitter_probability: Probability = 0.0
    """The chance of colour jitter."""
    grey_probability: Probability = 0.0
    """The chance that a view loses its colour."""
    blur_probability: Auto | Probability = 0.0
    """The chance of a Gaussian blur."""


class FinetuneSettings(LabelSettings, TrainingSettings):
    from_scratch: bool = False
    """Take the network and preprocessing of `--ckpt`, but not its weights."""
    head_learning_rate: Auto | Positive = "auto"
    """The head's rate. `auto` follows `learning_rate`, and suits the backbone."""
    balanced: bool = False
    """Draw the classes equally often in training."""
    max_samples: Count | None = None
    """Use at most this many training labels, stratified."""
    augmented: Auto | bool = "auto"
    """`auto` is on for classification, and for regression if an `augment` key is changed."""
    score_only: bool = False
    """Train nothing. Score the model that is saved in `--ckpt`."""
    dataset: DatasetSettings = DatasetSettings(valid_size=0.1)
    augment: LightAugmentSettings = LightAugmentSettings()

    @model_validator(mode="after")
    def _has_classes_to_balance(self) -> Self:
        if self.balanced and self.task == "regression":
            raise SettingError("balanced", "regression has no classes; drop it")
        return self


class SettledFinetune(SettledTraining, FinetuneSettings):
    head_learning_rate: float
    augmented: bool
