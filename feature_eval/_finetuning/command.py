"""Fine-tuning from start to end."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feature_eval._finetuning.plan import OwnParts, Plan, fingerprint_of, make_plan
from feature_eval._finetuning.settings import FinetuneSettings
from feature_eval._shared.call import Call
from feature_eval._shared.features import outputs_in_order
from feature_eval._shared.opening import choose_source, open_origin
from feature_eval._shared.results import (
    RESULTS,
    check_out,
    say_how_to_predict,
    say_scores,
    write_results,
)
from feature_eval._shared.scoring import score_saved
from simclr._interface.commands import UserError, read_text, say
from simclr._interface.data import Past, in_batches, with_absolute_paths
from simclr._interface.encoders import MODEL, RUNS, Origin, Source
from simclr._interface.training import Claim, Request, Run, World, claimed, launch

_LOGGED = ("loss", "top1", "top5", "balanced_accuracy", "auroc", "mae", "rmse", "r2")


def finetune(
    call: Call, resume: bool, own: OwnParts, words: tuple[str, ...] = ()
) -> dict[str, Any]:
    settings = call.settings(FinetuneSettings)
    _check_parts(call, own)
    if settings.score_only:
        check_out(call.out, [RESULTS])
        return launch(partial(score_saved, call, settings.dataset, None), settings)
    origin = open_origin(call, call.ckpts[0], settings.dataset) if call.ckpts else None
    source = Source(with_absolute_paths(settings.dataset), call.python_data)
    if origin:
        source = choose_source(call, settings.dataset, origin)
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
    if not all(isinstance(ckpt, str) for ckpt in call.ckpts):
        raise UserError("ckpt is a module. Add a last layer for your labels, and give it as model.")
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
    with claimed(request, MODEL, world) as claim:
        if claim.saved:
            recorded = claim.folder.recorded("test")
            source = Source(claim.settings.dataset, source.python_data, past=Past(recorded))
        if claim.is_finished:
            return _earlier_results(claim, origin, source, own, world)
        plan = make_plan(claim.settings, origin, source, own, world)
        say(plan.describe(request.settings, world))
        with Run(plan.training(world), claim, world) as run:
            _train(run, plan, world)
            return _finish(run, plan, world)


def _earlier_results(
    claim: Claim[FinetuneSettings],
    origin: Origin | None,
    source: Source,
    own: OwnParts,
    world: World,
) -> dict[str, Any]:
    if claim.request.names_data:
        claim.check_inputs(make_plan(claim.settings, origin, source, own, world).fingerprints)
    else:
        claim.check_inputs(fingerprint_of(origin))
    say(f"{claim.folder.path} is finished; there is nothing to do.")
    if own.model is not None and claim.saved:
        own.model.load_state_dict(claim.saved["state_dict"])
    return world.lead(lambda: dict(json.loads(read_text(claim.folder.path / RESULTS))))


def _train(run: Run[Any], plan: Plan, world: World) -> None:
    valid = plan.labels.valid
    for values in run.steps():
        if len(valid) and run.is_evaluation_due():
            with run.evaluating() as step:
                scores = _score(plan, partial(step.through, plan.method), valid, world)
            values |= {f"validation_{name}": scores[name] for name in _LOGGED if name in scores}
            # The loss only breaks ties in accuracy.
            run.note_evaluation(scores.get("top1", 0) - scores["loss"] * 1e-6)
    if 0 < run.best.step < run.clock.step:
        run.go_back_to_best()


def _finish(run: Run[Any], plan: Plan, world: World) -> dict[str, Any]:
    labels, results, folder = plan.labels, {}, run.folder
    if len(labels.test):
        with run.evaluating() as step:  # without autocast, as the saved model will be used
            results = _score(plan, lambda x: plan.method(step.laid_out(x)), labels.test, world)
    plan.method.eval()
    results |= {
        "n_train": len(labels.train),
        "n_validation": len(labels.valid),
        **labels.test_counts(),
        "selected": {"step": run.clock.step},
        "selected_on": "validation images" if len(labels.valid) else "nothing: the last step",
    }
    written = world.lead(lambda: write_results(folder.path, results))
    run.save_final(folder.model)
    if len(labels.test):
        name = "from scratch" if plan.settings.from_scratch else plan.origin and plan.origin.name
        size = (
            " at {} x {} px".format(*plan.images.preprocessing.input_shape) if plan.images else ""
        )
        say_scores("Fine-tune", [((name or "your model") + size, results)])
    say(f"Kept the weights of step {run.clock.step:,}. Results: {folder.path}")
    if plan.origin:
        say_how_to_predict(folder.path)
    return written


def _score(
    plan: Plan, network: Callable[[Tensor], Tensor], rows: np.ndarray, world: World
) -> dict[str, Any]:
    batches, labels = in_batches(rows, plan.settings.micro_batch_size), plan.labels
    parts = list(outputs_in_order(network, plan.feed.plain, batches, world))
    return world.lead(
        lambda: labels.task.score(
            plan.method.units.restored(torch.cat(parts)), labels.targets[rows]
        )
    )
