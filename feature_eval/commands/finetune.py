"""The command `finetune`: trains the whole network on labels, from its linear probe."""

import json
from functools import partial
from typing import Any

from feature_eval.core.call import Call
from feature_eval.core.inputs import choose_source, open_encoder
from feature_eval.core.output import RESULTS, check_out
from feature_eval.core.settings import FinetuneSettings
from feature_eval.probing.score import score_saved
from feature_eval.train.finetune.loop import finish, start_from_probe, train
from feature_eval.train.finetune.plan import CustomParts, fingerprint_of, make_plan
from simclr.data.splits import RecordedSplits
from simclr.engine.distributed import World
from simclr.engine.launch import launch
from simclr.engine.resume import LockedRunDir, Request, locked_run_dir
from simclr.engine.run import Run
from simclr.io.console import say
from simclr.io.errors import UserError
from simclr.io.files import read_text
from simclr.io.run_folder import MODEL, RUNS
from simclr.training.inputs import DataSource, EncoderSource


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
    with locked_run_dir(request, MODEL, world) as run_dir:
        if run_dir.saved:
            recorded = run_dir.folder.recorded
            recorded_splits = RecordedSplits(recorded("test"), recorded_copies=recorded("copies"))
            source = DataSource(
                run_dir.settings.dataset, source.python_data, recorded_splits=recorded_splits
            )
        if run_dir.is_finished:
            return _earlier_results(run_dir, encoder, source, custom, world)
        plan = make_plan(run_dir, encoder, source, custom, world)
        say(plan.describe(request.settings, world))
        start = None if run_dir.saved else start_from_probe(plan)
        with Run(plan.training(world), run_dir, world) as run:
            train(run, plan, start, world)
            return finish(run, plan, world)


def _earlier_results(
    run_dir: LockedRunDir[FinetuneSettings],
    encoder: EncoderSource | None,
    source: DataSource,
    custom: CustomParts,
    world: World,
) -> dict[str, Any]:
    if run_dir.request.names_data:
        run_dir.check_inputs(make_plan(run_dir, encoder, source, custom, world).fingerprints)
    else:
        run_dir.check_inputs(fingerprint_of(encoder))
    say(f"{run_dir.folder.path} is finished; there is nothing to do.")
    if custom.model is not None and run_dir.saved:
        custom.model.load_state_dict(run_dir.saved["state_dict"])
    return world.on_rank_zero(lambda: dict(json.loads(read_text(run_dir.folder.path / RESULTS))))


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
