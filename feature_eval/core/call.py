"""Call: the arguments of a command, from the command line or from Python. Imports no torch."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from simclr.io.command import CKPT_HELP, DATA_HELP
from simclr.io.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from feature_eval.core.settings import ProbeSettings, TaskSettings
    from simclr.config.dataset import DatasetSettings
    from simclr.config.fields import Section
    from simclr.config.layers import Layer

S = TypeVar("S", bound="Section")
Location = str | os.PathLike[str]
Encoder: TypeAlias = "Location | nn.Module"
Encoders: TypeAlias = "Encoder | Sequence[Encoder] | None"
Ckpt: TypeAlias = "str | nn.Module"
RUN_DATA_HELP = f"{DATA_HELP} (default: the run's own)"
FEATURES_HELP = "a .pt, .npz or .npy file of features, in place of --ckpt"


@dataclass(frozen=True)
class Call:
    """The encoders, settings, data and output that a command is to work with."""

    ckpts: list[Ckpt]
    layer: "Layer"  # the settings that the user gave
    python_data: Any  # images that were given as Python objects
    out: Path | None
    train_features: Path | None = None
    test_features: Path | None = None

    @classmethod
    def from_python(
        cls, ckpt: Any, data: Any, out: Any, settings: Mapping[str, Any], *feature_files: Any
    ) -> "Call":
        from simclr.config.layers import from_python

        return cls._of(ckpt, data, from_python(settings), out, *feature_files)

    @classmethod
    def from_command_line(cls, given: argparse.Namespace) -> "Call":
        from simclr.config.layers import from_arguments

        paths = map(vars(given).get, ("out", "train_features", "test_features"))
        return cls._of(given.ckpt, given.data, from_arguments(given.settings), *paths)

    @classmethod
    def _of(cls, ckpt: Any, data: Any, layer: "Layer", *paths: Any) -> "Call":
        from simclr.config.layers import from_data, from_python

        if _names_sources(data):
            data, *more = map(os.fspath, data)
            layer = layer | (from_python({"dataset.more_sources": more}) if more else {})
        data_layer, python_data = from_data(data)
        ckpts = [] if ckpt is None else ckpt if isinstance(ckpt, list | tuple) else [ckpt]
        expanded = (Path(path).expanduser() if path else None for path in paths)
        return cls(list(map(_as_ckpt, ckpts)), layer | data_layer, python_data, *expanded)

    def with_unlabeled(self, images: Any) -> "Call":
        from simclr.config.layers import from_data
        from simclr.ingest.unlabeled import WithUnlabeled

        if isinstance(images, str) and not images:
            raise UserError("--unlabeled is empty. Give it a folder or file of images.")
        if images is None:
            return self
        as_source, objects = from_data(images)
        layer = self.layer | {"dataset.unlabeled": as_source["dataset.source"]}
        data = self.python_data if objects is None else WithUnlabeled(self.python_data, objects)
        return replace(self, layer=layer, python_data=data)

    def with_sources_of(self, dataset: "DatasetSettings") -> "Call":
        """Fills in the image sources of a resumed run, unless the call names its own."""
        from simclr.config.layers import from_python

        stated = {f"dataset.{key}": getattr(dataset, key) for key in ("source", "unlabeled")}
        return replace(self, layer=from_python(stated) | self.layer)

    def settings(self, schema: type[S]) -> S:
        from simclr.config.layers import load_settings

        return load_settings(schema, [self.layer])

    def named_task(self, settings: "TaskSettings") -> str | None:
        return settings.task if "task" in self.layer else None

    def check_probe_inputs(self, settings: "ProbeSettings", needs_train: bool = True) -> None:
        """Checks that the call has either encoders or feature files."""
        train, test = self.train_features, self.test_features
        has_files = bool(test and (train or not needs_train))
        if bool(self.ckpts) == bool(train or test) or not (self.ckpts or has_files):
            raise UserError("give either --ckpt, or both --train-features and --test-features.")
        if has_files and (settings.input_sizes or "dataset.source" in self.layer):
            raise UserError(
                "feature files hold no images. Drop --data and input_sizes, or use --ckpt."
            )


def _names_sources(data: Any) -> bool:
    """Whether `data` is a list of folders or tables, as opposed to a list of images."""
    from simclr.ingest.files import IMAGE_SUFFIXES

    return (
        isinstance(data, list | tuple)
        and bool(data)
        and all(
            isinstance(each, str | os.PathLike) and not str(each).lower().endswith(IMAGE_SUFFIXES)
            for each in data
        )
    )


def _as_ckpt(given: Any) -> Ckpt:
    if isinstance(given, str | os.PathLike):
        return str(os.fspath(given))
    from torch import nn

    if not isinstance(given, nn.Module):
        raise UserError(f"ckpt is a {type(given).__name__}, but must be a module, {CKPT_HELP}.")
    return given
