"""Pretraining from start to end."""

import copy
from pathlib import Path
from typing import Any

from PIL import Image

from simclr.config.layers import FROM_PYTHON
from simclr.config.schema import PretrainSettings
from simclr.engine.distributed import World
from simclr.engine.recorder import LockedRunDir, Request, locked_run_dir
from simclr.engine.run import Run
from simclr.io.console import command, notice, say
from simclr.io.errors import UserError
from simclr.io.files import atomic
from simclr.io.run_folder import ENCODER, RUNS, RunFolder
from simclr.models.state_dict import state_of
from simclr.models.weights import InitialWeights, Weights
from simclr.training.custom_parts import CustomParts
from simclr.training.data import source_of
from simclr.training.inputs import EncoderSource
from simclr.training.monitor import HealthCheck, Monitor
from simclr.training.plan import Plan, describe, make_plan
from simclr.training.thumbnails import view_grid


def run_pretraining(
    request: Request[PretrainSettings],
    python_data: Any,
    own: CustomParts,
    dry_run: bool,
    world: World,
) -> Path:
    with locked_run_dir(request, ENCODER, world) as run_dir:
        if run_dir.is_finished:
            if request.names_data:
                run_dir.check_inputs(_plan(run_dir, python_data, own, world).fingerprints())
            say(f"{run_dir.folder.path} is finished; there is nothing to do.")
            return run_dir.folder.path
        plan = _plan(run_dir, python_data, own, world)
        data = plan.data
        monitor = Monitor(
            plan.method, plan.views, data.images, data.train, data.valid, plan.settings
        )
        say(describe(plan, request.settings, world))
        if dry_run:
            folder = RunFolder(request.out or RUNS / "dry-run")
            world.on_rank_zero(lambda: _save_views(plan, folder))
            say(f"Example views: {folder.views}")
            return folder.path
        with Run(plan.training(world, monitor.fewest_steps_between()), run_dir, world) as run:
            _train(run, monitor, plan, world)
            _say_next_steps(plan, run.folder)
            _mention_fast(plan, run_dir.requested)
            return run.folder.path


def _train(run: Run[Any], monitor: Monitor, plan: Plan, world: World) -> None:
    clock, watch = run.clock, plan.settings.monitor
    watching = command("tensorboard", "--logdir", run.folder.path)
    say(f"Training in {run.folder.path}. Watch with: {watching}")
    if watch.enabled and clock.step == 0:
        world.on_rank_zero(lambda: monitor.write_start(run.board))

    health, latest = HealthCheck(plan.settings.loss.temperature), dict[str, float]()
    for values in run.steps(watch.patience):
        if run.is_evaluation_due():
            with run.evaluating() as step:
                values |= world.on_rank_zero(lambda: monitor.evaluate(step, run.board, clock.step))
            run.note_evaluation(monitor.score(values))
        health.check(values, clock.step, clock.progress)
        latest |= values

    say(f"Trained for {clock.step:,} steps in {clock.seconds / 60:.1f} minutes{_summary(latest)}.")
    if clock.progress < 1:
        notice(f"stopped early: {watch.best_by} was best at step {run.best.step:,}, which is kept")
        run.go_back_to_best()
    plan.mix_in_start()
    if watch.enabled:
        with run.evaluating() as step:
            world.on_rank_zero(lambda: monitor.write_projector(step, run.board, clock.step))
    run.save_final(run.folder.encoder)


def _plan(
    run_dir: LockedRunDir[PretrainSettings], python_data: Any, own: CustomParts, world: World
) -> Plan:
    settings, origin, start, first = run_dir.settings, None, None, None
    own.check(settings)
    if run_dir.saved:
        start = Weights.from_content(run_dir.saved, str(run_dir.folder.path))
        first = start.start and InitialWeights(start.start.name, start.at_start().backbone)
    elif settings.fine_tune_from:
        try:
            origin = EncoderSource.open(settings.fine_tune_from, settings.dataset)
        except UserError as error:
            raise UserError(f"fine_tune_from: {error}") from error
        start = origin.single()
        first = InitialWeights(origin.name, start.backbone)
    elif own.model is not None:  # which may come with weights
        first = InitialWeights(type(own.model).__name__, copy.deepcopy(state_of(own.model)))
    return make_plan(settings, start, first, source_of(run_dir, origin, python_data), own, world)


def _save_views(plan: Plan, folder: RunFolder) -> None:
    picture = view_grid(plan.data.images, plan.data.train, plan.views, plan.settings.seed)
    with atomic(folder.views) as draft:
        Image.fromarray(picture).save(draft, "PNG")


def _summary(values: dict[str, float]) -> str:
    phrases = {
        "train_loss": ": loss {:.3f}",
        "chance_loss": " (chance is {:.3f})",
        "validation_loss": ", validation loss {:.3f}",
        "validation_chance_loss": " (chance is {:.3f})",
        "knn_top1": ", validation kNN {:.1f}%",
    }
    return "".join(
        phrase.format(values[name]) for name, phrase in phrases.items() if name in values
    )


def _mention_fast(plan: Plan, requested: dict[str, Any]) -> None:
    """After a run that left the recipe to us, points to the one that learns faster."""
    keys = ("optimizer", "learning_rate", "model.base_model")
    is_default = all(requested[key] == "auto" for key in keys)
    if is_default and not (plan.settings.fine_tune_from or plan.settings.own_parts):
        say("For more accuracy in the same time, try --config fast (Muon and four views).")


def _say_next_steps(plan: Plan, folder: RunFolder) -> None:
    images, ckpt = plan.data.images, ("--ckpt", folder.path)
    data = () if plan.settings.dataset.source != FROM_PYTHON else ("--data", "YOUR_IMAGES")
    labelled = data if (images.strata >= 0).any() else ("--data", "LABELLED_IMAGES")
    kind = "multilabel" if images.manifest.is_multilabel else "regression"
    task = (f"task={kind}",) if not images.classes and (images.strata >= 0).any() else ()
    say("Next:")
    if plan.method.is_custom:
        say(f"  encoder = simclr.load_encoder({str(folder.path)!r}, model=model)")
        say(f"  feature_eval.linear_probe({', '.join(('encoder', *labelled[1:]))})")
    else:
        say("  " + command("python", "-m", "feature_eval.linear", *ckpt, *labelled, *task))
        say("  " + command("python", "-m", "feature_eval.report", *ckpt, *data))
    say("  " + command("tensorboard", "--logdir", folder.path))
