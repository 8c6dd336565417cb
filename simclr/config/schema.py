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
    NoneAsText,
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
    Side,
    Temperature,
    Text,
    if_auto,
)

DEFAULT_PUBLIC = "hf:facebook/dinov2-small"  # the teacher, and the encoder to compare with
DEFAULT_STUDENT = "timm:mobilenetv3_large_100.ra_in1k"
LENGTH_KEYS = ("epochs", "max_steps", "max_minutes")
AUTO_WARMUP, AUTO_EVAL_EVERY = "5%", "10%"
VOTE_TEMPERATURE = 0.07  # of kNN, in the monitor and by default in evaluation
_BLUR_SIGMA = (0.1, 2.0)
Norm = Literal["batch", "group", "instance"]
Stem = Literal["imagenet", "small"]
Readout = Literal["last", "layers", "mirrored", "root", "root_mirrored", "depths"]
Optimizer = Literal["adam", "sgd", "lars", "muon"]
LayerWidth = Annotated[Count, Field(le=65536)]


class AugmentSettings(Section):
    views: Annotated[Plural, Field(le=64)] = 2
    """The number of augmented views of each image. All of them are positives of each other."""
    view_scale: Auto | Fraction = "auto"
    """The side of a view, as a fraction of the input's side. Smaller views make a step faster, so
    `auto` is below 1 for `resnet_small` and for adapting a transformer on a CPU."""
    crop_scale: Auto | FractionInterval = "auto"
    """The range of a random crop's area, as a fraction of the image. `auto` is 0.3 to 1. For
    `resnet_small` it is 0.2 to 1, and less if the views are under half the input's side."""
    crop_ratio: PositiveInterval = (0.75, 1.3333)
    """The range of a random crop's aspect ratio, width over height."""
    flip_probability: Probability = 0.5
    """The probability of a horizontal flip."""
    vertical_flip_probability: Probability = 0.0
    """The probability of a vertical flip."""
    quarter_turns: bool = False
    """Rotate each view by 0, 90, 180 or 270 degrees at random. The input must be square."""
    jitter_probability: Probability = 0.8
    """The probability of colour jitter, which changes brightness, contrast, saturation and hue."""
    brightness: NonNegative = 0.8
    """Colour jitter changes the brightness by up to this value times `dataset.s`."""
    contrast: NonNegative = 0.8
    """Colour jitter changes the contrast by up to this value times `dataset.s`."""
    saturation: NonNegative = 0.8
    """Colour jitter changes the saturation by up to this value times `dataset.s`."""
    hue: NonNegative = 0.2
    """Colour jitter shifts the hue by up to this value times `dataset.s`, where 1 is the whole
    colour circle. In multispectral images it changes the gain of each band instead."""
    grey_probability: Probability = 0.2
    """The probability that a view is converted to greyscale."""
    blur_probability: Auto | Probability = "auto"
    """The probability of a Gaussian blur. `auto` is 0.5 for inputs of 96 px or more, or if you
    change `augment.blur_sigma`, and otherwise 0."""
    blur_sigma: PositiveInterval = _BLUR_SIGMA
    """The range of the blur's standard deviation, in pixels."""


class ModelSettings(Section):
    """The backbone and the head. With `fine_tune_from`, `auto` is what those weights have."""

    base_model: Text = "auto"
    """The backbone: `resnet_small`, a torchvision ResNet, ResNeXt or DenseNet, or a timm model.
    `auto` is `resnet18` on CUDA, and `resnet_small` elsewhere. A name of pretrained weights, such
    as `timm:resnet18.a1_in1k` or `hf:NAME`, starts from them, as `fine_tune_from` does."""
    width: Auto | Annotated[Count, Field(multiple_of=8, le=2048)] = "auto"
    """The number of channels in the first layer of `resnet_small`. `auto` chooses more channels for
    a larger `max_minutes`."""
    extra_layers: Auto | Annotated[Natural, Field(le=32)] = "auto"
    """The residual layers added to `resnet_small`. `auto` is 2 in a long run with Muon, unless
    `model.width` is set, and otherwise 0."""
    stem: Auto | Stem = "auto"
    """The first layer. `imagenet` is the stock one, which downsamples. `small` keeps the
    resolution, and is what `auto` picks for small images."""
    readout: Auto | Readout = "auto"
    """How `resnet_small` pools its layers into features; see docs/training.md. `auto` is
    `root`, which tells an image from its mirror image. Other backbones have `last`, and `depths`,
    which adds four pooled blocks to it."""
    norm: Auto | Norm = "auto"
    """The backbone's normalisation layer. `auto` is `batch`. With any other kind, the projection
    head has no normalisation."""
    train_blocks: Literal["all"] | Count = "all"
    """Train only this many of the backbone's last blocks, and freeze the rest."""
    out_dim: Auto | LayerWidth = "auto"
    """The size of the projection that the loss sees. `auto` is 128."""
    head_layers: Auto | Annotated[Count, Field(le=32)] = "auto"
    """The number of linear layers in the projection head. `auto` is 2."""
    head_width: Auto | Literal["features"] | LayerWidth = "auto"
    """The size of the head's hidden layers. `auto` is the number of features, up to 512."""
    head_norm: Auto | bool = "auto"
    """Whether the projection head has BatchNorm. `--config classic` sets it to `false`."""


class LossSettings(Section):
    temperature: Temperature = 0.15
    """The temperature of NT-Xent. Similarities are divided by it, so a lower one gives more
    weight to the hardest negatives."""
    positives: Literal["views", "labels"] = "views"
    """With `labels`, all images of a class are positives of each other (supervised contrastive
    learning). An unlabelled image has only its own views as positives."""
    use_cosine_similarity: bool = True
    """`false` uses the dot product of the projections without normalising them."""
    teacher_weight: Positive = 2.0
    """The weight of the agreement with `teacher`, relative to NT-Xent. Unless it is set,
    `resnet_small` gets 1, and a run with `dense_weight` 200."""
    dense_weight: NonNegative = 0.0
    """The weight of NT-Xent between the places that two views share, which suits detection and
    segmentation. Above 0, as in `--config backbone`, `auto` also picks a network and a size for
    those tasks."""
    label_weight: NonNegative = 0.0
    """The weight of the cross-entropy on labels and pseudo-labels, relative to NT-Xent. 0 leaves
    the labels unused, and `--config semi` sets 2."""


class MonitorSettings(Section):
    enabled: bool = True
    """`false` logs the losses, but no kNN accuracy, other feature metrics or pictures."""
    best_by: Literal["validation_loss", "knn_top1", "effective_rank"] = "validation_loss"
    """The metric that selects best.pt, and that early stopping watches."""
    patience: Count | None = None
    """Stop early after this many evaluations without an improvement."""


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
    """The length of the run in epochs. Set only one of `epochs`, `max_steps` and `max_minutes`.
    For pretraining, `auto` is a few minutes on a CPU, and about 100 epochs on CUDA."""
    max_steps: Count | None = None
    """The length of the run in optimizer steps."""
    max_minutes: Positive | None = None
    """The length of the run in minutes, counted from the first step."""
    batch_size: Auto | Plural = "auto"
    """The number of images in each step, summed over all processes."""
    micro_batch_size: Auto | Count = "auto"
    """The number of images in each forward pass. The loss still covers the whole batch. `auto`
    splits a batch only if it would not fit in memory."""
    optimizer: Auto | Optimizer = "auto"
    """The optimizer. `auto` is `adam`, except that `finetune` uses `muon` for `resnet_small` if you
    set neither a learning rate nor a weight decay."""
    learning_rate: Auto | Positive = "auto"
    """The learning rate at the end of the warm-up. `auto` depends on the optimizer and backbone."""
    learning_rate_scaling: Annotated[Literal["none", "linear", "sqrt"], NoneAsText] = "none"
    """`linear` multiplies the learning rate by `batch_size` / 256, and `sqrt` by the square root of
    `batch_size`."""
    weight_decay: Auto | NonNegative = "auto"
    """The weight decay. Norms, biases, class tokens and position embeddings are never decayed.
    `auto` depends on the optimizer."""
    coupled_weight_decay: bool = False
    """For Adam: add the weight decay to the gradient, as `torch.optim.Adam` does."""
    momentum: Share = 0.9
    """The momentum of SGD, LARS and Muon."""
    warmup_epochs: Auto | NonNegative | Percentage = "auto"
    """The length of the learning rate's linear warm-up. `auto` is 5% of the run."""
    clip_grad_norm: Positive | None = None
    """Clip the gradient to this norm."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The floating-point precision of training. `auto` is bf16 if the hardware is faster in it,
    fp16 on older GPUs, and otherwise fp32."""
    fp16_precision: bool = False
    """`true` means `precision: fp16`. The config files of sthalles/SimCLR have this key."""
    amp_backend: Literal["native", "apex"] = "native"
    """The library for mixed precision: torch.amp, or NVIDIA apex."""
    apex_opt_level: Literal["O0", "O1", "O2", "O3"] = "O2"
    """The optimisation level for `amp_backend: apex`."""
    compile: Auto | bool = "auto"
    """Run `torch.compile` on the views, model and loss. `auto` does so in long runs on CUDA."""
    deterministic: bool = False
    """Use only deterministic kernels on CUDA. Runs on a CPU are always deterministic."""
    n_gpu: Annotated[Natural, Field(le=64)] = 1
    """Start one process on each of this many GPUs. 0 means the CPU."""
    gpu_ids: Annotated[list[Natural], Listed] | None = None
    """Start one process on each of these GPUs."""
    log_every_n_steps: Count = 20
    """Log the loss after this many steps."""
    eval_every_n_epochs: Auto | Positive | Percentage = "auto"
    """The interval between evaluations. `auto` is 10% of the run. With a percentage, evaluations
    that would slow the run much are skipped; a number of epochs is kept exactly."""
    checkpoint_every_n_steps: Count | None = None
    """Save the checkpoint last.pt after this many steps."""
    checkpoint_every_n_minutes: Positive = 5.0
    """Save the checkpoint last.pt after this many minutes."""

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
    """Start from these weights: a run folder, a weights file, `hf:NAME` or `timm:NAME`. A run
    also passes on its data, views, loss, teacher and optimizer settings, unless you set others.
    `auto` is the published weights of `model.base_model`, or of ResNet-18."""
    teacher: Text | None = None
    """Also learn from the features of this frozen encoder, which is anything that `--ckpt` takes.
    The time to compute them counts towards `max_minutes`. With `loss.dense_weight`, they are the
    features of each patch. `auto` is DINOv2-small with `fine_tune_from=auto`, and else none."""
    teacher_side: Auto | Side = "auto"
    """The input size of a public teacher, in pixels. `auto` is 112, or more if the images are
    larger and there is time to embed them all."""
    teacher_images: Auto | Plural = "auto"
    """The largest number of training images that the teacher embeds. `auto` is as many as take 30%
    of `max_minutes`, or without a time limit 5,000 on a CPU and 200,000 on CUDA."""
    start_share: Auto | Share = "auto"
    """The saved weights are a weighted average of the initial and the trained weights, and this is
    the fraction of the initial ones. `auto` is 0.4 when the last blocks of a public encoder are
    adapted to photos, and otherwise 0."""
    own_parts: Annotated[list[Literal["model", "augment", "loss", "method"]], Listed] = []
    """Do not set this. It records which objects were passed to `simclr.pretrain`, since they must
    be passed again to resume the run."""
    method_name: Text | None = None
    """Do not set this. It records the class of a method from Python, for comparing runs."""
    model: ModelSettings = ModelSettings()
    augment: AugmentSettings = AugmentSettings()
    loss: LossSettings = LossSettings()
    monitor: MonitorSettings = MonitorSettings()

    @model_validator(mode="after")
    def _pretrained_weights_are_given(self) -> Self:
        if self.start_share not in ("auto", 0) and not self.fine_tune_from:
            raise SettingError("start_share", "the run starts from scratch; set fine_tune_from")
        return self

    @property
    def is_guided(self) -> bool:
        """Whether a teacher or labels guide the run."""
        return bool(self.teacher or self.loss.label_weight)

    @property
    def has_terms(self) -> bool:
        """Whether the loss has terms besides NT-Xent between whole views."""
        return self.is_guided or self.loss.dense_weight > 0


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
        blur = 0.5 if side >= _BLUR_FROM_SIDE or given.blur_sigma != _BLUR_SIGMA else 0.0
        chosen = {
            "crop_scale": if_auto(given.crop_scale, crop_scale),
            "view_scale": if_auto(given.view_scale, view_scale),
            "blur_probability": if_auto(given.blur_probability, blur),
        }
        return cls.model_validate(dict(given) | chosen)


class ResolvedTraining(TrainingSettings):
    """The training settings with a value for each `auto`. Validation fails if any is left."""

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
