"""The settings that evaluation builds its own on. Imports no torch."""

from simclr._config.dataset import DatasetSettings
from simclr._config.fields import (
    Auto,
    Count,
    Counts,
    Fraction,
    FractionInterval,
    Listed,
    NoneIsAWord,
    NonNegative,
    Positive,
    Positives,
    Probability,
    Section,
    SettingError,
    Side,
    Temperature,
    Text,
    or_else,
)
from simclr._config.layers import Layer, from_arguments, from_data, from_python
from simclr._config.loading import flatten, load_settings
from simclr._config.schema import (
    VOTE_TEMPERATURE,
    AugmentSettings,
    CommonSettings,
    PretrainSettings,
    TrainingSettings,
)
from simclr._config.settled import SettledAugment, SettledTraining
