"""The settings of the evaluation commands. docs/settings.md is made from this file."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import (
    Auto,
    Count,
    Counts,
    Fraction,
    FractionInterval,
    Listed,
    Natural,
    NoneIsAWord,
    NonNegative,
    Plural,
    Positive,
    Positives,
    Probability,
    Section,
    SettingError,
    Share,
    Side,
    Temperature,
    Text,
)
from simclr.config.schema import (
    VOTE_TEMPERATURE,
    AugmentSettings,
    CommonSettings,
    ResolvedTraining,
    TrainingSettings,
)

USUAL_PUBLIC = "hf:facebook/dinov2-small"  # what `public=auto` stands for
USUAL_STUDENT = "timm:mobilenetv3_large_100.ra_in1k"
Views = Literal["auto", "photos", "satellite", "pathology"]
ClassName = Annotated[Text, BeforeValidator(lambda name: str(name) if type(name) is int else name)]


class FrozenSettings(CommonSettings):
    precision: Literal["fp32", "bf16", "int8", "auto"] = "fp32"
    """Of the frozen encoder. `auto` is the fastest that the device has. Only fp32 is exact."""


class TaskSettings(Section):
    task: Literal["classification", "regression", "multilabel"] = "classification"
    """Whether each image has one class, a number, or any of several labels."""


class LabelSettings(TaskSettings, CommonSettings):
    label_fraction: Fraction = 1.0
    """Use this share of each class's training labels, and at least one."""
    labels_per_class: Count | None = None
    """Or use this many labels of each class."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.labels_per_class and self.label_fraction < 1:
            raise SettingError("labels_per_class", "label_fraction is set too; keep one")
        if self.labels_per_class and self.task == "regression":
            raise SettingError("labels_per_class", "regression has no classes; use label_fraction")
        return self

    @property
    def has_budget(self) -> bool:
        return self.label_fraction < 1 or self.labels_per_class is not None


class LevelSettings(Section):
    level: Literal["image", "group"] = "image"
    """`group` takes each group of images as a whole, such as a slide with one label."""

    @property
    def by_group(self) -> bool:
        return self.level == "group"


class ExtractSettings(TaskSettings, FrozenSettings):
    format: Literal["pt", "npy", "dsmil", "h5"] = "pt"
    """`npy` writes each split's features as an array, with a CSV of paths and labels. `dsmil` and
    `h5` write a file for each group, as dsmil-wsi and CLAM or TRIDENT read them."""


class ProbeSettings(LabelSettings, FrozenSettings):
    repeats: Annotated[Count, Field(le=1000)] = 3
    """With part of the labels: how many times they are drawn, for a mean and a spread."""
    input_sizes: Annotated[list[Side], Field(min_length=1), Listed] | None = None
    """Compare the encoders at each of these sides, in pixels."""
    baselines: bool = True
    """Also score raw pixels, the same network untrained, and any weights that it started from."""

    @property
    def spreads(self) -> bool:
        return False

    @property
    def by_group(self) -> bool:
        return False


class DecisionSettings(TaskSettings):
    class_weights: Annotated[Literal["none", "balanced"], NoneIsAWord] = "none"
    """`balanced` counts each class alike, however few labels it has."""
    target_class: ClassName | None = None
    """A class that must not be missed, such as a defect. It needs `target_recall`."""
    target_recall: Annotated[Fraction, Field(lt=1)] | None = None
    """Call `target_class` often enough to catch this share of it."""

    @property
    def shifts_decision(self) -> bool:
        return self.class_weights != "none" or self.target_class is not None

    @model_validator(mode="after")
    def _has_a_class_to_favour(self) -> Self:
        if self.target_class and not self.target_recall:
            raise SettingError("target_class", "add the share to catch, as in target_recall=0.95")
        if self.target_recall and not self.target_class:
            raise SettingError("target_recall", "add the class to catch, as target_class")
        if self.shifts_decision and self.task != "classification":
            key = "target_class" if self.target_class else "class_weights"
            raise SettingError(key, f"it is for one class an image, and task is {self.task}")
        return self


class LinearSettings(DecisionSettings, LevelSettings, ProbeSettings):
    solver: Literal["lbfgs", "sgd", "lda"] = "lbfgs"
    """`sgd` trains a head for each rate and decay at once, with momentum and a cosine. `lda` is
    shrinkage LDA, which `fit` uses for classes. Its shrinkages are the `weight_decays`."""
    weight_decays: Auto | Annotated[list[NonNegative], Field(min_length=1), Listed] = "auto"
    """The decays to pick from. For L-BFGS, `auto` weakens it until that stops helping."""
    learning_rates: Positives = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
    """For SGD: the rates to pick from."""
    epochs: Auto | Count = "auto"
    """Passes over the features. `auto` is 30 or more for SGD, and up to 300 for L-BFGS."""
    batch_size: Count = 256
    """For SGD."""
    head: Text | None = None
    """Start from this head: an earlier output folder, or a file with `weight` and `bias`."""
    score_only: bool = False
    """Fit nothing. Score `head`, or the head that is saved with `--ckpt`."""
    unlabeled: Annotated[Literal["none", "spread"], NoneIsAWord] = "none"
    """`spread` passes the labels on to similar training images that have none, before the head
    is fitted."""
    pooling: Auto | Literal["mean", "attention"] = "auto"
    """With `level=group`: how a group's features become one. `auto` lets validation pick."""

    @property
    def spreads(self) -> bool:
        return self.unlabeled == "spread"

    @property
    def converges(self) -> bool:
        """Whether a fit ends at the same head wherever it starts."""
        return self.solver == "lbfgs" and self.epochs == "auto"

    @model_validator(mode="after")
    def _suits_the_level(self) -> Self:
        if self.level == "image" and self.pooling != "auto":
            raise SettingError("pooling", "only groups are pooled; set level=group")
        if self.level == "group" and self.unlabeled == "spread":
            raise SettingError("unlabeled", "labels are spread among images; drop level=group")
        return self

    @model_validator(mode="after")
    def _can_spread(self) -> Self:
        if self.unlabeled == "spread" and self.task != "classification":
            raise SettingError("unlabeled", f"only classes are spread, and task is {self.task}")
        return self

    @model_validator(mode="after")
    def _fits_if_it_must(self) -> Self:
        if self.score_only and (self.spreads or self.shifts_decision):
            raise SettingError(
                "score_only", "it fits nothing; drop unlabeled, class_weights and target_class"
            )
        return self


class KnnSettings(ProbeSettings):
    k: Counts = [1, 5, 10, 20, 50, 200]
    """The numbers of neighbours to pick from."""
    temperature: Temperature = VOTE_TEMPERATURE
    """A neighbour's vote is the exponential of its similarity over this."""


class PredictSettings(LevelSettings, FrozenSettings):
    top_k: Count = 1
    """Give this many classes for each image, the likeliest first."""
    all_scores: bool = False
    """Add a column for the probability of each class."""
    maps: Text | None = None
    """A folder for a map of each slide or scene. The data must come from `simclr.tile`."""
    explain: Text | None = None
    """A folder for a heat map over each image, which shows where the answer comes from."""


class ReportSettings(TaskSettings, FrozenSettings):
    public: Annotated[Text, NoneIsAWord] = "auto"
    """The frozen encoder to compare with, or `none`. `auto` is the one adapted, or DINOv2-small."""


class PickSettings(FrozenSettings):
    count: Annotated[Count, Field(le=10_000)] = 100
    """How many images to pick."""
    test_share: Share = 0.2
    """The share of them that is drawn at random, and marked `test` in the column `split`."""


class SimilarSettings(FrozenSettings):
    top_k: Annotated[Count, Field(le=1000)] = 1
    """How many neighbours to give for each image."""


class FitSettings(DecisionSettings, LabelSettings, FrozenSettings):
    max_minutes: Positive = 10.0
    """The time for everything, on the wall clock."""
    precision: Literal["fp32", "bf16", "auto"] = "auto"
    """Of the encoders, in training and frozen. `auto` is the fastest that the device has."""
    public: Annotated[Text, NoneIsAWord] = "auto"
    """The public encoder to try, or `none`. `auto` is DINOv2-small. `--ckpt` takes its place."""
    candidates: Auto | Annotated[list[Text], Listed] = "auto"
    """Which of `resized`, `whole`, `siglip`, `larger`, `own`, `adapted` and `tuned` to try. `auto`
    goes by the labels, the images and the time."""
    views: Views = "auto"
    """The views to train on. `auto` is `satellite` for images without an up and a down."""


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
    adapter_rank: Auto | Annotated[Natural, Field(le=256)] = "auto"
    """Train adapters of this rank and merge them, or with 0 all weights. `auto` is 8 for a public
    encoder with under 5,000 labels, unless a rate or an optimizer is set."""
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
        if self.from_scratch and self.adapter_rank not in ("auto", 0):
            raise SettingError("adapter_rank", "adapters need trained weights; drop from_scratch")
        return self


class ResolvedFinetune(ResolvedTraining, FinetuneSettings):
    adapter_rank: int
    head_learning_rate: float
    augmented: bool


class DistillSettings(TrainingSettings):
    student: Text = "auto"
    """A timm or torchvision name, or what `--ckpt` takes elsewhere. `auto` is MobileNetV3-Large,
    or without the hub or RGB, our own pretraining."""
    epochs: Auto | Count | None = None
    """The length in passes over the images, in place of a time."""
    max_minutes: Positive | None = 10.0
    """The time for everything, on the wall clock."""
    teacher_precision: Literal["fp32", "auto"] = "auto"
    """`auto` is the fastest that the device has, as in a fit, whose cached features then serve."""
    max_images: Auto | Plural = "auto"
    """How many images the teacher labels. `auto` is as many as 30% of the time allows."""
    views: Views = "auto"
    """All but `photos` may be flipped and turned. `auto` goes by the images."""


class ResolvedDistill(ResolvedTraining, DistillSettings):
    epochs: int | None
    max_images: int
