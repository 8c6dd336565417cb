"""Every pretraining setting, with its default. docs/settings.md is made from this file."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from simclr.config.dataset import DatasetSettings
from simclr.config.fields import (
    Auto,
    Count,
    Fraction,
    FractionInterval,
    Listed,
    Natural,
    NoneIsAWord,
    NonNegative,
    Percentage,
    Plural,
    Positive,
    PositiveInterval,
    Probability,
    Section,
    Seed,
    SettingError,
    Share,
    Temperature,
    Text,
    if_auto,
)

LENGTH_KEYS = ("epochs", "max_steps", "max_minutes")
AUTO_WARMUP, AUTO_EVAL_EVERY = "5%", "10%"
VOTE_TEMPERATURE = 0.07  # of kNN, in the monitor and by default in evaluation
Norm = Literal["batch", "group", "instance"]
Stem = Literal["imagenet", "small"]
Optimizer = Literal["adam", "sgd", "lars", "muon"]
LayerWidth = Annotated[Count, Field(le=65536)]


class AugmentSettings(Section):
    views: Annotated[Plural, Field(le=64)] = 2
    """Views of each image, all positives of each other."""
    view_scale: Auto | Fraction = "auto"
    """A view's side, as a share of the input's. `auto` is 1, or less where a CPU gains by it."""
    crop_scale: Auto | FractionInterval = "auto"
    """The least and the most of the area in a crop. `auto` is 0.3 to 1, or close-ups."""
    crop_ratio: PositiveInterval = (0.75, 1.3333)
    """The least and the greatest width over height of a crop."""
    flip_probability: Probability = 0.5
    """The chance of a left-right flip."""
    vertical_flip_probability: Probability = 0.0
    """The chance of an upside-down flip."""
    quarter_turns: bool = False
    """Turn each view by 0, 90, 180 or 270 degrees. Needs a square input."""
    jitter_probability: Probability = 0.8
    """The chance of colour jitter: the next four, in random order."""
    brightness: NonNegative = 0.8
    """The brightness changes by up to this times `dataset.s`."""
    contrast: NonNegative = 0.8
    """Likewise, the contrast."""
    saturation: NonNegative = 0.8
    """Likewise, the saturation."""
    hue: NonNegative = 0.2
    """Likewise, the hue, up to half a turn. Without RGB, it is the gain of each band."""
    grey_probability: Probability = 0.2
    """The chance that a view loses its colour."""
    blur_probability: Auto | Probability = "auto"
    """The chance of a Gaussian blur. `auto` is 0.5 from 96 px up, and 0 below."""
    blur_sigma: PositiveInterval = (0.1, 2.0)
    """The least and the greatest deviation of the blur, in pixels."""


class ModelSettings(Section):
    """The backbone and the head. With `fine_tune_from`, `auto` is what those weights have."""

    base_model: Text = "auto"
    """`resnet_small`, a torchvision ResNet, ResNeXt or DenseNet, or a timm backbone."""
    width: Auto | Annotated[Count, Field(multiple_of=8, le=2048)] = "auto"
    """The channels in the first layer of `resnet_small`. `auto` grows with a time budget."""
    extra_layers: Auto | Annotated[Natural, Field(le=32)] = "auto"
    """Residual layers added to `resnet_small`. `auto` is 2 in a long Muon run of `auto` width."""
    stem: Auto | Stem = "auto"
    """`imagenet` is the stock stem; `small` keeps the resolution of small images."""
    readout: Auto | Literal["last", "layers", "mirrored", "root", "root_mirrored"] = "auto"
    """How `resnet_small` pools its layers. `auto` is `root_mirrored`, or `root` without flips."""
    norm: Auto | Norm = "auto"
    """`auto` is `batch`. Only `batch` puts a norm in the head."""
    train_blocks: Literal["all"] | Count = "all"
    """Train only this many of the backbone's last blocks, and keep the rest as they are."""
    out_dim: Auto | LayerWidth = "auto"
    """The size of the projection that the loss sees. `auto` is 128."""
    head_layers: Auto | Annotated[Count, Field(le=32)] = "auto"
    """Linear layers in the projection head. `auto` is 2."""
    head_width: Auto | Literal["features"] | LayerWidth = "auto"
    """The size of the head's hidden layers. `auto` is that of the features, up to 512."""
    head_norm: Auto | bool = "auto"
    """`false` leaves BatchNorm out of the head, as the classic models do."""


class LossSettings(Section):
    temperature: Temperature = 0.15
    """Similarities are divided by this."""
    positives: Literal["views", "labels"] = "views"
    """`labels` also draws the images of one class together (SupCon). Unlabelled ones stay alone."""
    use_cosine_similarity: bool = True
    """`false` takes the dot product of the projections as they are."""


class MonitorSettings(Section):
    enabled: bool = True
    """`false` keeps the losses and drops the feature measurements and the pictures."""
    best_by: Literal["validation_loss", "knn_top1", "effective_rank"] = "validation_loss"
    """The value that picks best.pt and that early stopping watches."""
    patience: Count | None = None
    """Stop after this many evaluations without a better value."""


class CommonSettings(Section):
    """What every command takes."""

    device: Text = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` tries CUDA, then MPS, then the CPU."""
    seed: Seed = 0
    """Seeds the weights, the order of the images, the views and the choice of labels."""
    dataset: DatasetSettings = DatasetSettings()


class TrainingSettings(CommonSettings):
    """What pretraining and fine-tuning share."""

    epochs: Auto | Count | None = "auto"
    """The length of the run in passes over the data. Set one of the three lengths."""
    max_steps: Count | None = None
    """The length in steps."""
    max_minutes: Positive | None = None
    """The length in minutes, from the first step."""
    batch_size: Auto | Plural = "auto"
    """Images per step, over all processes."""
    micro_batch_size: Auto | Count = "auto"
    """Images per forward pass. `auto` splits a batch that would not fit in memory."""
    optimizer: Auto | Optimizer = "auto"
    """`auto` is `adam`, but `muon` to fine-tune `resnet_small` without a stated rate or decay."""
    learning_rate: Auto | Positive = "auto"
    """The peak rate, before scaling. `auto` suits the optimizer and the backbone."""
    learning_rate_scaling: Annotated[Literal["none", "linear", "sqrt"], NoneIsAWord] = "none"
    """Multiply the rate by batch / 256, or by the root of the batch."""
    weight_decay: Auto | NonNegative = "auto"
    """Never applied to norms, biases, tokens and positions. `auto` suits the optimizer."""
    coupled_weight_decay: bool = False
    """For Adam: add the decay to the gradient, as `torch.optim.Adam` does."""
    momentum: Share = 0.9
    """For SGD, LARS and Muon."""
    warmup_epochs: Auto | NonNegative | Percentage = "auto"
    """The linear rise before the cosine. `auto` is 5% of the run."""
    clip_grad_norm: Positive | None = None
    """Scale the gradient down to this norm where it is larger."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware is faster in it, fp16 on older GPUs, and otherwise fp32."""
    fp16_precision: bool = False
    """The classic switch: `true` means `precision: fp16`."""
    amp_backend: Literal["native", "apex"] = "native"
    """What does mixed precision: torch.amp, or NVIDIA apex."""
    apex_opt_level: Literal["O0", "O1", "O2", "O3"] = "O2"
    """For `amp_backend: apex`."""
    compile: Auto | bool = "auto"
    """Compile the views, the model and the loss. `auto` does for long runs on CUDA."""
    deterministic: bool = False
    """Use only repeatable kernels on CUDA. Runs on a CPU always repeat."""
    n_gpu: Annotated[Natural, Field(le=64)] = 1
    """Start one process on each of this many GPUs. 0 means the CPU."""
    gpu_ids: Annotated[list[Natural], Listed] | None = None
    """Start one process on each of these GPUs."""
    log_every_n_steps: Count = 20
    """How often the loss is logged."""
    eval_every_n_epochs: Auto | Positive | Percentage = "auto"
    """How often validation runs. `auto` is 10%. A percentage is raised if it slows the run."""
    checkpoint_every_n_steps: Count | None = None
    """Save last.pt this often."""
    checkpoint_every_n_minutes: Positive = 5.0
    """Also save it this often."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if all(getattr(self, key) is None for key in LENGTH_KEYS):
            raise SettingError("epochs", "the run needs one of " + ", ".join(LENGTH_KEYS))
        if self.fp16_precision and self.precision not in ("auto", "fp16"):
            raise SettingError("fp16_precision", f"precision is {self.precision}; drop one")
        if self.coupled_weight_decay and self.optimizer not in ("auto", "adam"):
            raise SettingError("coupled_weight_decay", "it is for Adam; drop it or the optimizer")
        if self.gpu_ids and len(set(self.gpu_ids)) < len(self.gpu_ids):
            raise SettingError("gpu_ids", "name each GPU once")
        if self.gpu_ids and self.n_gpu > 1 and self.n_gpu != len(self.gpu_ids):
            raise SettingError("gpu_ids", f"n_gpu is {self.n_gpu}; make them agree")
        return self


class PretrainSettings(TrainingSettings):
    fine_tune_from: Text | None = None
    """Start from these weights: a run, its name under runs/, a file, `hf:NAME` or `timm:NAME`."""
    replay_passes: Auto | Count = "auto"
    """With `model.train_blocks`: train on each view this often. `auto` is 4 in a short CPU run."""
    start_share: Auto | Share = "auto"
    """The share of the starting weights in the final ones. `auto` is 0.4 to adapt to photos."""
    own_parts: Annotated[list[Literal["model", "augment", "loss", "method"]], Listed] = []
    """A record of the parts that came from Python, so that the run cannot go on without them."""
    model: ModelSettings = ModelSettings()
    augment: AugmentSettings = AugmentSettings()
    loss: LossSettings = LossSettings()
    monitor: MonitorSettings = MonitorSettings()

    @model_validator(mode="after")
    def _has_weights_to_build_on(self) -> Self:
        if self.start_share not in ("auto", 0) and not self.fine_tune_from:
            raise SettingError("start_share", "the run starts from nothing; set fine_tune_from")
        if self.replay_passes not in ("auto", 1) and self.model.train_blocks == "all":
            raise SettingError("replay_passes", "no block is frozen; set model.train_blocks")
        return self


DEFAULT_CROP_SCALE = (0.3, 1.0)
_BLUR_FROM_SIDE = 96


class ResolvedAugment(AugmentSettings):
    """The settings of the views, with a value for each `auto`."""

    views: Count = 2
    view_scale: float
    crop_scale: tuple[float, float] = DEFAULT_CROP_SCALE
    blur_probability: float

    @classmethod
    def of(
        cls,
        given: AugmentSettings,
        side: int = 0,
        view_scale: float = 1.0,
        crop_scale: tuple[float, float] = DEFAULT_CROP_SCALE,
    ) -> Self:
        """Resolves `auto` to these values. Views of an input whose `side` is large are blurred."""
        blur = 0.5 if side >= _BLUR_FROM_SIDE else 0.0
        chosen = {
            "crop_scale": if_auto(given.crop_scale, crop_scale),
            "view_scale": if_auto(given.view_scale, view_scale),
            "blur_probability": if_auto(given.blur_probability, blur),
        }
        return cls.model_validate(dict(given) | chosen)


class ResolvedTraining(TrainingSettings):
    """The training settings with a value for each `auto`. Making one fails if any is left."""

    epochs: int | None
    batch_size: int
    micro_batch_size: int
    optimizer: Optimizer
    learning_rate: float
    weight_decay: float
    warmup_epochs: float | Percentage = AUTO_WARMUP
    eval_every_n_epochs: float | Percentage = AUTO_EVAL_EVERY
    precision: Literal["fp32", "bf16", "fp16"]
    compile: bool


class ResolvedPretraining(ResolvedTraining, PretrainSettings):
    start_share: float
    augment: ResolvedAugment
