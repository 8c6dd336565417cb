"""Fine-tuning from start to end."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._finetuning.objective import Supervised
from feature_eval._finetuning.plan import OwnParts, Plan, make_plan
from feature_eval._shared.call import Call
from feature_eval._shared.features import outputs_in_order
from feature_eval._shared.metrics import score
from feature_eval._shared.origin import Origin, Source
from feature_eval._shared.results import RESULTS, check_out, say_scores, write_results
from feature_eval._shared.scoring import score_saved
from feature_eval._shared.settings import FinetuneSettings
from simclr._config.fields import resolved
from simclr._console import command, say
from simclr._data.images import in_batches
from simclr._data.sources.opening import with_absolute_paths
from simclr._engine.engine import Engine
from simclr._engine.launch import launch
from simclr._engine.session import Request, Session, open_session
from simclr._engine.world import World
from simclr._errors import UserError
from simclr._files import read_text
from simclr._runs.folder import RUNS
from simclr._tensor_files import save_tensors

_LOGGED = ("loss", "top1", "top5", "balanced_accuracy", "auroc", "mae", "rmse", "r2")


def finetune(
    call: Call, resume: bool, own: OwnParts, words: tuple[str, ...] = ()
) -> dict[str, Any]:
    settings = call.settings(FinetuneSettings)
    _check_parts(call, own)
    if settings.score_only:
        check_out(call.out, [RESULTS])
        return launch(partial(score_saved, call, settings.dataset, None), settings)
    origin = Origin.open(call.ckpts[0], settings.dataset) if call.ckpts else None
    source = Source(with_absolute_paths(settings.dataset), call.python_data)
    if origin:
        source = Source.choose(call, settings.dataset, origin)
    settings = settings.updated(dataset=source.settings)
    default = origin.default_out("finetune") if origin else RUNS / "eval" / "finetune"
    request = Request(settings, set(call.layer), call.out, default, resume, words)
    groups = own.optimizer.param_groups if own.optimizer else []
    rates = [group["lr"] for group in groups]
    try:
        return launch(partial(_run, request, origin, source, own), settings)
    finally:
        if own.optimizer:  # the schedule has brought its rates down
            for group, rate in zip(own.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate


def _check_parts(call: Call, own: OwnParts) -> None:
    if bool(call.ckpts) == (own.model is not None):
        raise UserError("give either ckpt or model, and not both.")
    if own.model is None and own.optimizer:
        raise UserError("your own optimizer needs your own model. Give that as model.")
    if own.model is None:
        return
    if "dataset.source" not in call.layer:
        raise UserError("your own model comes with no data. Give it as data.")
    unused = {"from_scratch", "head_learning_rate", "score_only", "n_gpu", "gpu_ids"}
    unused |= {"learning_rate", "weight_decay", "momentum"} if own.optimizer else set()
    if named := sorted(unused & call.layer.keys()):
        raise UserError(f"{named[0]} does not apply to your own model and optimizer. Drop it.")


def _run(
    request: Request[FinetuneSettings],
    origin: Origin | None,
    source: Source,
    own: OwnParts,
    world: World,
) -> dict[str, Any]:
    with open_session(request, world) as session:
        session.claim(final=lambda run: run.model)
        if session.is_finished:
            say(f"{session.run.path} is finished; there is nothing to do.")
            if own.model is not None and session.saved:
                own.model.load_state_dict(session.saved["state_dict"])
            return world.lead(lambda: dict(json.loads(read_text(session.run.path / RESULTS))))
        if session.saved:
            source = Source(
                session.settings.dataset,
                source.python_data,
                recorded_test=session.run.recorded("test"),
            )
        plan = make_plan(session.settings, origin, source, own, world)
        say(plan.describe(request.settings, world))
        if plan.images:
            plan.images.store.keep_on(world.device)
        objective = plan.objective()
        engine = Engine(
            plan.network,
            objective,
            plan.optimizer(),
            plan.order(),
            plan.settings,
            world,
            is_callers_model=plan.own.model is not None,
        )
        session.start(plan.settings, engine, plan.fingerprints(), plan.weights)
        if not session.saved:
            world.lead(lambda: _record_start(plan, session))
        _train(plan, objective, engine, session)
        return _finish(plan, objective, engine, session)


def _record_start(plan: Plan, session: Session[FinetuneSettings]) -> None:
    names, made_test = plan.feed.catalog.names, plan.feed.splits.made_test
    session.run.record_splits(
        [names[row] for row in made_test], [names[row] for row in plan.labels.valid]
    )
    session.run.record_unreadable(plan.images.unreadable() if plan.images else [])


def _train(
    plan: Plan, objective: Supervised, engine: Engine, session: Session[FinetuneSettings]
) -> None:
    valid = plan.labels.valid
    for values in session.steps():
        if len(valid) and session.is_evaluation_due():
            with engine.evaluating() as predict:
                scores = _score(plan, objective, predict, valid, session.world)
            values |= {f"validation_{name}": scores[name] for name in _LOGGED if name in scores}
            # The loss only breaks ties in accuracy.
            session.note_evaluation(scores.get("top1", 0) - scores["loss"] * 1e-6)
    if 0 < session.best.step < engine.step:
        session.go_back_to_best()


def _finish(
    plan: Plan, objective: Supervised, engine: Engine, session: Session[FinetuneSettings]
) -> dict[str, Any]:
    labels, results = plan.labels, {}
    if len(labels.test):
        with engine.evaluating():  # without autocast, as the saved model will be used
            results = _score(plan, objective, engine.model, labels.test, session.world)
    engine.model.eval()
    results |= {
        "n_train": len(labels.train),
        "n_validation": len(labels.valid),
        "n_test": len(labels.test),
        "n_test_copies": labels.copies(np.union1d(labels.train, labels.valid)),
        "selected": {"step": engine.step},
        "selected_on": "validation images" if len(labels.valid) else "nothing: the last step",
    }

    def save() -> dict[str, Any]:
        written = write_results(session.run.path, results)
        save_tensors(session.snapshot(), session.run.model)  # last, since it marks the end
        return written

    written = session.world.lead(save)
    if len(labels.test):
        name = "from scratch" if plan.settings.from_scratch else plan.origin and plan.origin.name
        say_scores("Fine-tune", [(name or "your model", results)])
    say(f"Kept the weights of step {engine.step:,}. Results: {session.run.path}")
    if plan.origin:
        words = ("--ckpt", session.run.path, "--data", "NEW_IMAGES", "--out", "predictions.csv")
        say(f"To label images: {command('python', '-m', 'feature_eval.predict', *words)}")
    return written


def _score(
    plan: Plan,
    objective: Supervised,
    model: Callable[[Tensor], Any],
    rows: np.ndarray,
    world: World,
) -> dict[str, Any]:
    def network(inputs: Tensor) -> Tensor:
        return objective.outputs(model(inputs))

    batches = in_batches(rows, resolved(plan.settings.micro_batch_size))
    parts = list(outputs_in_order(network, plan.feed.plain, batches, world))
    targets, classes = plan.labels.targets[rows], plan.labels.classes
    return world.lead(lambda: score(objective.in_target_units(torch.cat(parts)), targets, classes))
