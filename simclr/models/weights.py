"""`Weights`: a backbone's tensors with all that is needed to use them, and their file formats."""

import copy
import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from simclr.data.history import History
from simclr.io.console import Note
from simclr.io.errors import UserError, first_line
from simclr.io.files import read_text
from simclr.io.fingerprints import canonical_bytes
from simclr.io.migrations import stored_history, stored_kind, stored_preprocessing
from simclr.io.tensor_files import FORMAT, check_version, is_simclr_file, load_tensors
from simclr.models.architecture import DEPTHS, JOINED, Architecture, HeadShape
from simclr.models.backbones import build_backbone
from simclr.models.downloads import PINNED, PINNED_LICENCE, UNKNOWN
from simclr.models.feature_maps import add_multi_layer_readout
from simclr.models.inspection import State, count_features, example_for, load_exactly, under
from simclr.models.joined import JoinedBackbone, common_input
from simclr.preprocessing import Preprocessing

# Loading a model briefly changes global state in torch and transformers (random generators, warning
# filters, log levels), so threads take turns.
LOADING = threading.RLock()
# A key in an export's settings: the encoder was trained on labelled images that are not listed.
UNLISTED_LABELS = "trained_on_unlisted_labels"
METADATA_KEY = "simclr"  # of the description in a safetensors file
# The training recipe, and how the test split was drawn. None of these can hold a path or a name.
_SHARED_SETTINGS = (
    *("optimizer", "learning_rate", "weight_decay", "batch_size", "epochs", "max_steps"),
    *("loss.temperature", "dataset.test_size", "dataset.split_seed", UNLISTED_LABELS),
)
_PUBLIC_NAME = re.compile(r"((hf|timm:hf.hub):\w[\w.-]*/|timm:[\w-]+\.)[\w.@-]+")  # never a path
_DESCRIBED_KEYS = ("format_version", "kind", "preprocessing", "settings", "history", "sources")


class Kind(StrEnum):
    """Where an encoder's weights come from."""

    PUBLIC = "public"  # a timm or transformers model, unchanged
    FOREIGN = "foreign"  # another tool's checkpoint or the user's own module, unchanged
    TRAINED = "trained"  # pretrained or fine-tuned by this package
    ADAPTED = "adapted"  # like TRAINED, but based on a public model
    JOINED = "joined"  # see JoinedWeights. Each member has a kind of its own

    @property
    def has_public_base(self) -> bool:
        """Whether this is a public model, or was trained from one."""
        return self in (Kind.PUBLIC, Kind.ADAPTED)

    @property
    def is_trained_here(self) -> bool:
        return self in (Kind.TRAINED, Kind.ADAPTED)

    def after_training(self) -> "Kind":
        """The kind of the weights that result from training weights of this kind."""
        return Kind.ADAPTED if self.has_public_base else Kind.TRAINED


class InitialWeights(NamedTuple):
    """The weights that a run started from, kept so that it can be compared with them offline."""

    name: str
    changed: State  # the initial values of the tensors that training has changed

    def against(self, now: State) -> "InitialWeights":
        """Returns a copy that keeps only the tensors that differ from `now`."""
        shared = {key: tensor for key, tensor in self.changed.items() if key in now}
        differing = {key: x for key, x in shared.items() if not now[key].equal(x.to(now[key]))}
        return InitialWeights(self.name, differing)


@dataclass
class Weights:
    """An encoder as data: its tensors, and how to build the network and prepare its input.

    `kind` says where it comes from, `digest()` identifies it, and `history` lists the images
    that it was trained on.
    """

    architecture: Architecture
    preprocessing: Preprocessing
    backbone: State
    head_shape: HeadShape | None = None
    head: State = field(default_factory=dict)  # the projection head
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, by dotted key
    origin: str = ""  # the path or name that it was read from
    kind: Kind = Kind.FOREIGN
    history: History = field(default_factory=History)
    start: InitialWeights | None = None
    # The public models that it contains or was taught by, each with its licence.
    sources: dict[str, str] = field(default_factory=dict)
    module: nn.Module | None = None  # the user's own backbone, which `build` loads the tensors into
    notes: tuple[Note, ...] = ()  # what was assumed or chosen while reading, for a command to print
    is_preprocessing_assumed: bool = False  # the file did not state it
    is_size_fixed: bool = False  # the input size must not be chosen again for other images
    is_unscaled: bool = False  # its bands were just selected, and their value range is not measured

    @staticmethod
    def joined(encoders: Sequence["Weights"]) -> "JoinedWeights":
        """Joins encoders into one that concatenates their features."""
        members = [member for encoder in encoders for member in encoder.members()]
        preprocessing = common_input([member.preprocessing for member in members])
        return JoinedWeights(
            Architecture(JOINED, preprocessing.input_shape[2]),
            preprocessing,
            {
                f"parts.{number}.{key}": tensor
                for number, member in enumerate(members)
                for key, tensor in member.backbone.items()
            },
            settings=next((each.settings for each in encoders if each.settings), {}),
            origin="+".join(encoder.origin for encoder in encoders),
            kind=Kind.JOINED,
            history=reduce(or_, (encoder.history for encoder in encoders)),
            sources=reduce(or_, (encoder.sources for encoder in encoders)),
            notes=tuple(note for encoder in encoders for note in encoder.notes),
            parts=tuple(replace(each, backbone={}, head_shape=None, head={}) for each in members),
        )

    def members(self) -> list["Weights"]:
        """The single encoders that this one consists of: just itself, unless it is joined."""
        return [self]

    def mapped(self, change: Callable[["Weights"], "Weights"]) -> "Weights":
        """Applies a function to each member."""
        return change(self)

    def at_start(self) -> "Weights":
        """The weights that the run started from, or these weights if it did not keep them."""
        if not self.start:
            return self
        backbone = self.backbone | self.start.changed
        first = replace(self, backbone=backbone, origin=self.start.name, start=None)
        return replace(first, module=copy.deepcopy(self.module))

    def with_readout(self, readout: str) -> "Weights":
        return replace(self, architecture=replace(self.architecture, readout=readout))

    def with_fixed_size(self) -> "Weights":
        return self.mapped(lambda each: replace(each, is_size_fixed=True))

    def with_note(self, text: str, is_warning: bool = False) -> "Weights":
        return replace(self, notes=(*self.notes, Note(text, is_warning)))

    @property
    def is_public(self) -> bool:
        """Whether this is a public model as published, whose input size may still be chosen."""
        return self.kind is Kind.PUBLIC and not self.is_size_fixed

    @property
    def is_custom(self) -> bool:
        """Whether it contains a user's module, which must run without caching or layout changes."""
        return any(each.module is not None for each in (self, *self.members()))

    @property
    def licences(self) -> dict[str, str]:
        """The `sources` as exports and reports name them. A user's module may hide more."""
        is_custom = any(each.architecture.is_custom for each in self.members())
        return self.sources | ({"any weights in your module": UNKNOWN} if is_custom else {})

    def description(self) -> dict[str, Any]:
        """The metadata that files store. Exports store less: see `public_description`."""
        return {
            **FORMAT,
            "kind": self.kind.value,
            "architecture": asdict(self.architecture),
            "preprocessing": asdict(self.preprocessing),
            "head_shape": self.head_shape and asdict(self.head_shape),
            "settings": self.settings,
            "history": self.history.to_content(),
            "sources": self.sources,
            "parts": [],
        }

    def to_content(self) -> dict[str, Any]:
        """The dict that encoder.pt and model.pt store."""
        start = self.start and self.start._asdict()
        return self.description() | {"backbone": self.backbone, "head": self.head, "start": start}

    @staticmethod
    def from_content(content: Mapping[str, Any], origin: str) -> "Weights":
        """The inverse of `to_content`. It also reads the files of earlier releases."""
        check_version(content, origin)
        try:
            weights = Weights(
                Architecture(**_with_tuples(content["architecture"])),
                Preprocessing(**_with_tuples(stored_preprocessing(content))),
                content["backbone"],
                content["head_shape"] and HeadShape(**content["head_shape"]),
                content["head"],
                content["settings"],
                origin,
                Kind(stored_kind(content)),
                History.from_content(stored_history(content)),
                InitialWeights(**content["start"]) if content.get("start") else None,
                content["sources"] if "sources" in content else _inferred_sources(content),
                is_size_fixed=bool(content["settings"]),  # a run or a probe has chosen the size
            )
            parts = tuple(
                Weights.from_content(part | {"backbone": {}, "head": {}}, part["name"])
                for part in content.get("parts", ())
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{origin} holds no whole encoder ({error} is wrong or missing). Give a run "
                "folder or its encoder.pt."
            ) from error
        return JoinedWeights(**vars(weights), parts=parts) if parts else weights

    def described_by(self, description: dict[str, Any]) -> "Weights":
        """Adds what only an export's description can tell to the weights read from its tensors."""
        content = self.to_content()
        del content["kind"], content["sources"]  # the description states or implies them
        content |= {key: description[key] for key in _DESCRIBED_KEYS if key in description}
        return replace(Weights.from_content(content, self.origin), notes=self.notes)

    def build(self) -> tuple[nn.Module, int]:
        """Returns the backbone with these weights loaded, and its number of features."""
        shape = self.preprocessing.input_shape
        if self.module is not None:
            backbone, features = self.module, count_features(self.module, self.architecture, shape)
        else:
            with LOADING, torch.random.fork_rng(devices=[]):
                backbone, features = build_backbone(self.architecture)
        load_exactly(backbone, self.backbone, f"{self.origin} does not fit {self.architecture}")
        if self.architecture.readout == DEPTHS:
            add_multi_layer_readout(backbone, self.example_for(backbone)[:1])
            features = count_features(backbone, self.architecture, shape)
        return backbone, features

    def example_for(self, backbone: nn.Module) -> torch.Tensor:
        """A batch of two random inputs of the right shape, on the backbone's device."""
        return example_for(backbone, self.architecture.bands, self.preprocessing.input_shape)

    def digest(self) -> str:
        """A hash of the architecture and the tensors. Files store it, so it must not change."""
        digest = hashlib.blake2b(self._structure(), digest_size=16)
        for name, tensor in sorted(self.backbone.items()):
            digest.update(name.encode() + tensor.float().contiguous().numpy(force=True).tobytes())
        return digest.hexdigest()

    def _structure(self) -> bytes:
        return canonical_bytes(self.architecture)


@dataclass
class JoinedWeights(Weights):
    """Several encoders whose features are concatenated. `Weights.joined` makes one."""

    # The members without their tensors, which are in `backbone` under the keys `parts.NUMBER.*`.
    parts: tuple[Weights, ...] = ()

    def members(self) -> list[Weights]:
        return [
            replace(part, backbone=under(f"parts.{number}.", self.backbone))
            for number, part in enumerate(self.parts)
        ]

    def mapped(self, change: Callable[[Weights], Weights]) -> Weights:
        changed = Weights.joined([change(member) for member in self.members()])
        return replace(changed, settings=self.settings, origin=self.origin, history=self.history)

    def description(self) -> dict[str, Any]:
        parts = [
            replace(part, history=History()).description() | {"name": part.origin}
            for part in self.parts
        ]
        return super().description() | {"parts": parts}

    def build(self) -> tuple[nn.Module, int]:
        backbones, widths = zip(*(member.build() for member in self.members()), strict=True)
        return JoinedBackbone(backbones, [part.preprocessing for part in self.parts]), sum(widths)

    def _structure(self) -> bytes:
        records = (x for part in self.parts for x in (part.architecture, part.preprocessing))
        return super()._structure() + b"".join(map(canonical_bytes, records))


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(x) if isinstance(x, list) else x for key, x in values.items()}


def _inferred_sources(content: Mapping[str, Any]) -> dict[str, str]:
    """The sources of a file that does not record them, as far as its names and settings tell."""
    if parts := content.get("parts"):
        return reduce(or_, map(_inferred_sources, parts))
    settings, start = content["settings"], content.get("start") or {}
    is_student, first = "student" in settings, settings.get("fine_tune_from")
    if settings.get("from_scratch") or ("fine_tune_from" in settings and not first):
        return {}
    network = content["architecture"]["base_model"]
    names = first, start.get("name"), content.get("name"), settings.get("student"), network
    is_public = Kind(stored_kind(content)).has_public_base
    unnamed = f"a public {network}" if is_public else "any model that it started from"
    name = next((x for x in names if x and _PUBLIC_NAME.fullmatch(x)), unnamed)
    sources = {name: PINNED_LICENCE if name in PINNED else UNKNOWN}
    return sources | ({"its teacher": UNKNOWN} if is_student else {})


def public_description(weights: Weights) -> dict[str, Any]:
    """Metadata that is safe to share: it has no paths, data set names or image digests."""
    settings = {key: value for key, value in weights.settings.items() if key in _SHARED_SETTINGS}
    if len(weights.history.fitted_on):
        settings[UNLISTED_LABELS] = True
    members = weights.parts if isinstance(weights, JoinedWeights) else ()
    parts = [public_description(each) | {"name": str(each.architecture)} for each in members]
    network = {key: weights.description()[key] for key in ("kind", "architecture", "preprocessing")}
    shared = {"settings": settings, "sources": weights.licences, "parts": parts}
    return {**FORMAT, **network, "head_shape": None, **shared}


def read_tensor_file(path: Path) -> Any:
    """Reads a safetensors file, whatever its extension, or else a PyTorch file."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            description = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        if path.suffix != ".safetensors":
            return load_tensors(path)
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error
    if is_simclr_file(description):
        return description | {"backbone": tensors, "head": {}}
    return tensors


def read_description(path: Path) -> dict[str, Any]:
    """Reads an export's JSON file. Returns {} if it is missing, or if another tool wrote it."""
    try:
        content = json.loads(read_text(path)) if path.is_file() else {}
    except ValueError:
        return {}
    return content if is_simclr_file(content) and "preprocessing" in content else {}
