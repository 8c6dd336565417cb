"""Call: the arguments of a command, from the command line or from Python. Imports no torch."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from simclr.io.clock import now
from simclr.io.command import CKPT_HELP, DATA_HELP, new_parser, run_command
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
_RUN_DATA_HELP = f"{DATA_HELP} (default: the run's own)"


@dataclass(frozen=True)
class Call:
    """The encoders, settings, data and output that a command is to work with."""

    ckpts: list[Ckpt]
    layer: "Layer"  # the settings that the user gave
    python_data: Any  # images that were given as Python objects
    out: Path | None
    train_features: Path | None = None
    test_features: Path | None = None
    started: float = 0  # when the command began, by `simclr.io.clock.now`
    resume: bool = False
    command_line: tuple[str, ...] = ()  # empty for a call from Python
    query: str | None = None  # the images that `similar` looks up

    @classmethod
    def of(cls, ckpt: Any, data: Any, out: Any, settings: Any, *files: Any) -> "Call":
        """`settings` is a dict or a list of `key=value` words. `files` are feature files."""
        started = now()
        from simclr.config.layers import from_arguments, from_data, from_python
        from simclr.ingest import IMAGE_SUFFIXES, holds_image
        from simclr.io.files import open_regular

        def is_source(item: Any) -> bool:
            """Whether it is a folder or a table, as opposed to an image."""
            is_path = isinstance(item, str | os.PathLike)
            return is_path and not holds_image(str(item), open_regular, IMAGE_SUFFIXES)

        layer = from_arguments(settings) if isinstance(settings, list) else from_python(settings)
        if isinstance(data, list | tuple) and data and all(map(is_source, data)):
            data, *more = map(os.fspath, data)
            layer = layer | (from_python({"dataset.more_sources": more}) if more else {})
        data_layer, python_data = from_data(data)
        ckpts = [] if ckpt is None else ckpt if isinstance(ckpt, list | tuple) else [ckpt]
        paths: list[Any] = [Path(path).expanduser() if path else None for path in (out, *files)]
        call = cls(list(map(_as_ckpt, ckpts)), layer | data_layer, python_data, *paths)
        return replace(call, started=started)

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


def run_call(
    parser: argparse.ArgumentParser, action: Callable[[Call], object], argv: Sequence[str] | None
) -> int:
    """Runs a command on the Call that its arguments describe, and returns its exit status."""
    words = (*parser.prog.split(), *(sys.argv[1:] if argv is None else argv))

    def run(given: argparse.Namespace) -> None:
        option = vars(given).get
        files = option("train_features"), option("test_features")
        call = Call.of(given.ckpt, given.data, given.out, given.settings, *files)
        call = replace(call, resume=option("resume", False), query=option("query"))
        action(replace(call, command_line=words).with_unlabeled(option("unlabeled")))

    return run_command(parser, run, argv)


def encoder_parser(
    command: str, description: str | None, ckpt_help: str = CKPT_HELP
) -> argparse.ArgumentParser:
    """The arguments of a command that takes one encoder, and by default that encoder's data."""
    parser = new_parser(f"python -m feature_eval.{command}", description)
    parser.add_argument("--ckpt", required=True, help=ckpt_help)
    parser.add_argument("--data", metavar="SOURCE", help=_RUN_DATA_HELP)
    return parser


def probe_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """The arguments of `linear` and `knn`."""
    parser = new_parser(f"python -m feature_eval.{command}", description)
    parser.add_argument("--ckpt", nargs="+", action="extend", help=f"{CKPT_HELP}; or several")
    parser.add_argument("--data", metavar="SOURCE", help=_RUN_DATA_HELP)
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
