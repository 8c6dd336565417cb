"""The command `finetune`: trains the whole network on labels, from its linear probe."""

import json
from functools import partial
from typing import Any

from feature_eval._call import Call
from feature_eval._commands.score import score_saved
from feature_eval._finetune.loop import finish, start_from_probe, train
from feature_eval._finetune.plan import CustomParts, fingerprint_of, make_plan
from feature_eval._inputs import choose_source, open_encoder
from feature_eval._output import RESULTS, check_out
from feature_eval._settings import FinetuneSettings
from simclr._console import say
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
    call: Call, resume: bool, custom: CustomParts, words: tuple[str, ...] = ()
) -> dict[str, Any]:
    """`words` is the command line, for the advice on resuming."""
    settings = call.settings(FinetuneSettings)
    _check_parts(call, custom)
    if settings.score_only:
        check_out(call.out, [RESULTS])
        return launch(partial(score_saved, call, settings), settings)
    encoders = [open_encoder(call, ckpt, settings.dataset) for ckpt in call.ckpts[:1]]
    encoder, source = next(iter(encoders), None), choose_source(call, settings.dataset, encoders)
    settings = settings.updated(dataset=source.settings)
    default = encoder.default_out("finetune") if encoder else RUNS / "eval" / "finetune"
    request = Request(settings, set(call.layer), call.out, default, resume, words)
    rates = [group["lr"] for group in custom.optimizer.param_groups] if custom.optimizer else []
    try:
        return launch(partial(_run, request, encoder, source, custom), settings)
    finally:
        if custom.optimizer:  # the schedule has brought its rates down
            for group, rate in zip(custom.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate


def _run(
    request: Request[FinetuneSettings],
    encoder: EncoderSource | None,
    source: DataSource,
    custom: CustomParts,
    world: World,
) -> dict[str, Any]:
    with claimed(request, MODEL, world) as claim:
        if claim.saved:
            recorded = claim.folder.recorded
            past = Past(recorded("test"), recorded_copies=recorded("copies"))
            source = DataSource(claim.settings.dataset, source.python_data, past=past)
        if claim.is_finished:
            return _earlier_results(claim, encoder, source, custom, world)
        plan = make_plan(claim, encoder, source, custom, world)
        say(plan.describe(request.settings, world))
        start = None if claim.saved else start_from_probe(plan)
        with Run(plan.training(world), claim, world) as run:
            train(run, plan, start, world)
            return finish(run, plan, world)


def _earlier_results(
    claim: Claim[FinetuneSettings],
    encoder: EncoderSource | None,
    source: DataSource,
    custom: CustomParts,
    world: World,
) -> dict[str, Any]:
    if claim.request.names_data:
        claim.check_inputs(make_plan(claim, encoder, source, custom, world).fingerprints)
    else:
        claim.check_inputs(fingerprint_of(encoder))
    say(f"{claim.folder.path} is finished; there is nothing to do.")
    if custom.model is not None and claim.saved:
        custom.model.load_state_dict(claim.saved["state_dict"])
    return world.lead(lambda: dict(json.loads(read_text(claim.folder.path / RESULTS))))


def _check_parts(call: Call, custom: CustomParts) -> None:
    if bool(call.ckpts) == (custom.model is not None):
        raise UserError("give either ckpt or model, and not both.")
    if not all(isinstance(ckpt, str) for ckpt in call.ckpts):
        raise UserError("ckpt is a module. Add a last layer for your labels, and give it as model.")
    if custom.model is None and custom.optimizer:
        raise UserError("your own optimizer needs your own model. Give that as model.")
    if custom.model is None:
        return
    if "dataset.source" not in call.layer:
        raise UserError("your own model comes with no data. Give it as data.")
    unused = {
        "from_scratch",
        "adapter_rank",
        "head_learning_rate",
        "score_only",
        "n_gpu",
        "gpu_ids",
    }
    unused |= {"learning_rate", "weight_decay", "momentum"} if custom.optimizer else set()
    if named := sorted(unused & call.layer.keys()):
        raise UserError(f"{named[0]} does not apply to your own model and optimizer. Drop it.")
