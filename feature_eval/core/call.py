"""Call: what a command line or a Python call was given. Imports nothing heavy."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser
from simclr.io.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from feature_eval.core.settings import TaskSettings
    from simclr.config.dataset import DatasetSettings
    from simclr.config.fields import Section
    from simclr.config.layers import Layer

S = TypeVar("S", bound="Section")
Ckpt: TypeAlias = "str | nn.Module"


@dataclass(frozen=True)
class Call:
    """The encoders, settings, data and output that a command is to work with."""

    ckpts: list[Ckpt]
    layer: "Layer"  # the settings that were named
    python_data: Any  # images that came as objects
    out: Path | None

    @classmethod
    def from_python(cls, ckpt: Any, data: Any, out: Any, settings: Mapping[str, Any]) -> "Call":
        from simclr.config.layers import from_python

        return cls._of(ckpt, data, out, from_python(settings))

    @classmethod
    def from_command_line(cls, given: argparse.Namespace) -> "Call":
        from simclr.config.layers import from_arguments

        return cls._of(given.ckpt, given.data, given.out, from_arguments(given.settings))

    @classmethod
    def _of(cls, ckpt: Any, data: Any, out: Any, layer: "Layer") -> "Call":
        from simclr.config.layers import from_data, from_python

        if _names_sources(data):
            data, *more = map(os.fspath, data)
            layer = layer | (from_python({"dataset.more_sources": more}) if more else {})
        data_layer, python_data = from_data(data)
        ckpts = [] if ckpt is None else ckpt if isinstance(ckpt, list | tuple) else [ckpt]
        folder = Path(out).expanduser() if out else None
        return cls(list(map(_as_ckpt, ckpts)), layer | data_layer, python_data, folder)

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
        """The call with a resumed run's images, where it names none."""
        from simclr.config.layers import from_python

        stated = {f"dataset.{key}": getattr(dataset, key) for key in ("source", "unlabeled")}
        return replace(self, layer=from_python(stated) | self.layer)

    def settings(self, schema: type[S]) -> S:
        from simclr.config.layers import load_settings

        return load_settings(schema, [self.layer])

    def named_task(self, settings: "TaskSettings") -> str | None:
        return settings.task if "task" in self.layer else None


def _names_sources(data: Any) -> bool:
    """Whether it is a list of sources, and not one of images."""
    from simclr.manifest import IMAGE_SUFFIXES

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


def encoder_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(f"python -m feature_eval.{name}", description)
    parser.add_argument("--ckpt", required=True, help=CKPT_HELP)
    _add_data_and_out(parser, name)
    return parser


def probe_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(f"python -m feature_eval.{name}", description)
    parser.add_argument("--ckpt", nargs="+", action="extend", help=f"{CKPT_HELP}; or several")
    _add_data_and_out(parser, name)
    for split in ("train", "test"):
        parser.add_argument(
            f"--{split}-features",
            type=Path,
            metavar="FILE",
            help="a .pt, .npz or .npy file of features, in place of --ckpt",
        )
    return parser


def _add_data_and_out(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--data", metavar="SOURCE", help=f"{DATA_HELP} (default: the run's own)")
    parser.add_argument("--out", metavar="DIR", help=f"default: eval/{name} in the run folder")
