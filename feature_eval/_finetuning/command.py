"""Fine-tuning from start to end."""

import json
from functools import partial
from typing import Any

from feature_eval._finetuning.ending import finish
from feature_eval._finetuning.loop import begin_with_probe, train
from feature_eval._finetuning.plan import CustomParts, fingerprint_of, make_plan
from feature_eval._finetuning.settings import FinetuneSettings
from feature_eval._shared.call import Call
from feature_eval._shared.opening import choose_source, open_origin
from feature_eval._shared.results import RESULTS, check_out
from feature_eval._shared.scoring import score_saved
from simclr._console import say
from simclr._data.sources.dispatch import with_absolute_paths
from simclr._data.splits import Past
from simclr._engine.distributed import World
from simclr._engine.launch import launch
from simclr._engine.recorder import Claim, Request, claimed
from simclr._engine.run import Run
from simclr._errors import UserError
from simclr._files import read_text
from simclr._inputs import DataSource, EncoderSource
from simclr._runs.run_folder import MODEL, RUNS


def finetune(
    call: Call, resume: bool, own: CustomParts, words: tuple[str, ...] = ()
) -> dict[str, Any]:
    settings = call.settings(FinetuneSettings)
    _check_parts(call, own)
    if settings.score_only:
        check_out(call.out, [RESULTS])
        return launch(partial(score_saved, call, settings.dataset, None), settings)
    origin = open_origin(call, call.ckpts[0], settings.dataset) if call.ckpts else None
    source = DataSource(with_absolute_paths(settings.dataset), call.python_data)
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


def _check_parts(call: Call, own: CustomParts) -> None:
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
    origin: EncoderSource | None,
    source: DataSource,
    own: CustomParts,
    world: World,
) -> dict[str, Any]:
    with claimed(request, MODEL, world) as claim:
        if claim.saved:
            recorded = claim.folder.recorded("test")
            source = DataSource(claim.settings.dataset, source.python_data, past=Past(recorded))
        if claim.is_finished:
            return _earlier_results(claim, origin, source, own, world)
        plan = make_plan(claim, origin, source, own, world)
        say(plan.describe(request.settings, world))
        start = None if claim.saved else begin_with_probe(plan)
        with Run(plan.training(world), claim, world) as run:
            train(run, plan, start, world)
            return finish(run, plan, world)


def _earlier_results(
    claim: Claim[FinetuneSettings],
    origin: EncoderSource | None,
    source: DataSource,
    own: CustomParts,
    world: World,
) -> dict[str, Any]:
    if claim.request.names_data:
        claim.check_inputs(make_plan(claim, origin, source, own, world).fingerprints)
    else:
        claim.check_inputs(fingerprint_of(origin))
    say(f"{claim.folder.path} is finished; there is nothing to do.")
    if own.model is not None and claim.saved:
        own.model.load_state_dict(claim.saved["state_dict"])
    return world.lead(lambda: dict(json.loads(read_text(claim.folder.path / RESULTS))))
