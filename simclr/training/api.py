"""The two ways into pretraining: a Python call and the command line."""

import argparse
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simclr.io.command import DATA_HELP, RESUME_HELP, new_parser, run_command
from simclr.training.custom_parts import CustomParts

if TYPE_CHECKING:
    from simclr.engine.distributed import World

Config = str | os.PathLike[str] | Mapping[str, Any]


def pretrain(
    config: Config | Sequence[Config] | None = None,
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    dry_run: bool = False,
    **overrides: Any,
) -> Path:
    """Pretrains, and returns the run folder.

    `config` is a YAML file, a recipe or a dict. `data` is what `--data` takes, or an array, a
    Dataset, an (images, labels) pair, or a dict of those by split. A section of settings is
    given as a dict, as in `model={"base_model": "resnet18"}`.

    Three of those keywords also take a part of your own. `model` is a module from normalised
    [N, C, H, W] to [N, D], and is trained in place. `augment` makes one view of one float image
    [C, H, W] in [0, 1]. `loss` takes the projections of two views, and gives a scalar.
    """
    from simclr.config.layers import from_python

    several = isinstance(config, list | tuple)
    configs: Any = [] if config is None else config if several else [config]
    layers = _layers_of(configs)
    own = CustomParts.take_from(overrides)
    layers.append(from_python(overrides | ({"own_parts": own.names} if own.names else {})))
    with own.unfrozen_afterwards():
        run = _start({}, layers, data, own, out, resume, dry_run, words=())
    if own.model is not None and not dry_run:  # other processes may have done the training
        from simclr.models.loading import read_weights

        replace(read_weights(run), module=own.model).build()
    return run


def pretrain_without(
    made_test: list[str], configs: Sequence[Config], data: Any, out: Path, world: "World"
) -> Path:
    """Pretrains in a job that has begun, without a given test split. It resumes `out`."""
    layers, resume = _layers_of(configs), world.on_rank_zero(out.exists)
    return _start({}, layers, data, CustomParts(), out, resume, False, (), made_test, world)


def _layers_of(configs: Sequence[Config]) -> list[dict[str, Any]]:
    from simclr.config.layers import from_config, from_python

    return [
        from_python(c) if isinstance(c, Mapping) else from_config(os.fspath(c)) for c in configs
    ]


def main(argv: Sequence[str] | None = None, script: str | None = None) -> int:
    """Runs the command. With `script`, the config.yaml beside it stands in for --config."""
    program = ("python", sys.argv[0]) if script else ("python", "-m", "simclr")
    parser = new_parser(" ".join(program), "Pretrain an image encoder with SimCLR, without labels.")
    recipes = sorted(path.stem for path in Path(__file__).parents[1].glob("recipes/*.yaml"))
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE|RECIPE",
        help=f"a YAML file, or one of {', '.join(recipes)}; later ones override earlier ones",
    )
    parser.add_argument("--data", metavar="SOURCE", help=DATA_HELP)
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: runs/DATE-TIME)")
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    parser.add_argument("--dry-run", action="store_true", help="print the plan, save views, stop")
    words = (*program, *(sys.argv[1:] if argv is None else argv))
    return run_command(parser, partial(_from_command_line, script=script, words=words), argv)


def _from_command_line(
    given: argparse.Namespace, script: str | None, words: tuple[str, ...]
) -> None:
    from simclr.config.layers import from_arguments, from_config

    base = from_config(Path(script).with_name("config.yaml")) if script and not given.config else {}
    layers = [*map(from_config, given.config or []), from_arguments(given.settings)]
    _start(base, layers, given.data, CustomParts(), given.out, given.resume, given.dry_run, words)


def _start(
    base: dict[str, Any],
    layers: list[dict[str, Any]],
    data: Any,
    own: CustomParts,
    out: str | os.PathLike[str] | None,
    resume: bool,
    dry_run: bool,
    words: tuple[str, ...],
    made_test: list[str] | None = None,
    world: "World | None" = None,
) -> Path:
    from simclr.config.layers import flatten, from_data, load_settings, named_keys
    from simclr.config.schema import PretrainSettings

    data_layer, python_data = from_data(data)
    settings = load_settings(PretrainSettings, [base, *layers, data_layer])
    # Only what has been edited in config.yaml counts as asked for, when a resume compares.
    defaults = flatten(PretrainSettings())
    edited = {key for key, value in flatten(settings).items() if value != defaults[key]}
    named = edited | named_keys([*layers, data_layer])
    own.note_replaced(edited)

    # Imported last, so that a mistake in the settings is reported before torch has loaded.
    from simclr.engine.launch import launch
    from simclr.engine.recorder import Request
    from simclr.ingest.dispatch import with_absolute_paths
    from simclr.io.run_folder import RUNS
    from simclr.training.loop import run_pretraining

    settings = settings.updated(dataset=with_absolute_paths(settings.dataset))
    folder, default = Path(out).expanduser() if out else None, RUNS / time.strftime("%Y%m%d-%H%M%S")
    request = Request(settings, named, folder, default, resume, words, made_test)
    job = partial(run_pretraining, request, python_data, own, dry_run)
    return job(world) if world else launch(job, settings)
