"""Pretraining from start to end."""

from pathlib import Path
from typing import Any

from PIL import Image

from simclr._config.fields import resolved
from simclr._config.layers import FROM_PYTHON
from simclr._config.schema import PretrainSettings
from simclr._console import command, notice, say
from simclr._engine.engine import Engine
from simclr._engine.order import Order
from simclr._engine.session import Request, Session, open_session
from simclr._engine.world import World
from simclr._errors import UserError
from simclr._files import atomic
from simclr._models.loading import adjusted, read_weights
from simclr._models.weights import Weights
from simclr._monitor.health import Health
from simclr._monitor.monitor import Monitor
from simclr._monitor.pictures import view_grid
from simclr._optim.factory import build_optimizer
from simclr._pretraining.objective import Contrastive
from simclr._pretraining.plan import Plan, make_plan
from simclr._runs.folder import RUNS, RunFolder
from simclr._tensor_files import save_tensors


def run_pretraining(
    request: Request[PretrainSettings], python_data: Any, dry_run: bool, world: World
) -> Path:
    with open_session(request, world) as session:
        session.claim(final=lambda run: run.encoder)
        if session.is_finished:
            say(f"{session.run.path} is finished; there is nothing to do.")
            return session.run.path
        plan = make_plan(session.settings, _first_weights(session), python_data, world)
        monitor = Monitor(plan.images, plan.train, plan.valid, plan.settings, world.device)
        _check_watched_value(plan, monitor)
        say(plan.describe(request.settings, world))
        if dry_run:
            run = RunFolder(request.out or RUNS / "dry-run")
            world.lead(lambda: _save_views(plan, run))
            say(f"Example views: {run.views}")
            return run.path
        _train(plan, monitor, session)
        _say_next_steps(plan, session.run)
        return session.run.path


def _train(plan: Plan, monitor: Monitor, session: Session[PretrainSettings]) -> None:
    settings, world, watch = plan.settings, session.world, plan.settings.monitor
    plan.images.store.keep_on(world.device)
    engine = Engine(
        plan.network,
        Contrastive(plan.images, settings, world.device),
        build_optimizer([(plan.network, resolved(settings.learning_rate))], settings),
        Order(plan.train, resolved(settings.batch_size), settings.seed),
        settings,
        world,
    )
    session.start(settings, engine, plan.fingerprints(), plan.weights)
    watching = command("tensorboard", "--logdir", session.run.path)
    say(f"Training in {session.run.path}. Watch with: {watching}")
    if not session.saved:
        world.lead(lambda: _record_start(plan, session))

    health, latest = Health(settings.loss.temperature), dict[str, float]()
    fewest_steps = 0 if watch.patience else monitor.fewest_steps_between()
    for values in session.steps(watch.patience):
        if session.is_evaluation_due(fewest_steps):
            with engine.evaluating() as predict:
                values |= world.lead(lambda: monitor.evaluate(predict, session.board, engine.step))
            sign = -1 if watch.best_by == "validation_loss" else 1
            session.note_evaluation(
                sign * values[watch.best_by] if watch.best_by in values else None
            )
        health.check(values, engine.step, engine.progress)
        latest |= values

    say(
        f"Trained for {engine.step:,} steps in {engine.seconds / 60:.1f} minutes{_summary(latest)}."
    )
    if engine.progress < 1:
        notice(
            f"stopped early: {watch.best_by} was best at step {session.best.step:,}, which is kept"
        )
        session.go_back_to_best()
    if watch.enabled:
        with engine.evaluating() as predict:
            world.lead(lambda: monitor.write_projector(predict, session.board, engine.step))
    world.lead(lambda: save_tensors(session.snapshot(), session.run.encoder))


def _first_weights(session: Session[PretrainSettings]) -> Weights | None:
    if session.saved:
        return Weights.from_content(session.saved, str(session.run.path))
    if not (name := session.settings.fine_tune_from):
        return None
    try:
        return adjusted(read_weights(name), session.settings.dataset)
    except UserError as error:
        raise UserError(f"fine_tune_from: {error}") from error


def _check_watched_value(plan: Plan, monitor: Monitor) -> None:
    watch = plan.settings.monitor
    needs = {
        "validation_loss": (len(plan.valid) > 1, "dataset.valid_size above 0"),
        "knn_top1": (
            watch.enabled and monitor.has_labels,
            "monitor.enabled and labelled validation",
        ),
        "effective_rank": (watch.enabled, "monitor.enabled"),
    }
    is_measured, need = needs[watch.best_by]
    if not is_measured and (watch.patience or watch.best_by != "validation_loss"):
        raise UserError(f"watching {watch.best_by} needs {need}. Or change monitor.best_by.")


def _record_start(plan: Plan, session: Session[PretrainSettings]) -> None:
    images = plan.images
    session.run.record_splits(images.names(images.splits.made_test), images.names(plan.valid))
    session.run.record_unreadable(images.unreadable())
    if plan.settings.monitor.enabled:
        picture = view_grid(images, plan.train, plan.views, plan.settings.seed)
        session.board.add_image("views", picture, 0, dataformats="HWC")
        session.board.add_custom_scalars_multilinechart(
            ["^train_loss$", "^validation_loss$", "^chance_loss$"],
            "loss",
            "beside its chance level",
        )


def _save_views(plan: Plan, run: RunFolder) -> None:
    picture = view_grid(plan.images, plan.train, plan.views, plan.settings.seed)
    with atomic(run.views) as draft:
        Image.fromarray(picture).save(draft, "PNG")


def _summary(values: dict[str, float]) -> str:
    phrases = {
        "train_loss": ": loss {:.3f}",
        "chance_loss": " (chance is {:.3f})",
        "validation_loss": ", validation loss {:.3f}",
        "knn_top1": ", validation kNN {:.1f}%",
    }
    return "".join(
        phrase.format(values[name]) for name, phrase in phrases.items() if name in values
    )


def _say_next_steps(plan: Plan, run: RunFolder) -> None:
    images, ckpt = plan.images, ("--ckpt", run.path)
    data = () if plan.settings.dataset.source != FROM_PYTHON else ("--data", "YOUR_IMAGES")
    labelled = data if (images.strata >= 0).any() else ("--data", "LABELLED_IMAGES")
    task = ("task=regression",) if not images.classes and (images.strata >= 0).any() else ()
    say("Next:")
    say("  " + command("python", "-m", "feature_eval.linear", *ckpt, *labelled, *task))
    say("  " + command("python", "-m", "feature_eval.report", *ckpt, *data))
    say("  " + command("tensorboard", "--logdir", run.path))
