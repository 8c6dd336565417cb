"""Train the whole network, with a new head, on labelled images."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from feature_eval.core.call import Call, Location, encoder_parser, run_call
from simclr.io.command import RESUME_HELP
from simclr.io.errors import UserError

if TYPE_CHECKING:
    import torch

    from feature_eval.core.settings import FinetuneSettings
    from feature_eval.train.finetune.plan import Given
    from simclr.engine import Request, World


def main(argv: Sequence[str] | None = None) -> int:
    parser = encoder_parser("finetune", __doc__)
    parser.add_argument("--out", metavar="DIR", help="default: eval/finetune in the run folder")
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    return run_call(parser, _run, argv)


def fine_tune(
    ckpt: Location | None = None,
    data: Any = None,
    *,
    model: torch.nn.Module | None = None,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    optimizer: torch.optim.Optimizer | str | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a whole network on labels, and scores its best step on the test split.

    An encoder starts from its linear probe, and is saved as a classifier that `load_classifier`
    opens.

    Args:
        ckpt: The encoder: a run folder, a weights file, `hf:NAME` or `timm:NAME`.
        data: Labelled images: anything that `--data` takes, a Dataset, an (images, labels) pair,
            or a dict of those by split. The default is the data that `ckpt` was trained on.
        model: In place of `ckpt`, any module that returns a score for each class, or one value.
            It gets tensors unchanged, is trained in place and ends with its best weights.
        loss: A function of (outputs, targets) that returns their mean loss.
        optimizer: The name of an optimizer, or your own over the parameters of `model`.
        out: The output folder. The default is a new one under `eval/` in the run's folder.
        resume: Continue the fine-tune in `out`.
        **settings: The command's settings, with a section such as `dataset` given as a dict.

    Returns:
        The content of results.json: scores such as `top1`, the kept step under `selected`, the
        linear probe's scores under `probe`, and `out`.

    Example:
        >>> results = feature_eval.fine_tune("runs/x", "labelled", max_minutes=5)
        >>> print(results["top1"], results["probe"]["top1"])
    """
    if isinstance(optimizer, str):
        settings["optimizer"], optimizer = optimizer, None
    return _run(replace(Call.of(ckpt, data, out, settings), resume=resume), model, loss, optimizer)


def _run(call: Call, model: Any = None, loss: Any = None, optimizer: Any = None) -> dict[str, Any]:
    """Opens the encoder and starts the processes."""
    from feature_eval.core.inputs import choose_source, open_encoder
    from feature_eval.core.settings import FinetuneSettings
    from feature_eval.probing.job import score_saved
    from feature_eval.train.finetune.plan import Given
    from simclr.engine import Request, launch_job
    from simclr.io.run_folder import RUNS

    settings = call.settings(FinetuneSettings)
    _check_parts(call, model, optimizer)
    if settings.score_only:
        return launch_job(partial(score_saved, call, settings), settings)
    encoder = open_encoder(call, call.ckpts[0], settings.dataset) if call.ckpts else None
    source = choose_source(call, settings.dataset, [encoder] if encoder else [])
    settings = settings.updated(dataset=source.settings)
    default = encoder.default_out("finetune") if encoder else RUNS / "eval" / "finetune"
    request = Request(settings, set(call.layer), call.out, default, call.resume, call.command_line)
    given = Given(encoder, source, model, loss, optimizer)
    rates = [group["lr"] for group in optimizer.param_groups] if optimizer else []
    try:
        return launch_job(partial(_train, request, given), settings)
    finally:
        if optimizer:  # the schedule has changed its learning rates
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate


def _train(request: Request[FinetuneSettings], given: Given, world: World) -> dict[str, Any]:
    """The work of each process."""
    from feature_eval.train.finetune.loop import finish, start_from_probe, train
    from feature_eval.train.finetune.plan import Plan, fingerprint_of
    from feature_eval.train.training import finished_results
    from simclr.data import RecordedSplits
    from simclr.engine import Run, locked_run_dir
    from simclr.io.console import say
    from simclr.io.run_folder import MODEL
    from simclr.training import DataSource

    with locked_run_dir(request, MODEL, world) as run_dir:
        folder = run_dir.folder
        if run_dir.saved:
            test, copies = folder.recorded("test"), folder.recorded("copies")
            splits = RecordedSplits(test, recorded_copies=copies)
            dataset, objects = run_dir.settings.dataset, given.source.python_data
            source = DataSource(dataset, objects, recorded_splits=splits, resumed_from=folder.path)
            given = given._replace(source=source)
        if run_dir.is_finished:
            fingerprints = fingerprint_of(given.encoder)
            if request.names_data:
                fingerprints = Plan(run_dir, given, world).training.fingerprints
            run_dir.check_inputs(fingerprints)
            if given.model is not None and run_dir.saved:
                given.model.load_state_dict(run_dir.saved["state_dict"])
            return world.on_rank_zero(partial(finished_results, folder.path))

        # 1. Open the labelled images, build the network, and resolve the `auto` settings.
        plan = Plan(run_dir, given, world)
        say(plan.describe(request.settings))

        # 2. Fit a linear probe, and make it the head.
        probe_scores = None if run_dir.saved else start_from_probe(plan)

        # 3. Train, keep the step with the best validation score, and score it on the test split.
        if plan.images:
            plan.images.store.keep_on(world.device)
        with Run(plan.training, run_dir, world) as run:
            train(run, plan, probe_scores)
            return finish(run, plan)


def _check_parts(call: Call, model: Any, optimizer: Any) -> None:
    if bool(call.ckpts) == (model is not None):
        raise UserError("give either ckpt or model, and not both.")
    if not all(isinstance(ckpt, str) for ckpt in call.ckpts):
        raise UserError("ckpt is a module. Add a last layer for your labels, and give it as model.")
    if model is None:
        if optimizer:
            raise UserError("your own optimizer needs your own model. Give that as model.")
        return
    if "dataset.source" not in call.layer:
        raise UserError("your own model comes with no data. Give it as data.")
    unused = {"from_scratch", "adapter_rank", "head_learning_rate", "score_only"}
    unused |= {"n_gpu", "gpu_ids"}
    if optimizer:
        unused |= {"learning_rate", "weight_decay", "momentum"}
    if named := sorted(unused & call.layer.keys()):
        raise UserError(f"{named[0]} does not apply to your own model and optimizer. Drop it.")


if __name__ == "__main__":
    sys.exit(main())
