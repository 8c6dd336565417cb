"""Describes a network well enough to build it again. This is saved with the weights."""

from dataclasses import dataclass, replace

from simclr.io.console import pluralize

SMALL = "resnet_small"
CUSTOM = "<python>"  # the user's own module, which only the user can build
JOINED = "<joined>"  # several encoders with concatenated features
TIMM_PREFIX = "timm:"
HF_PREFIX = "hf:"
RESNETS = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
    *("wide_resnet50_2", "wide_resnet101_2"),
)
DENSENETS = tuple(f"densenet{depth}" for depth in (121, 161, 169, 201))
TORCHVISION = RESNETS + DENSENETS
DEPTHS = "depths"  # the multi-layer readout; see feature_maps.py
# Readouts of resnet_small that average over a horizontal flip, each with its plain version.
UNMIRRORED = {"mirrored": "layers", "root_mirrored": "root"}
SOLO_STEM = "solo-learn"  # like `small`, but padded by 2


def is_hub_name(ckpt: str) -> bool:
    """Whether a `--ckpt` names a model of timm or transformers."""
    return ckpt.startswith((TIMM_PREFIX, HF_PREFIX))


def names_weights(base_model: object) -> bool:
    """Whether it names published weights, as `hf:NAME` and timm's `resnet18.a1_in1k` do."""
    return isinstance(base_model, str) and (is_hub_name(base_model) or "." in base_model)


@dataclass(frozen=True)
class Architecture:
    """The name and the options that build a backbone."""

    base_model: str
    bands: int = 3  # input channels
    stem: str = "imagenet"
    norm: str = "batch"
    width: int | None = None  # of resnet_small
    image_size: tuple[int, int] | None = None  # of a timm transformer's position embeddings
    config: str | None = None  # JSON: a transformers config, or a timm repository's arguments
    readout: str = "last"  # which layers give the features: small_resnet.READOUTS, or DEPTHS
    extra_layers: int = 0  # of resnet_small

    def unmirrored(self) -> "Architecture":
        """A copy that does not average over flips, for images where left and right differ."""
        return replace(self, readout=UNMIRRORED.get(self.readout, self.readout))

    @property
    def name(self) -> str:
        """The base model without the prefix of its library."""
        return self.base_model.removeprefix(TIMM_PREFIX).removeprefix(HF_PREFIX)

    @property
    def is_timm(self) -> bool:
        is_built_in = self.base_model in (SMALL, CUSTOM, JOINED, *TORCHVISION)
        return not (is_built_in or self.is_transformers)

    @property
    def is_transformers(self) -> bool:
        return self.base_model.startswith(HF_PREFIX)

    @property
    def is_custom(self) -> bool:
        return self.base_model == CUSTOM

    @property
    def stock_formats(self) -> list[str]:
        """The export formats that other tools load into a network of their own."""
        if self.is_timm or self.is_transformers:
            return ["transformers"]
        if (self.stem, self.norm) != ("imagenet", "batch"):
            return []
        is_rgb, is_resnet = self.bands == 3, self.base_model in RESNETS
        fits = {
            "torchvision": is_rgb and self.base_model in TORCHVISION,
            "detectron2": is_rgb and is_resnet,
            "transformers": is_resnet,
        }
        return [name for name in fits if fits[name]]

    def __str__(self) -> str:
        if self.is_custom:
            return "your own module"
        if self.base_model == JOINED:
            return "several encoders joined"
        if self.is_timm:
            return f"{self.base_model} from timm"
        if self.is_transformers:
            return f"{self.name} from transformers"
        width = f" of width {self.width}" if self.width else ""
        extra = f" with {pluralize(self.extra_layers, 'extra layer')}" if self.extra_layers else ""
        return f"{self.base_model}{width}{extra}, {self.stem} stem, {self.norm} norm"


@dataclass(frozen=True)
class HeadShape:
    """The sizes of a projection head."""

    out_dim: int
    layers: int
    width: int
    norm: bool

    def __str__(self) -> str:
        sizes = [self.width] * (self.layers - 1) + [self.out_dim]
        return " to ".join(map(str, sizes)) + (" with BatchNorm" if self.norm else "")
