"""A backbone's weights with all that is needed to use them, and our file format for that."""

import copy
import hashlib
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from simclr.data.history import History
from simclr.io.errors import UserError, first_line
from simclr.io.files import read_text
from simclr.io.fingerprints import canonical_bytes
from simclr.io.migrations import stored_history, stored_preprocessing
from simclr.io.tensor_files import FORMAT, check_version, is_simclr_file, load_tensors
from simclr.models.architecture import DEPTHS, JOINED, Architecture, HeadShape
from simclr.models.backbones import build_backbone
from simclr.models.inspection import count_features, example_for
from simclr.models.joined import JoinedBackbone, common_input
from simclr.models.multi_layer import read_depths
from simclr.models.state_dict import State, load_exactly, under
from simclr.preprocessing import Preprocessing

# Loading swaps process-wide state of torch and transformers: generators, filters and log levels.
LOADING = threading.RLock()
# Among an export's settings: it was trained on labelled images that its history does not list.
UNLISTED_LABELS = "trained_on_unlisted_labels"


class InitialWeights(NamedTuple):
    """The weights that a run began with, so that it can be compared with them anywhere."""

    name: str
    changed: State  # the tensors that have changed since, as they were

    def against(self, now: State) -> "InitialWeights":
        """The same start, with only the tensors that differ from `now`."""
        first = {key: tensor for key, tensor in self.changed.items() if key in now}
        return InitialWeights(
            self.name, {k: x for k, x in first.items() if not now[k].equal(x.to(now[k]))}
        )


@dataclass
class Weights:
    """A backbone's tensors, with its architecture, preprocessing and history."""

    architecture: Architecture
    preprocessing: Preprocessing
    backbone: State
    head_shape: HeadShape | None = None
    head: State = field(default_factory=dict)  # the projection head
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, by dotted key
    origin: str = ""  # for messages
    assumed: bool = False  # the file does not state its preprocessing
    history: History = field(default_factory=History)
    module: nn.Module | None = None  # the caller's own backbone, which `build` fills
    is_size_fixed: bool = False  # its input size is settled, as that of a loaded encoder is
    is_unscaled: bool = False  # it has just been given bands, whose values it has yet to meet
    start: InitialWeights | None = None
    parts: tuple["Weights", ...] = ()  # of joined encoders, whose tensors `backbone` holds

    @classmethod
    def joined(cls, encoders: Sequence["Weights"]) -> "Weights":
        """Joins encoders into one, whose features are theirs side by side."""
        members = [member for encoder in encoders for member in encoder.members()]
        preprocessing = common_input([member.preprocessing for member in members])
        return cls(
            Architecture(JOINED, preprocessing.input_shape[2]),
            preprocessing,
            {
                f"parts.{number}.{key}": tensor
                for number, member in enumerate(members)
                for key, tensor in member.backbone.items()
            },
            settings=next((each.settings for each in encoders if each.settings), {}),
            origin="+".join(encoder.origin for encoder in encoders),
            history=reduce(or_, (encoder.history for encoder in encoders)),
            parts=tuple(replace(each, backbone={}, head_shape=None, head={}) for each in members),
        )

    def members(self) -> list["Weights"]:
        """The single encoders that this is made of."""
        return [
            replace(part, backbone=under(f"parts.{number}.", self.backbone))
            for number, part in enumerate(self.parts)
        ] or [self]

    def mapped(self, change: Callable[["Weights"], "Weights"]) -> "Weights":
        """Applies a change to each member."""
        if not self.parts:
            return change(self)
        changed = Weights.joined([change(member) for member in self.members()])
        return replace(changed, settings=self.settings, origin=self.origin, history=self.history)

    def at_start(self) -> "Weights":
        """The weights that their run began with, if it kept those, or else themselves."""
        if not self.start:
            return self
        backbone = self.backbone | self.start.changed
        first = replace(self, backbone=backbone, origin=self.start.name, start=None)
        return replace(first, module=copy.deepcopy(self.module))

    @property
    def is_public(self) -> bool:
        """Whether they are as a library gave them, so that no run has chosen their input yet."""
        return bool(self.preprocessing.resize_like) and not (self.settings or self.is_size_fixed)

    @property
    def is_custom(self) -> bool:
        """Whether a user's own module is among them. It is run as it is, with no shortcuts."""
        return any(each.module is not None for each in (self, *self.parts))

    def description(self) -> dict[str, Any]:
        """The weights' metadata, in plain values. `public_description` is for exports."""
        return {
            **FORMAT,
            "architecture": asdict(self.architecture),
            "preprocessing": asdict(self.preprocessing),
            "head_shape": self.head_shape and asdict(self.head_shape),
            "settings": self.settings,
            "history": self.history.to_content(),
            "parts": [
                replace(part, history=History()).description() | {"name": part.origin}
                for part in self.parts
            ],
        }

    def to_content(self) -> dict[str, Any]:
        """What encoder.pt and model.pt store of them."""
        start = self.start and self.start._asdict()
        return self.description() | {"backbone": self.backbone, "head": self.head, "start": start}

    @classmethod
    def from_content(cls, content: Mapping[str, Any], origin: str) -> "Weights":
        """Reads what `to_content` gave."""
        check_version(content, origin)
        try:
            return cls(
                Architecture(**_with_tuples(content["architecture"])),
                Preprocessing(**_with_tuples(stored_preprocessing(content))),
                content["backbone"],
                content["head_shape"] and HeadShape(**content["head_shape"]),
                content["head"],
                content["settings"],
                origin,
                history=History.from_content(stored_history(content)),
                start=InitialWeights(**content["start"]) if content.get("start") else None,
                parts=tuple(
                    cls.from_content(part | {"backbone": {}, "head": {}}, part["name"])
                    for part in content.get("parts", ())
                ),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{origin} holds no whole encoder ({error} is wrong or missing). Give a run "
                "folder or its encoder.pt."
            ) from error

    def build(self) -> tuple[nn.Module, int]:
        """Builds the backbone with these weights, and gives it with the number of its features."""
        if self.parts:
            backbones, widths = zip(*(member.build() for member in self.members()), strict=True)
            preprocessings = [part.preprocessing for part in self.parts]
            return JoinedBackbone(backbones, preprocessings), sum(widths)
        if self.module is not None:
            size = self.preprocessing.input_shape
            backbone, features = self.module, count_features(self.module, self.architecture, size)
        else:
            with LOADING, torch.random.fork_rng(devices=[]):
                backbone, features = build_backbone(self.architecture)
        load_exactly(backbone, self.backbone, f"{self.origin} does not fit {self.architecture}")
        if self.architecture.readout == DEPTHS:
            read_depths(backbone, self.example_for(backbone)[:1])
            features = count_features(backbone, self.architecture, self.preprocessing.input_shape)
        return backbone, features

    def example_for(self, backbone: nn.Module) -> torch.Tensor:
        """Two inputs of noise, of the shape that these weights take, on a backbone's device."""
        shape = self.preprocessing.input_shape
        return example_for(backbone, shape[2], shape)

    def with_readout(self, readout: str) -> "Weights":
        return replace(self, architecture=replace(self.architecture, readout=readout))

    def digest(self) -> str:
        """A hash of the architecture and the tensors."""
        digest = hashlib.blake2b(canonical_bytes(self.architecture), digest_size=16)
        for part in self.parts:
            digest.update(canonical_bytes(part.architecture) + canonical_bytes(part.preprocessing))
        for name, tensor in sorted(self.backbone.items()):
            digest.update(name.encode() + tensor.float().contiguous().numpy(force=True).tobytes())
        return digest.hexdigest()


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }


METADATA_KEY = "simclr"
_NOT_TOLD_BY_TENSORS = ("format_version", "preprocessing", "settings", "history")


def read_tensor_file(path: Path) -> Any:
    """Reads a safetensors file under any name, or else one of PyTorch."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            description = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        if path.suffix != ".safetensors":
            return load_tensors(path)
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error
    return (
        description | {"backbone": tensors, "head": {}} if is_simclr_file(description) else tensors
    )


def sidecar_of(path: Path) -> Path:
    """The JSON file that describes a file of bare tensors."""
    return path.with_suffix(".json")


def read_description(path: Path) -> dict[str, Any]:
    """Reads an export's JSON description. It is empty if absent, or if it is another tool's."""
    try:
        content = json.loads(read_text(path)) if path.is_file() else {}
    except ValueError:
        return {}
    return content if is_simclr_file(content) and "preprocessing" in content else {}


def with_description(weights: Weights, description: dict[str, Any]) -> Weights:
    """The weights with what an export's description adds to their tensors."""
    stated = {key: description[key] for key in _NOT_TOLD_BY_TENSORS if key in description}
    return Weights.from_content(weights.to_content() | stated, weights.origin)
