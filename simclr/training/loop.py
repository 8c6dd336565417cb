"""Pretraining from start to end: read the settings, make a plan, train, and save the encoder."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from simclr.config.layers import (
    FROM_PYTHON,
    Layer,
    flatten,
    from_config,
    from_data,
    from_python,
    load_settings,
)
from simclr.config.schema import PretrainSettings
from simclr.engine.distributed import World
from simclr.engine.launch import launch_job
from simclr.engine.method import Method
from simclr.engine.resume import OnLog, Request, locked_run_dir
from simclr.engine.run import Run
from simclr.ingest.dispatch import with_absolute_paths
from simclr.ingest.saved_manifest import save_manifest
from simclr.io.console import command, notice, pluralize, say
from simclr.io.errors import UserError
from simclr.io.files import atomic
from simclr.io.run_folder import ENCODER, RUNS, RunFolder
from simclr.models.loading import joined_names, read_weights
from simclr.training.batch_norm import measure_batch_norm
from simclr.training.custom_parts import CustomParts
from simclr.training.describe import describe, summary
from simclr.training.guidance import Host
from simclr.training.health import HealthCheck
from simclr.training.monitor import Monitor
from simclr.training.plan import Plan, make_plan
from simclr.training.thumbnails import view_grid

Config = str | os.PathLike[str] | Mapping[str, Any]


def pretrain(
    config: Config | Sequence[Config] | None = None,
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    dry_run: bool = False,
    method: Callable[..., Method] | None = None,
    on_log: OnLog | None = None,
    **overrides: Any,
) -> Path:
    """Pretrains an encoder, as `python run.py` does.

    Args:
        config: A YAML file, the name of a recipe, a dict of settings, or a list of those.
        data: What `--data` takes, or an array, a Dataset, an `(images, labels)` pair, or a dict
            of those by split. The default is the bundled Fashion-MNIST sample.
        out: The run folder. The default is `runs/DATE-TIME`.
        resume: Whether to continue the run in `out` from its last checkpoint.
        dry_run: Whether to stop after printing the plan and writing example views.
        method: A subclass of `Method` or `SimCLR`, to train in place of SimCLR.
        on_log: A function that is called as `on_log(step, values)` with each row of
            `metrics.jsonl`, on rank 0.
        **overrides: Settings, with a section given as a dict, as in `loss={"temperature": 0.1}`.
            Three of them also take an object of your own. `model` is a module from normalised
            images `[N, C, H, W]` to features `[N, D]`, and is trained in place. `augment` makes
            one view of one image `[C, H, W]` in [0, 1]. `loss` takes the projections of two
            views, and gives a scalar.

    Returns:
        The run folder, which `load_encoder` and the probes take.

    Example:
        >>> run = simclr.pretrain("fast", data="my_images", max_minutes=5)
    """
    if on_log is not None and not callable(on_log):
        raise UserError("on_log must be a function that takes (step, values).")
    names = [name for name in ("model", "augment", "loss") if callable(overrides.get(name))]
    custom = CustomParts(**{name: overrides.pop(name) for name in names}, method=method)
    if custom.names:
        overrides["own_parts"] = custom.names
    configs: Any = config if isinstance(config, list | tuple) else [config or {}]
    data_layer, python_data = from_data(data)
    layers = [*map(_as_layer, configs), from_python(overrides), data_layer]
    settings = load_settings(PretrainSettings, layers)
    request = replace(make_request(settings, layers, out, resume), on_log=on_log)
    custom.note_replaced(_edited_keys(settings))
    with custom.unfrozen_afterwards():
        run = start_pretraining(request, python_data, custom, dry_run)
    if custom.model is not None and not dry_run:
        # This loads the result into the caller's module, which other processes trained a copy of.
        replace(read_weights(run), module=custom.model).build()
    return run


def pretrain_within(
    host: Host, configs: Sequence[Config], data: Any, out: Path, world: World
) -> Path:
    """Pretrains as a stage of another command's job. It resumes `out`."""
    data_layer, python_data = from_data(data)
    layers = [*map(_as_layer, configs), data_layer]
    settings = load_settings(PretrainSettings, layers)
    request = make_request(settings, layers, out, world.on_rank_zero(out.exists))
    return _run(request, python_data, CustomParts(), False, world, host)


def make_request(
    settings: PretrainSettings,
    layers: Sequence[Layer],
    out: str | os.PathLike[str] | None,
    resume: bool,
    command_line: tuple[str, ...] = (),
) -> Request[PretrainSettings]:
    """Bundles the settings, the folder and the keys that the user set, for `start_pretraining`."""
    named = _edited_keys(settings).union(*layers)  # of run.py's config.yaml, only edits count
    settings = settings.updated(dataset=with_absolute_paths(settings.dataset))
    if settings.teacher:  # a probe opens it again, from any working directory
        names = (
            str(Path(x).resolve()) if Path(x).exists() else x
            for x in joined_names(settings.teacher)
        )
        settings = settings.updated(teacher="+".join(names))
    folder, default = Path(out).expanduser() if out else None, RUNS / time.strftime("%Y%m%d-%H%M%S")
    return Request(settings, named, folder, default, resume, command_line)


def start_pretraining(
    request: Request[PretrainSettings],
    python_data: Any = None,
    custom: CustomParts | None = None,
    dry_run: bool = False,
) -> Path:
    """Pretrains in as many processes as the settings ask for, and gives the run folder."""
    job = partial(_run, request, python_data, custom or CustomParts(), dry_run)
    return launch_job(job, request.settings)  # calls `_run` in each process, with its World


def _run(
    request: Request[PretrainSettings],
    python_data: Any,
    custom: CustomParts,
    dry_run: bool,
    world: World,
    host: Host | None = None,
) -> Path:
    with locked_run_dir(request, ENCODER, world) as run_dir:
        if run_dir.is_finished:
            if request.names_data:
                run_dir.check_inputs(make_plan(run_dir, python_data, custom, world).fingerprints())
            say(f"{run_dir.folder.path} is finished; there is nothing to do.")
            return run_dir.folder.path

        plan = make_plan(run_dir, python_data, custom, world, host)
        monitor = Monitor(plan)
        say(describe(plan, world))
        if dry_run:
            folder = RunFolder(request.out or RUNS / "dry-run")
            world.on_rank_zero(lambda: _write_preview(plan, folder))
            return folder.path

        with Run(plan.training(world, monitor.min_steps_between_losses), run_dir, world) as run:
            _train(run, monitor, plan, world)
            _print_next_steps(plan, run.folder, run_dir.requested)
            return run.folder.path


def _train(run: Run, monitor: Monitor, plan: Plan, world: World) -> None:
    clock, watch = run.clock, plan.settings.monitor
    tensorboard = command("tensorboard", "--logdir", run.folder.path)
    say(f"Training in {run.folder.path}. Watch with: {tensorboard}")
    if watch.enabled and clock.step == 0:
        world.on_rank_zero(lambda: monitor.write_start(run.board))

    health, latest = HealthCheck(plan.settings.loss.temperature), dict[str, float]()
    # Each iteration takes one optimizer step. The run logs `values` with what is added to it here.
    for values in run.steps(watch.patience):
        if run.is_evaluation_due():
            with run.evaluating() as step:
                values |= world.on_rank_zero(lambda: monitor.evaluate(step, run))
            run.record_evaluation(monitor.score(values))
        # Only NT-Xent has a chance level, so further terms are left out of what is judged.
        if "contrastive_loss" in values:
            values = values | {"train_loss": values["contrastive_loss"]}
        health.check(values, clock.step, clock.progress)
        latest |= values

    steps, minutes = pluralize(clock.step, "step"), clock.seconds / 60
    say(f"Trained for {steps} in {minutes:.1f} minutes{summary(latest)}.")
    if clock.progress < 1:
        notice(f"stopped early: {watch.best_by} was best at step {run.best.step:,}, which is kept")
        run.restore_best()
    else:
        health.check_end(latest, monitor.majority_top1)
    plan.mix_in_initial_weights()
    if plan.settings.loss.dense_weight:
        measure_batch_norm(plan.network, plan.data, world.device)
    if watch.enabled:
        with run.evaluating() as step:
            world.on_rank_zero(lambda: monitor.write_projector(step, run.board, clock.step))
    run.save_final(run.folder.encoder)


def _write_preview(plan: Plan, folder: RunFolder) -> None:
    picture = view_grid(plan.data.images, plan.data.train, plan.views[0], plan.settings.seed)
    with atomic(folder.views) as draft:
        Image.fromarray(picture).save(draft, "PNG")
    say(f"Example views: {folder.views}")
    if not folder.environment.exists():  # a run that has begun resumes from its own table
        save_manifest(plan.data.images.resolved_manifest(), plan.data.settings, folder.path)
        say(f"Each image's label, split and group: {folder.path / 'dataset.csv'}")


def _print_next_steps(plan: Plan, folder: RunFolder, requested: dict[str, Any]) -> None:
    settings, images, ckpt = plan.settings, plan.data.images, ("--ckpt", folder.path)
    has_labels = (images.strata >= 0).any()
    data = ("--data", "YOUR_IMAGES") if settings.dataset.source == FROM_PYTHON else ()
    labelled = data if has_labels else ("--data", "LABELLED_IMAGES")
    kind = "multilabel" if images.manifest.is_multilabel else "regression"
    task = (f"task={kind}",) if has_labels and not images.classes else ()
    say("Next:")
    if settings.loss.dense_weight and (formats := plan.network.architecture.stock_formats):
        name = "backbone.pth" if formats[0] == "torchvision" else "backbone"
        words = *ckpt, "--format", formats[0], "--out", folder.path / name
        say("  " + command("python", "-m", "simclr.export", *words))
    if "model" in settings.own_parts:
        say(f"  encoder = simclr.load_encoder({str(folder.path)!r}, model=model)")
        say(f"  feature_eval.linear_probe({', '.join(('encoder', *labelled[1:]))})")
    else:
        say("  " + command("python", "-m", "feature_eval.linear", *ckpt, *labelled, *task))
        say("  " + command("python", "-m", "feature_eval.report", *ckpt, *data))
    say("  " + command("tensorboard", "--logdir", folder.path))
    keys = ("optimizer", "learning_rate", "model.base_model")
    is_default_recipe = all(requested[key] == "auto" for key in keys)
    if is_default_recipe and not (
        settings.fine_tune_from or settings.own_parts or settings.has_terms
    ):
        say("For more accuracy in the same time, try --config fast (Muon and four views).")


def _as_layer(config: Config) -> Layer:
    return from_python(config) if isinstance(config, Mapping) else from_config(os.fspath(config))


def _edited_keys(settings: PretrainSettings) -> set[str]:
    defaults = flatten(PretrainSettings())
    return {key for key, value in flatten(settings).items() if value != defaults[key]}
