"""Call: the arguments of a command, from the command line or from Python. Imports no torch."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser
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
        from simclr.ingest import IMAGE_SUFFIXES

        def is_source(item: Any) -> bool:
            """Whether it is a folder or a table, as opposed to an image."""
            is_path = isinstance(item, str | os.PathLike)
            return is_path and not str(item).lower().endswith(IMAGE_SUFFIXES)

        if isinstance(data, list | tuple) and data and all(map(is_source, data)):
            data, *more = map(os.fspath, data)
            layer = layer | (from_python({"dataset.more_sources": more}) if more else {})
        data_layer, python_data = from_data(data)
        ckpts = [] if ckpt is None else ckpt if isinstance(ckpt, list | tuple) else [ckpt]
        expanded = (Path(path).expanduser() if path else None for path in paths)
        return cls(list(map(_as_ckpt, ckpts)), layer | data_layer, python_data, *expanded)

    def with_unlabeled(self, images: Any) -> "Call":
        from simclr.config.layers import from_data
        from simclr.ingest import WithUnlabeled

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


def probe_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """The arguments of `linear` and `knn`."""
    parser = new_parser(f"python -m feature_eval.{command}", description)
    parser.add_argument("--ckpt", nargs="+", action="extend", help=f"{CKPT_HELP}; or several")
    parser.add_argument("--data", metavar="SOURCE", help=RUN_DATA_HELP)
    parser.add_argument("--out", metavar="DIR", help=f"default: eval/{command} in the run folder")
    features_help = "a .pt, .npz or .npy file of features, in place of --ckpt"
    parser.add_argument("--train-features", metavar="FILE", help=features_help)
    parser.add_argument("--test-features", metavar="FILE", help=features_help)
    return parser


def _as_ckpt(given: Any) -> Ckpt:
    if isinstance(given, str | os.PathLike):
        return str(os.fspath(given))
    from torch import nn

    if not isinstance(given, nn.Module):
        raise UserError(f"ckpt is a {type(given).__name__}, but must be a module, {CKPT_HELP}.")
    return given
