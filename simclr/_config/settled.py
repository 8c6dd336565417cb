"""Settings as a plan leaves them. Making one fails if any of these is still `auto`."""

from typing import Literal, Self

from simclr._config.fields import or_else
from simclr._config.schema import AugmentSettings, Optimizer, PretrainSettings, TrainingSettings

USUAL_CROPS = (0.3, 1.0)


class SettledAugment(AugmentSettings):
    views: int = 2
    view_scale: float
    crop_scale: tuple[float, float] = USUAL_CROPS
    blur_probability: float

    @classmethod
    def of(
        cls,
        given: AugmentSettings,
        view_scale: float,
        blur_probability: float,
        crop_scale: tuple[float, float] = USUAL_CROPS,
    ) -> Self:
        """The values stand in for `auto`."""
        chosen = {
            "crop_scale": or_else(given.crop_scale, crop_scale),
            "view_scale": or_else(given.view_scale, view_scale),
            "blur_probability": or_else(given.blur_probability, blur_probability),
        }
        return cls.model_validate(dict(given) | chosen)


class SettledTraining(TrainingSettings):
    epochs: int | None
    batch_size: int
    micro_batch_size: int
    optimizer: Optimizer
    learning_rate: float
    weight_decay: float
    precision: Literal["fp32", "bf16", "fp16"]
    compile: bool


class SettledPretraining(SettledTraining, PretrainSettings):
    augment: SettledAugment
