"""The settings of the evaluation commands. docs/settings.md is generated from this file."""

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
    NoneAsText,
    NonNegative,
    Number,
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

CANDIDATE_NAMES = ("resized", "siglip", "whole", "larger", "own", "semi", "adapted", "tuned")
ClassName = Annotated[Text, BeforeValidator(lambda name: str(name) if type(name) is int else name)]


class FrozenSettings(CommonSettings):
    precision: Literal["fp32", "bf16", "int8", "auto"] = "fp32"
    """The precision in which the frozen encoder runs. `auto` is the fastest that the device
    supports. Only fp32 gives exact features."""


class TaskSettings(Section):
    task: Literal["classification", "regression", "multilabel"] = "classification"
    """The kind of label: one class, one number, or any number of classes for each image."""


class LabelSettings(TaskSettings, CommonSettings):
    label_fraction: Fraction = 1.0
    """Use this fraction of each class's training labels, and at least one label of each class."""
    labels_per_class: Count | None = None
    """Use this many training labels of each class, instead of `label_fraction`."""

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
    """`group` gives one answer for each group of images, such as the tiles of a slide."""

    @property
    def by_group(self) -> bool:
        return self.level == "group"


class ExtractSettings(TaskSettings, FrozenSettings):
    format: Literal["pt", "npy", "dsmil", "h5"] = "pt"
    """`pt` writes a PyTorch file for each split, and `npy` a NumPy array with a CSV of paths and
    labels. `dsmil` and `h5` write a file for each slide, for dsmil-wsi and for CLAM or TRIDENT."""


class ProbeSettings(LabelSettings, FrozenSettings):
    repeats: Annotated[Count, Field(le=1000)] = 3
    """How many random subsets of the labels to average over, with `label_fraction` or
    `labels_per_class`."""
    input_sizes: Annotated[list[Side], Field(min_length=1), Listed] | None = None
    """Probe each encoder at each of these square input sizes, in pixels."""
    baselines: bool = True
    """Also score raw pixels, the same network with random weights, and the weights that the run
    started from."""

    @property
    def spreads(self) -> bool:
        return False

    @property
    def by_group(self) -> bool:
        return False


class DecisionSettings(TaskSettings):
    class_weights: Annotated[Literal["none", "balanced"], NoneAsText] = "none"
    """`balanced` gives every class the same weight, however few labels it has."""
    target_class: ClassName | None = None
    """A class that must not be missed, such as a defect. Set `target_recall` with it."""
    target_recall: Annotated[float, Field(gt=0, lt=1), Number] | None = None
    """Lower the threshold for `target_class` until this fraction of its images is found."""

    @property
    def shifts_decision(self) -> bool:
        return self.class_weights != "none" or self.target_class is not None

    @model_validator(mode="after")
    def _target_is_complete(self) -> Self:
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
    """`lbfgs` fits logistic or ridge regression. `sgd` uses momentum and a cosine schedule. `lda`
    is linear discriminant analysis with shrinkage, which suits few labels."""
    weight_decays: Auto | Annotated[list[NonNegative], Field(min_length=1), Listed] = "auto"
    """The weight decays to select from, or for `lda` the shrinkages. For `lbfgs`, `auto` lowers the
    weight decay until the held-out loss stops improving."""
    learning_rates: Positives = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
    """The learning rates to select from, for `solver=sgd`."""
    epochs: Auto | Count = "auto"
    """The number of passes over the features. `auto` is at least 30 for `sgd`, and at most 300 for
    `lbfgs`."""
    batch_size: Count = 256
    """The batch size for `solver=sgd`."""
    head: Text | None = None
    """Start from a saved head: an earlier output folder, or a file with `weight` and `bias`."""
    score_only: bool = False
    """Score `head`, or the head that is saved with `--ckpt`, without fitting anything."""
    unlabeled: Annotated[Literal["none", "spread"], NoneAsText] = "none"
    """`spread` runs label propagation before the head is fitted, which gives pseudo-labels to
    unlabelled training images that resemble labelled ones."""
    pooling: Auto | Literal["mean", "attention"] = "auto"
    """How `level=group` pools the features of a group's images. `auto` selects on held-out
    groups."""

    @property
    def spreads(self) -> bool:
        return self.unlabeled == "spread"

    @property
    def converges(self) -> bool:
        """Whether the solver reaches the same head from any starting point."""
        return self.solver == "lbfgs" and self.epochs == "auto"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.level == "image" and self.pooling != "auto":
            raise SettingError("pooling", "only groups are pooled; set level=group")
        if self.level == "group" and self.spreads:
            raise SettingError("unlabeled", "labels are spread among images; drop level=group")
        if self.spreads and self.task != "classification":
            raise SettingError("unlabeled", f"only classes are spread, and task is {self.task}")
        if self.score_only and (self.spreads or self.shifts_decision):
            raise SettingError(
                "score_only", "it fits nothing; drop unlabeled, class_weights and target_class"
            )
        return self


class KnnSettings(ProbeSettings):
    k: Counts = [1, 5, 10, 20, 50, 200]
    """The numbers of neighbours to select from."""
    temperature: Temperature = VOTE_TEMPERATURE
    """Each neighbour's vote has the weight exp(cosine similarity / temperature)."""


class PredictSettings(LevelSettings, CommonSettings):
    precision: Literal["scored", "fp32", "bf16", "int8", "auto"] = "scored"
    """The precision in which the encoder runs. `scored` is that of a fit's test score if the device
    is fast in it, and otherwise fp32. `auto` is the fastest that the device supports."""
    top_k: Count = 1
    """The number of classes to give for each image, the likeliest first."""
    all_scores: bool = False
    """Add a column with the probability of each class."""
    maps: Text | None = None
    """Write a map of the predictions for each slide or scene to this folder. The data must be tiles
    from `simclr.tile`."""
    explain: Text | None = None
    """Write a heat map for each image to this folder, showing which regions led to the
    prediction."""


class ReportSettings(TaskSettings, FrozenSettings):
    public: Annotated[Text, NoneAsText] = "auto"
    """The public encoder to compare with, or `none`. `auto` is the one that the run started from,
    or otherwise DINOv2-small."""


class PickSettings(FrozenSettings):
    count: Annotated[Count, Field(le=10_000)] = 100
    """The number of images to pick for labelling."""
    test_share: Share = 0.2
    """The fraction of those that is drawn at random as a test set, and marked `test` in the column
    `split`."""


class SimilarSettings(FrozenSettings):
    top_k: Annotated[Count, Field(le=1000)] = 1
    """The number of nearest neighbours to list for each image."""


class ViewSettings(Section):
    views: Auto | Literal["photos", "satellite", "pathology"] = "auto"
    """The kind of images, which decides how they are augmented in training. `satellite` and
    `pathology` images are also flipped upside down and rotated. `auto` is `satellite` if the images
    have no upright orientation, and otherwise `photos`."""
    avoid: Auto | Annotated[list[Literal["mirror", "flip", "turn", "crop"]], Listed] = "auto"
    """The augmentations to leave out: `mirror` swaps left and right, `flip` swaps up and down,
    `turn` rotates by quarter turns, and `crop` cuts off edges. `auto` leaves out those that may
    change a training label, or none if you set `views`."""


class FitSettings(ViewSettings, DecisionSettings, LabelSettings, FrozenSettings):
    max_minutes: Positive = 10.0
    """The wall-clock time for the whole command."""
    precision: Literal["fp32", "bf16", "auto"] = "auto"
    """The precision in which encoders train and embed. `auto` is the fastest that the device
    supports."""
    public: Annotated[Text, NoneAsText] = "auto"
    """The public encoder to start with, or `none`. `auto` is DINOv2-small, or none if you give
    `--ckpt`."""
    candidates: Auto | Annotated[list[Text], Listed] = "auto"
    """The encoders to try after the starting one: any of `resized`, `whole`, `siglip`, `larger`,
    `own`, `semi`, `adapted` and `tuned`, or `none`. The command stops if it cannot try one that you
    name. `auto` tries those that suit the data and the time."""


class LightAugmentSettings(AugmentSettings):
    views: Annotated[Count, Field(le=1)] = 1
    """The number of views of each image, which for fine-tuning is always one."""
    view_scale: Auto | Fraction = 1.0
    """The side of a view, as a fraction of the input size."""
    crop_scale: Auto | FractionInterval = "auto"
    """The smallest and largest fraction of the image's area in a random crop. `auto` is 0.6 to 1,
    or no crop if the images are tiny or their labels depend on their edges."""
    flip_probability: Auto | Probability = "auto"  # type: ignore[assignment]
    """The probability of a horizontal flip. `auto` is 0.5, or 0 if a flip may change a label."""
    jitter_probability: Probability = 0.0
    """The probability of colour jitter."""
    grey_probability: Probability = 0.0
    """The probability that a view is converted to greyscale."""
    blur_probability: Auto | Probability = 0.0
    """The probability of a Gaussian blur."""


class FinetuneSettings(LabelSettings, TrainingSettings):
    from_scratch: bool = False
    """Use the architecture and preprocessing of `--ckpt`, but start from random weights."""
    adapter_rank: Auto | Annotated[Natural, Field(le=256)] = "auto"
    """Train low-rank adapters (LoRA) of this rank and merge them into the weights. 0 trains all
    weights. `auto` is 8 for a public encoder with fewer than 5,000 labels, unless you set a
    learning rate or an optimizer, and otherwise 0."""
    head_learning_rate: Auto | Positive = "auto"
    """The learning rate of the head. `auto` is a multiple of `learning_rate` that suits the
    backbone."""
    balanced: bool = False
    """Sample all classes equally often in training."""
    max_samples: Count | None = None
    """Train on a stratified sample of at most this many labelled images."""
    augmented: Auto | bool = "auto"
    """Whether to augment the training images. `auto` is true, except for regression with no
    `augment` setting changed."""
    score_only: bool = False
    """Score the model that is saved in `--ckpt`, without training."""
    dataset: DatasetSettings = DatasetSettings(valid_size=0.1)
    augment: LightAugmentSettings = LightAugmentSettings()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.balanced and self.task == "regression":
            raise SettingError("balanced", "regression has no classes; drop it")
        if self.from_scratch and self.adapter_rank not in ("auto", 0):
            raise SettingError("adapter_rank", "adapters need trained weights; drop from_scratch")
        return self


class ResolvedFinetune(ResolvedTraining, FinetuneSettings):
    adapter_rank: int
    head_learning_rate: float
    augmented: bool


class DistillSettings(ViewSettings, TrainingSettings):
    student: Text = "auto"
    """The network to train: an encoder such as a run folder, or a timm or torchvision name, which
    starts from its published weights. `auto` is MobileNetV3-Large. Without the hub, or for images
    that are not RGB or grey, `auto` is a small network that SimCLR pretrains."""
    epochs: Auto | Count | None = None
    """The number of passes over the images, instead of `max_minutes`."""
    max_minutes: Positive | None = 10.0
    """The wall-clock time for the whole command."""
    contrastive: Auto | bool = "auto"
    """Train on two strongly cropped views of each image, with SimCLR's loss beside the teacher's.
    `false` trains on one mild view. `auto` is true for `task=classification`, since a strong crop
    may change a number, or cut off one of several classes."""
    teacher_precision: Literal["fp32", "auto"] = "auto"
    """The precision in which the teacher runs. `auto` is the fastest that the device supports, as
    in `fit`, so the features that `fit` cached are reused."""
    max_images: Auto | Plural = "auto"
    """The largest number of images that the student trains on. The teacher must first predict each
    of them, so `auto` is as many as the teacher can predict in 30% of `max_minutes`."""


class ResolvedDistill(ResolvedTraining, DistillSettings):
    epochs: int | None
    max_images: int
